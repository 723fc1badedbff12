from tests.support.processes import eventually
from tests.support.storm import WEIGHTS, storm


def test_after_a_storm_nothing_is_left_and_the_counters_add_up(server):
    before = server.metrics()
    meant = storm(server, 500, seed=4)

    eventually(lambda: not any(server.http.get("/tables").json().values()))
    eventually(
        lambda: server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting") == 0
    )
    after = server.metrics()

    def counted(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert meant.keys() == WEIGHTS.keys()
    assert {cause: counted("turnstile_endings_total", cause=cause) for cause in meant} == meant
    assert counted("turnstile_endings_total") == 500
    assert counted("turnstile_aborts_total") == 500 - meant["end_of_turn"] - meant["stop"] - meant["length"]
