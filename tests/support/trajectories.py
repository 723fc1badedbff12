"""A trajectory on a running server."""

from types import SimpleNamespace

import httpx

from tests.support.processes import eventually


class Trajectory:
    """Stands in for its server in `tests.support.apis` and `live`, whose requests are then recorded."""

    def __init__(self, server):
        made = server.http.post("/v1/trajectories").raise_for_status().json()
        self.id, self.base_url = made["id"], made["base_url"]
        self.path = f"/v1/trajectories/{self.id}"
        self.http = _Below(server.http, self.path)
        self.given = server.given
        self._server = server

    def on(self, replica):
        return SimpleNamespace(http=_Below(replica.http, self.path))

    def read(self, server=None):
        return (server or self._server).http.get(self.path).raise_for_status().json()

    def rollouts(self, server=None):
        """Of a trajectory that has to be whole."""
        trajectory = self.read(server)
        assert (trajectory["running_turns"], trajectory["lost_turns"]) == (0, 0)
        return trajectory["rollouts"]

    def settled(self):
        """The rollouts, once a request whose client did not wait for its end has been recorded."""
        eventually(lambda: self.read()["running_turns"] == 0)
        return self.rollouts()


class _Below:
    def __init__(self, client: httpx.Client, prefix):
        self._client, self._prefix = client, prefix

    def get(self, path, **how):
        return self._client.get(self._prefix + path, **how)

    def post(self, path, **how):
        return self._client.post(self._prefix + path, **how)


def sampled_in(rollout):
    return [token for token, mask in zip(rollout["token_ids"], rollout["loss_mask"], strict=True) if mask]
