"""The bundled PostgreSQL, started from the chart's own command, and a server on it that speaks TLS."""

import asyncio
import json
import re

import asyncpg
import pytest

from tests.ops.chart import FLAGS, QUICK_START, DatabasePod, Pod, bundled, certificate, render
from tests.ops.traffic import stored_texts
from tests.support.apis import ask, user
from tests.support.checkpoint import write_checkpoint
from tests.support.processes import free_port
from tests.support.script import say
from tests.support.server import KEY, NAME, OTHER_KEY

AWKWARD = 'it\'s "a" $(pass) \\ wörd %s @/?#\n'


def secrets(password):
    keys = {"old": OTHER_KEY, "new": KEY, "rotated": json.dumps({KEY: OTHER_KEY})}
    return {"postgresql": {"password": password}, "keys": keys}


def test_the_database_keeps_its_data_and_takes_its_password_from_the_secret_at_each_start(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("pg"), free_port()  # A socket's path has to be short.
    manifests = render(bundled(port=port, settings={"max_files_per_process": 10**6}) | {"host": "127.0.0.1"})

    def value(query, password, name="turnstile"):
        async def fetch():
            url = f"postgresql://{name}@127.0.0.1:{port}/turnstile"
            connection = await asyncpg.connect(url, password=password)
            try:
                return await connection.fetchval(query)
            finally:
                await connection.close()

        return asyncio.run(fetch())

    half_made = folder / "var/lib/postgresql/store.new"
    half_made.mkdir(parents=True)
    (half_made / "PG_VERSION").touch()
    with DatabasePod(folder, manifests, secrets("first")) as database:
        value("CREATE TABLE kept AS SELECT 7", "first")
        assert value("SHOW is_superuser", "first") == "off"
        assert value("SHOW max_files_per_process", "first") == "1000000"
        with pytest.raises(asyncpg.InvalidAuthorizationSpecificationError, match=r"no pg_hba\.conf entry"):
            value("SELECT 1", "first", "postgres")
        database.kill()
    database.data.chmod(0o2770)  # As the kubelet leaves it.
    with DatabasePod(folder, manifests, secrets(AWKWARD)) as database:
        assert value("TABLE kept", AWKWARD) == 7
        with pytest.raises(asyncpg.InvalidPasswordError):
            value("TABLE kept", "first")
        assert "CREATE TABLE public.kept" in database.exec("pg_dump", "turnstile").stdout
    assert "first" not in database.log


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A server, which begins without its database, and a function that starts that."""
    tls = certificate(tmp_path_factory.mktemp("tls"))
    values = bundled(port=free_port()) | {
        "model": str(write_checkpoint(tmp_path_factory.mktemp("checkpoint"))),
        "servedModelName": NAME,
        "extraArgs": [*FLAGS, f"--ssl_certfile={tls['tls.crt']}", "--ssl-keyfile", str(tls["tls.key"])],
        "settings": {"owner_header": "X-Tenant"},
        "host": "127.0.0.1",
        "port": free_port(),
        "gpu": {"count": 0},
        "apiKeys": {"existingSecret": "keys", "keys": ["old", "new"], "rotatedKeys": "rotated"},
        "env": QUICK_START | {"VLLM_SERVER_DEV_MODE": 1},
    }
    manifests, folder = render(values), tmp_path_factory.mktemp("pg")
    with Pod(tmp_path_factory.mktemp("pod"), manifests, secrets(AWKWARD)) as pod:
        yield pod, lambda: DatabasePod(folder, manifests, secrets(AWKWARD))


def test_a_conversation_outlasts_a_restart_of_the_database_and_a_change_of_key(release):
    pod, start_database = release

    def turn(number, conversation):
        script = say(f"A{number}.", "<|im_end|>")
        assert not ask(pod, "chat", script, messages=[user(f"Q{number}?")], conversation=conversation).error

    with start_database() as database:
        pod.started().http.headers["Authorization"] = f"Bearer {OTHER_KEY}"
        conversation = pod.http.post("/v1/conversations", json={}).raise_for_status().json()["id"]
        turn(1, conversation)
        database.kill()
    assert pod.http.get(f"/v1/conversations/{conversation}").status_code == 503
    with start_database():
        pod.http.headers["Authorization"] = f"Bearer {KEY}"
        turn(2, conversation)
        assert stored_texts(pod, conversation) == ["Q1?", "A1.", "Q2?", "A2."]
    assert "wörd" not in pod.log


def test_the_store_commands_find_the_database_by_the_pods_own_variables(release):
    pod, start_database = release
    with start_database():
        conversation = pod.started().http.post("/v1/conversations", json={}).raise_for_status().json()["id"]
        exported = pod.exec("turnstile", "store", "export", "-")
        assert conversation in exported.stdout, exported.stderr
        pod.exec("turnstile", "store", "erase", "--all", "--yes")
        assert pod.http.get(f"/v1/conversations/{conversation}").status_code == 404
        pod.exec("turnstile", "store", "import", "-", given=exported.stdout)
        assert pod.http.get(f"/v1/conversations/{conversation}").status_code == 200


def test_helm_test_passes_with_tls_a_key_and_an_owner_header(release):
    pod, start_database = release
    with start_database(), pod.started().cued({"capital of France": [say("Paris.", "<|im_end|>")]}):
        done = pod.helm_test()
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"Deleted the \d+ conversation", done.stdout)


def test_over_tls_a_paused_pod_is_only_taken_out_of_the_service(release):
    pod = release[0].started()

    def passing():
        return [probe for probe in ("startup", "readiness", "liveness") if pod.passes(probe)]

    assert pod.url.startswith("https://")
    pod.http.post("/pause").raise_for_status()
    assert passing() == ["startup", "liveness"]
    assert pod.metric("http_requests_total", handler="/ready", status="5xx"), "the alert needs this"
    pod.http.post("/resume").raise_for_status()
    assert passing() == ["startup", "readiness", "liveness"]
