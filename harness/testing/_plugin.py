"""Fixtures for pytest.

pytest loads this in every run, with or without the `testing` extra. So it has no hooks, and each
fixture reaches for what it needs only when a test asks for it.
"""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Iterator
from concurrent import futures
from typing import Any

import pytest
import trio

from .. import Client, Settings, open_client, testing
from .._util import checks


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
def scripted_model(request: pytest.FixtureRequest) -> Any:
    """A `ScriptedModel` that is serving on loopback: in a trio test's run, or else on a thread."""
    in_trio = request.node.get_closest_marker("trio")
    return request.getfixturevalue("_model_in_trio" if in_trio else "_model_on_a_thread")


@pytest.fixture
def real_agent_settings(
    scripted_model: testing.ScriptedModel, tmp_path_factory: pytest.TempPathFactory
) -> Settings:
    """Settings that put a real agent on `scripted_model`, in a scratch home and workspace."""
    keywords = testing.scratch_settings(scripted_model, tmp_path_factory.mktemp("home"))
    return checks.evolve(
        Settings(workspace=tmp_path_factory.mktemp("workspace")), keywords, "setting"
    )


@pytest.fixture
async def _model_in_trio() -> AsyncIterator[testing.ScriptedModel]:
    async with testing.ScriptedModel().serving() as model:
        yield model


@pytest.fixture
def _model_on_a_thread() -> Iterator[testing.ScriptedModel]:
    model = testing.ScriptedModel()
    ready: futures.Future[None] = futures.Future()
    done = threading.Event()

    async def serve() -> None:
        async with model.serving():
            ready.set_result(None)
            await trio.to_thread.run_sync(done.wait, abandon_on_cancel=True)

    with futures.ThreadPoolExecutor(1) as thread:
        serving = thread.submit(trio.run, serve)
        try:
            futures.wait([ready, serving], return_when=futures.FIRST_COMPLETED)
            yield model
        finally:
            done.set()
        serving.result()
