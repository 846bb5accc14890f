import pytest

import harness
from harness.testing import Reply, ScriptedModel, scratch_env

from ..conftest import need
from ..installs import AGENTS
from .support import BOB, events, open_site, raw_post, read_until, until


@pytest.mark.agents
async def test_opencode_over_http(tmp_path):
    install = need(AGENTS["opencode-1"])
    model = ScriptedModel(default=Reply([" one\n", "data: two"]))
    model.on("talk on", Reply("first", hang=True))
    (tmp_path / "work").mkdir()
    async with model.serving():
        settings = {
            "workspace": tmp_path / "work",
            "executable": install.executable,
            "env": scratch_env(tmp_path / "home"),
            "provider": harness.Provider(base_url=model.base_url, api_key=model.api_key),
            "model": "scripted-a",
            "start_timeout": 180,
            "pool": harness.Pool(max_processes=1),
        }
        async with open_site(install.runtime, settings=settings) as site:
            site.http.timeout = 300
            streamed = await site.post("hello", "stream", session="s")
            assert "".join(events(streamed.text)) == " one\ndata: two"

            [session] = (await site.http.get("sessions")).json()
            assert session["name"] == "s"
            assert all(session.values())

            async with await site.raw(raw_post("stream", prompt="talk on", session="s")) as stream:
                await read_until(stream, b"data: first")
                # Its one process serves one user at a time.
                assert (await site.post("hello", headers=BOB)).status_code == 503
            await until(lambda: not site.client.statistics().running_turns)
