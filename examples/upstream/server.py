"""A small MCP server on the official Python SDK, with `initialize` and sessions. It knows nothing of Rookery."""

import asyncio
import itertools
import socket
import sys

import uvicorn
from mcp.server.fastmcp import Context, FastMCP
from mcp.server.session import ServerSession
from typing_extensions import TypedDict

server = FastMCP("mail", log_level="ERROR")
numbers = itertools.count(1)


class Mailbox(TypedDict):
    id: str


@server.tool()
def email_mailboxes_create() -> Mailbox:
    return {"id": f"mbx_{next(numbers)}"}


@server.tool()
async def email_reply(
    thread_id: str, context: Context[ServerSession, None], seconds: float = 0
) -> str:
    await context.report_progress(1)
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        print("cancelled", flush=True)
        raise
    return f"Replied in {thread_id}."


if __name__ == "__main__":
    listener = socket.create_server(
        ("127.0.0.1", int(sys.argv[1]) if len(sys.argv) > 1 else 3000)
    )
    print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run(
        [listener]
    )
