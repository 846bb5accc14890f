"""An agent behind the official SDK's WebSocket server. Its argument is a listening descriptor."""

import asyncio
import socket
import sys
import uuid

import acp
import uvicorn
from acp.http.asgi import create_asgi_app
from acp.schema import AgentCapabilities, AgentMessageChunk, TextContentBlock

conversations = {}


class Agent:
    """Says all the prompts of its conversation so far. After "wait", it waits for a cancel."""

    def __init__(self, client):
        self.client = client

    async def initialize(self, protocol_version, **_):
        capabilities = AgentCapabilities(load_session=True)
        return acp.InitializeResponse(protocol_version=1, agent_capabilities=capabilities)

    async def new_session(self, **_):
        conversations[id := uuid.uuid4().hex] = []
        return acp.NewSessionResponse(session_id=id)

    async def load_session(self, **_):
        return acp.LoadSessionResponse()

    async def prompt(self, session_id, prompt, **_):
        self.cancelled = asyncio.Event()
        conversations[session_id].append(prompt[0].text)
        said = TextContentBlock(type="text", text=" ".join(conversations[session_id]))
        update = AgentMessageChunk(session_update="agent_message_chunk", content=said)
        await self.client.session_update(session_id=session_id, update=update)
        if prompt[0].text == "wait":
            await self.cancelled.wait()
        return acp.PromptResponse(stop_reason="end_turn")

    async def cancel(self, **_):
        self.cancelled.set()


if __name__ == "__main__":
    server = uvicorn.Server(uvicorn.Config(create_asgi_app(Agent), log_level="warning"))
    server.run([socket.socket(fileno=int(sys.argv[1]))])
