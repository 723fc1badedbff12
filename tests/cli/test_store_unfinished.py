"""What a backup makes of the work that a server had not finished when it was taken."""

import asyncio

from tests.unit.sessions.turns import OWNER, Turn
from turnstile.sessions.session import Sessions, Storage
from turnstile.sessions.stores import open_store
from turnstile.settings import Settings


def test_a_running_response_is_restored_as_failed_and_a_trajectorys_running_turn_as_lost(turnstile, tmp_path):
    source, restored = (f"sqlite:///{tmp_path}/{name}.db" for name in ("source", "restored"))
    settings, file = Settings(lock_time="10m"), tmp_path / "backup.jsonl"

    async def back_up_while_they_run():
        sessions = Sessions(await open_store(source, timeout=60), settings)
        turn = await Turn(sessions, Storage(store=True, background=True), "Q").begin()
        trajectory_id = (await sessions.trajectories.create(OWNER)).head.id
        await (await sessions.trajectories.open(OWNER, trajectory_id)).begin()
        await asyncio.to_thread(turnstile, "store", "export", file, "--store", source)
        before = await states(sessions, turn.id, trajectory_id)
        await sessions.close()
        return before, (turn.id, trajectory_id)

    async def states(sessions, response_id, trajectory_id):
        response = await sessions.responses.get(OWNER, response_id)
        trajectory = await sessions.trajectories.read(OWNER, trajectory_id)
        return response["status"], trajectory.running, trajectory.lost

    async def read_back(ids):
        sessions = Sessions(await open_store(restored, timeout=60), settings)
        after = await states(sessions, *ids)
        await sessions.close()
        return after

    before, ids = asyncio.run(back_up_while_they_run())
    assert turnstile("store", "import", file, "--store", restored).status == 0
    assert (before, asyncio.run(read_back(ids))) == (("queued", 1, 0), ("failed", 0, 1))
