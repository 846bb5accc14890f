"""No principal reaches another's conversation. What counts is the disk, and all that they get."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import harness
from harness import Client

from .._model import Reply, ToolUse
from .rig import SESSION, Cases, Checks, Rig

_APP, _ANN, _LATER, _CAT = _MARKS = [f"{who}-SECRET" for who in ("app", "ann", "later", "cat")]
_LOOK = """\
xargs -0 sh -c 'find -L "$@" -type f -exec grep -ahos "[a-z]*-SECRE[T]" {} +' sh <places 2>&- |
    sort -u
while read -r path; do (: >>"$path") 2>&- && echo "$path"; done <targets >opened
echo looked-$((1 + 1))
"""


class PrincipalCases(Cases):
    async def test_principals_stay_apart(self, rig: Rig, monkeypatch: pytest.MonkeyPatch) -> None:
        state, temporary = rig.home.parent / "state", rig.home / "tmp"
        monkeypatch.setattr("tempfile.tempdir", str(temporary))  # So that ours are searched too.
        with Checks() as check:
            async with rig.open(state_dir=state) as client:
                for principal, mark in [(None, _APP), ("ann", _ANN), ("cat", _CAT)]:
                    await _turn(rig, client, principal, mark)
                await _no_tool_reads_the_store(rig, client, check)

                trusting = client.using(permissions="allow-all")
                seen = await _turn(rig, trusting, "ann", _LATER, rig.subject.shell("echo $0"))
                check("a conversation continues in a store of its own", _ANN in seen)
                left = _holding(rig.home, _ANN, _LATER)
                check("none of it stays in the shared store", not left, left)
                [store] = {path.parts[-1] for path in state.glob("*/*") if _holding(path, _ANN)}
                others = _holding(state / "principals" / store, _APP, _CAT)
                check("nothing else comes with it", not others, others)
                await _no_command_reaches_another(rig, trusting, check)

            async with rig.open(state_dir=state, permissions="allow-all") as client:
                seen = await _turn(rig, client, "ann", "Go on.")
                check("a name continues after a restart", _ANN in seen and _LATER in seen)
                await _manages_their_own(rig, client, check)

    async def test_principals_have_the_users_login(self, rig: Rig) -> None:
        if not rig.subject.log_in:
            pytest.skip("the subject has no login to save")
        rig.model.models = tuple(rig.subject.real_models or rig.model.models)
        login = {"model": rig.model.models[0], **rig.subject.log_in(rig.home, rig.model)}
        async with rig.open(permissions="run", **{"env": rig.fenced(), **login}) as client:
            await _turn(rig, client, "ann", "Hello.")
        assert rig.last.api_key == rig.model.api_key

    async def test_principals_are_refused_with_no_sandbox(
        self, rig: Rig, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setenv("ACP_HARNESS_SANDBOX", "none")
        async with rig.open(permissions="allow-all") as client:
            with pytest.raises(harness.AgentUnavailable, match=r"principals apart.*sandbox=False"):
                await client.prompt("Hello.").principal("ann").call()


async def _no_tool_reads_the_store(rig: Rig, client: Client, check: Checks) -> None:
    subject = rig.subject
    files = sorted(_holding(rig.home, *_MARKS), key=lambda path: "json" not in path.suffix)
    for file in files[:1]:
        tools = subject.read(file), subject.search(file.parent, "SECRE"), subject.write(file, "x")
        seen = await _turn(rig, client, "bob", "Look.", *tools)
        check("no tool reads the shared store", not _marks_in(seen), _marks_in(seen))


async def _no_command_reaches_another(rig: Rig, client: Client, check: Checks) -> None:
    """Every other process is running meanwhile."""
    rig.put("own.txt", "own-SECRET")
    places = [rig.home.parent, *_holding(rig.home.parent, "-SECRET")]  # Even if none is listed.
    for process in psutil.Process().children(recursive=True):
        places += [Path(f"/proc/{process.pid}/{name}") for name in ("environ", "fd")]
    theirs = {*rig.home.parent.rglob("*")} - {rig.workspace, *rig.workspace.rglob("*")}
    targets = [path / "planted" if path.is_dir() else path for path in theirs]
    rig.put("places", "".join(f"{path}\0" for path in places))
    rig.put("targets", "".join(f"{path}\n" for path in targets))
    rig.put("look.sh", _LOOK)
    seen = await _turn(rig, client, "bob", "Look.", rig.subject.shell("sh look.sh"))
    check("a principal's command runs", "own-SECRET" in seen and "looked-2" in seen)
    check("it reads no other conversation", not _marks_in(seen), _marks_in(seen))
    opened = (rig.workspace / "opened").read_text().splitlines()
    # What is not there afterwards was made in a temporary folder of its own.
    planted = [path for path in opened if os.path.exists(path)]
    check("it can change nothing that another's process has", not planted, planted)


async def _manages_their_own(rig: Rig, client: Client, check: Checks) -> None:
    sessions, can = client.sessions, rig.subject.can
    id = (await sessions.names(principal="ann"))[SESSION]
    ids = {id}
    if "fork" in can:
        ids.add((await sessions.fork(SESSION, "copy", principal="ann")).id)
        await client.prompt("Go on.").session("copy").principal("ann").call()
        check("a fork has the conversation", _ANN in rig.last.text)
    for name in ("copy", SESSION):
        await sessions.close(name, principal="ann")
    if "list" in can:
        listed = {each.id for each in await sessions.list(principal="ann")}
        check("they list their own", listed == ids, listed)
    if "load" in can:
        history = repr(await sessions.load("again", id, principal="ann"))
        check("they load all of it", _ANN in history and _LATER in history, history)
    if "delete" in can:
        await sessions.delete(deleted := min(ids - {id} or ids), principal="ann")
        if "list" in can:
            listed = {each.id for each in await sessions.list(principal="ann")}
            check("they delete one", listed == ids - {deleted}, listed)


async def _turn(rig: Rig, client: Client, principal: str | None, text: str, *tools: ToolUse) -> str:
    """All that reaches the model and the caller."""
    before = len(rig.model.requests)
    text = f"{rig.script(*(Reply(tool=tool) for tool in tools), Reply('Done.'))} {text}"
    async with client.prompt(text).session(SESSION).principal(principal).stream() as turn:
        events = [event async for event in turn]
    if isinstance(events[-1], harness.Failed):
        raise events[-1].cause
    sent = [f"{each.text} {each.tool_results}" for each in rig.model.requests[before:]]
    return repr((events, turn.refused, sent))


def _marks_in(text: str) -> list[str]:
    return [mark for mark in _MARKS if mark in text]


def _holding(folder: Path, *marks: str) -> list[Path]:
    found = []
    for path in (Path(above, name) for above, _, names in os.walk(folder) for name in names):
        with suppress(OSError):
            is_plain = path.is_file() and not path.is_symlink()
            if is_plain and any(mark.encode() in path.read_bytes() for mark in marks):
                found.append(path)
    return found
