"""An agent written on the official SDK."""

import asyncio

import acp
from acp import schema


class Agent:
    def __init__(self):
        self.cancelled = asyncio.Event()
        self.prompts = []

    def on_connect(self, conn):
        self.client = conn

    async def initialize(self, protocol_version, **_):
        about = schema.Implementation(name="sdk-agent", version="1")
        return schema.InitializeResponse(protocol_version=protocol_version, agent_info=about)

    async def new_session(self, cwd, **_):
        return schema.NewSessionResponse(session_id="only")

    async def cancel(self, session_id, **_):
        self.cancelled.set()

    async def prompt(self, session_id, prompt, **_):
        async def say(text):
            content = schema.TextContentBlock(type="text", text=text)
            chunk = schema.AgentMessageChunk(session_update="agent_message_chunk", content=content)
            await self.client.session_update(session_id=session_id, update=chunk)

        self.cancelled.clear()
        self.prompts.append(prompt[0].text)
        if prompt[0].text == "wait":
            await say("waiting")
            await self.cancelled.wait()
            await say("late")
            return schema.PromptResponse(stop_reason="cancelled")
        if prompt[0].text == "fail":
            raise acp.RequestError(429, "slow down", {"retry": 1})
        if prompt[0].text == "ask":
            answer = await self.client.request_permission(
                session_id=session_id,
                tool_call=schema.ToolCallUpdate(tool_call_id="1", kind="execute"),
                options=[
                    schema.PermissionOption(option_id=kind, name=kind, kind=kind)
                    for kind in ("allow_once", "reject_once")
                ],
            )
            await say(answer.outcome.option_id)
        else:
            await say(" ".join(self.prompts))
        return schema.PromptResponse(stop_reason="end_turn")


asyncio.run(acp.run_agent(Agent()))
