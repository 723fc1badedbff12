"""Schemathesis on Turnstile's own routes. Nothing is generated from what it stores."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.apis import ask, user
from tests.support.script import say
from tests.support.server import KEY
from tests.support.trajectories import Trajectory

OPERATIONS = [
    "GET /ready",
    "GET /live",
    "GET /v1/turnstile/profile",
    "GET /v1/requests",
    "POST /v1/requests/{request_id}/cancel",
    "POST /v1/conversations",
    "GET /v1/conversations",
    "GET /v1/conversations/{conversation_id}",
    "POST /v1/conversations/{conversation_id}",
    "DELETE /v1/conversations/{conversation_id}",
    "POST /v1/conversations/{conversation_id}/cancel",
    "POST /v1/conversations/{conversation_id}/fork",
    "GET /v1/conversations/{conversation_id}/items",
    "POST /v1/conversations/{conversation_id}/items",
    "GET /v1/conversations/{conversation_id}/items/{item_id}",
    "DELETE /v1/conversations/{conversation_id}/items/{item_id}",
    "GET /v1/responses/{response_id}",
    "DELETE /v1/responses/{response_id}",
    "GET /v1/responses/{response_id}/input_items",
    "POST /v1/responses/{response_id}/cancel",
    "POST /v1/trajectories",
    "GET /v1/trajectories/{trajectory_id}",
    "DELETE /v1/trajectories/{trajectory_id}",
]
EXAMPLES = 15


@pytest.fixture(scope="module")
def schema(server):
    import schemathesis

    return schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())


@pytest.fixture
def existing(server):
    """Ids that are real, without which nearly every case would end at a 404."""
    conversation = server.http.post("/v1/conversations", json={"items": [user("Hello")]}).json()["id"]
    ask(trajectory := Trajectory(server), "chat", say("Hi<|im_end|>"))
    return {
        "conversation_id": conversation,
        "item_id": server.http.get(f"/v1/conversations/{conversation}/items").json()["first_id"],
        "response_id": ask(server, "responses", say("Hi<|im_end|>")).id,
        "trajectory_id": trajectory.id,
    }


def test_every_route_of_ours_is_listed_here(schema):
    ours = ("/ready", "/live", "/v1/turnstile", "/v1/requests", "/v1/conversations", "/v1/responses/{")
    ours += ("/v1/trajectories",)
    paths = schema.raw_schema["paths"]
    listed = {f"{method.upper()} {path}" for path in paths if path.startswith(ours) for method in paths[path]}
    assert listed == set(OPERATIONS)


@pytest.mark.parametrize("label", OPERATIONS)
def test_no_request_valid_or_not_gets_a_server_error(server, schema, existing, label):
    from schemathesis import GenerationMode

    method, path = label.split()
    operation = schema[path][method]
    has_input = "{" in path or method == "POST"
    modes = list(GenerationMode) if has_input else [GenerationMode.POSITIVE]

    @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]), st.booleans())
    def check(case, unknown):
        if not unknown:
            case.path_parameters = {
                name: existing.get(name, id_) for name, id_ in case.path_parameters.items()
            }
        response = case.call(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120)
        assert response.status_code < 500, response.text
        assert response.status_code != 401

    check()
