"""An MCP server for one of gpt-oss's built-in tools. It runs nothing, and prints what it is asked to.

python -m tests.support.tool_server python|browser PORT
"""

import asyncio
import sys

from mcp.server import MCPServer

name, port = sys.argv[1:]
server = MCPServer(name, instructions="A tool.")


@server.tool()
async def python(code: str) -> str:
    print(f"ran {code}", flush=True)
    if "sleep" in code:
        await asyncio.Event().wait()
    return "done"


@server.tool()
async def search(query: str) -> str:
    print(f"ran {query}", flush=True)
    return "found"


server.run("sse", host="127.0.0.1", port=int(port))
