"""Fixtures for pytest.

pytest loads this in every run, with or without the `testing` extra. So it has no hooks, and each
fixture reaches for what it needs only when a test asks for it.
"""

from __future__ import annotations

from collections.abc import AsyncIterator

import pytest

from .. import Client, Provider, Settings, open_client, testing


@pytest.fixture
def scripted_agent() -> testing.ScriptedAgent:
    """An agent in memory that echoes each prompt, until `on` gives it a script."""
    return testing.ScriptedAgent()


@pytest.fixture
async def scripted_client(
    scripted_agent: testing.ScriptedAgent, tmp_path_factory: pytest.TempPathFactory
) -> AsyncIterator[Client]:
    """An open client for `scripted_agent`, in an empty workspace. For trio tests."""
    workspace = tmp_path_factory.mktemp("workspace")
    async with open_client(scripted_agent, workspace=workspace) as client:
        yield client


@pytest.fixture
async def scripted_model() -> AsyncIterator[testing.ScriptedModel]:
    """A `ScriptedModel` that is serving on loopback."""
    async with testing.ScriptedModel().serving() as model:
        yield model


@pytest.fixture
def real_agent_settings(
    scripted_model: testing.ScriptedModel, tmp_path_factory: pytest.TempPathFactory
) -> Settings:
    """Settings that put a real agent on `scripted_model`, in a scratch home and workspace."""
    return Settings(
        workspace=tmp_path_factory.mktemp("workspace"),
        env=testing.scratch_env(tmp_path_factory.mktemp("home")),
        provider=Provider(base_url=scripted_model.base_url, api_key=scripted_model.api_key),
        model=scripted_model.models[0],
    )
