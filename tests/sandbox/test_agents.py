"""What the keeper promises, on the real agents while they are confined."""

import contextlib
import os

import psutil

import harness
from harness._util.processes import is_alive
from harness.testing import Reply
from harness.testing._contract.rig import SESSION, until

from ..agents.conftest import rig, subject  # noqa: F401


async def test_commands_are_ended_and_the_conversation_is_saved(rig, backend):  # noqa: F811
    def sleeping(seconds):
        found = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] if process.cmdline() == ["sleep", seconds] else []
        return found

    def prompt(seconds):
        tool = rig.subject.shell(f"sh -c 'exec sleep {seconds}'")
        return client.prompt(rig.script(Reply(tool=tool))).session(SESSION)

    before = rig.files()
    async with rig.open(permissions="run") as client:
        await rig.say(client, "Remember the heron.")
        id = (await client.open_session(SESSION)).id
        async with prompt("601").stream():
            await until(lambda: sleeping("601"))
        await until(lambda: not sleeping("601"))
        await prompt("602").stream().__aenter__()
        await until(lambda: sleeping("602"))
        processes = psutil.Process().children(recursive=True)
    assert not list(filter(is_alive, processes))
    assert os.listdir(rig.settings["env"]["TMPDIR"]) == []
    assert {path for path in rig.files() - before if ".git" not in path.parts} == set()
    if "load" in rig.subject.can:
        async with rig.open() as client:
            history = await client.sessions.load(SESSION, id)
            assert harness.UserText("Remember the heron.") in history
