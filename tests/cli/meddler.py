"""An HTTP proxy into which a test puts faults, for those that no setting of nginx can cause."""

import asyncio
import json
import threading
from contextlib import suppress

import aiohttp
from aiohttp import web

_OF_ONE_HOP = {"host", "content-length", "transfer-encoding", "connection", "accept-encoding"}


class Meddler:
    """Passes everything on as it comes, until a test replaces one of its hooks."""

    def __init__(self, target, *, tls=None):
        self.target = target
        self.calls = []
        """The method, path, headers and body of each request, as it came."""
        self.hides_hang_ups = False
        self.headers = {}
        """The headers that it sets on each request, whatever the client sent."""
        self.burst = 1
        """How many events it gathers before it writes them. A stream's first two go at once."""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        port = self._run(self._start(tls))
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"

    async def intercept(self, method, path, body):
        """May change `body`, wait, or answer in the server's place with a status and some JSON."""

    def alter(self, body, answer):
        """May change a JSON `answer`, or each event of a stream. `body` is the request's."""

    def alter_text(self, text):
        return text

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self, tls):
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls).start()
        return self._runner.addresses[0][1]

    async def _stop(self):
        await self._runner.cleanup()
        for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    async def _handle(self, request):
        work = self._pass_on(request, await request.read())
        return await (asyncio.shield(work) if self.hides_hang_ups else work)

    async def _pass_on(self, request, content):
        path, body = request.path_qs, json.loads(content or "{}")
        self.calls.append((request.method, path, request.headers, dict(body)))
        if answer := await self.intercept(request.method, path, body):
            return web.json_response(answer[1], status=answer[0])
        headers = {name: value for name, value in request.headers.items() if name.lower() not in _OF_ONE_HOP}
        headers |= self.headers
        sent = {"json": body} if content else {}
        async with self._session.request(
            request.method, self.target + path, headers=headers, **sent
        ) as theirs:
            if theirs.content_type == "text/event-stream":
                return await self._stream(request, body, theirs)
            if theirs.content_type != "application/json":
                return web.Response(text=self.alter_text(await theirs.text()), status=theirs.status)
            self.alter(body, answer := await theirs.json())
            return web.json_response(answer, status=theirs.status)

    async def _stream(self, request, body, theirs):
        ours, held, count = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), b"", 0
        await ours.prepare(request)
        async for line in theirs.content:
            if line.startswith(b"data: {"):
                self.alter(body, event := json.loads(line[5:]))
                held, count = held + f"data: {json.dumps(event)}\n\n".encode(), count + 1
            if held and (count <= 2 or count % self.burst == 0 or b"[DONE]" in line):
                with suppress(ConnectionError):
                    await ours.write(held)
                held = b""
        return ours
