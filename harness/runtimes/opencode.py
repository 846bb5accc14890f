"""OpenCode 1 (npm `opencode-ai`) and 2 (npm `@opencode/cli`)."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..host.environment import environment
from ..settings import Settings
from ..wire.child import Command
from ..wire.codec import Json
from .base import Runtime
from .launch import command


class OpenCode(Runtime):
    id = "opencode"
    mcp_is_per_session = False

    def check(self, settings: Settings) -> None:
        if settings.provider and settings.provider.base_url and not settings.model:
            raise ValueError("OpenCode cannot list an endpoint's models: set `model` as well")

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Command]:
        config: Json = {
            "autoupdate": False,
            "share": "disabled",
            "permission": {"edit": "ask", "bash": "ask"},
        }
        if (provider := settings.provider) and provider.base_url:
            name = provider.id or "endpoint"
            options = {"baseURL": provider.base_url, "apiKey": provider.api_key or ""}
            config["model"] = f"{name}/{settings.model}"
            config["enabled_providers"] = [name]
            config["provider"] = {
                name: {
                    "npm": "@ai-sdk/openai-compatible",
                    "options": options | {"headers": dict(provider.headers)},
                    "models": {settings.model: {}},
                }
            }
        env = environment(settings) | {
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            "OPENCODE_CONFIG_CONTENT": json.dumps(config),
        }
        yield command(settings, "opencode", "acp", env=env, install="npm install -g opencode-ai")
