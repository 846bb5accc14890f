"""Faults and clean-up with real child processes."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import trio

import harness
from harness import Text
from harness._sandbox import open_confined
from harness._transport import child
from harness._util.processes import is_alive
from harness._values.limits import MIB
from harness.testing import Exit, Say, ScriptedAgent, Sleep, Stop, StopReading, Write

from ..helpers import events_of, failure, say, usual_agent
from ..sandbox.backends import descendant

pytestmark = pytest.mark.usefixtures("backend_or_none")


def sandbox():
    return False if os.environ["ACP_HARNESS_SANDBOX"] == "none" else None


def open_client(command, **settings):
    return harness.open_client(command, sandbox=sandbox(), **settings)


# Starts what agents start, and then becomes the agent. Each process writes down its id.
LEAVES_CHILDREN = """
import os, signal, sys, time
pids, *agent = sys.argv[1:]

def child(*, deaf=False, orphan=False):
    done, tell = os.pipe()
    if os.fork() == 0:
        os.setsid()
        if orphan and os.fork():
            os._exit(0)
        if deaf:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with open(pids, "a") as file:
            print(os.getpid(), file=file)
        os.execve("/bin/sleep", ["sleep", "600"], {})
    os.close(tell)
    os.read(done, 1)

with open(pids, "a") as file:
    print(os.getpid(), file=file)
child(), child(deaf=True)
if sys.platform == "linux" and "NO_ORPHAN" not in os.environ:
    child(deaf=True, orphan=True)
os.execv(agent[0], agent)
"""


class Family:
    """An agent with descendants in other process groups, which hold its stdout open."""

    def __init__(self, agent, folder):
        self.pids = folder / "pids"
        self.pids.touch()
        self.command = [
            sys.executable,
            "-c",
            LEAVES_CHILDREN,
            str(self.pids),
            *agent.command(folder),
        ]

    def members(self):
        members = [descendant(pid) for pid in self.pids.read_text().split()]
        assert len(members) >= 3
        return members


def living(processes):
    return list(filter(is_alive, processes))


async def until_gone(processes):
    with trio.fail_after(30):
        while living(processes):  # noqa: ASYNC110
            await trio.sleep(0.02)


async def test_a_line_of_20_mb_is_delivered(tmp_path):
    async with open_client(ScriptedAgent().command(tmp_path)) as client:
        text = "é" * 3 * MIB + "x" * 3 * MIB
        assert await say(client, text) == text


async def test_a_line_that_never_ends_costs_its_process(tmp_path):
    agent = usual_agent().on("endless", Write(b"x" * 65536, repeat=math.inf))
    async with open_client(agent.command(tmp_path)) as client:
        with pytest.raises(harness.LimitExceeded, match="64 MiB"):
            await say(client, "endless")
        assert await say(client, "recall") == "endless"


async def test_stderr_never_blocks_and_its_tail_is_masked(tmp_path):
    noise = Write(b"key sk-secret \xff\n" * 1000, repeat=700, stderr=True)
    agent = ScriptedAgent(noise, Write(b"last words", stderr=True), Say("a"), Exit(3))
    async with open_client(agent.command(tmp_path), env={"API_KEY": "sk-secret"}) as client:
        text, end = await events_of(client.prompt("go"))
    assert (text, failure(end), end.cause.exit_status) == (Text("a"), harness.ConnectionLost, 3)
    assert str(end.cause).endswith("key *** \ufffd\nlast words")
    assert len(end.cause.stderr) <= 4096
    assert "secret" not in end.cause.stderr


async def test_an_agent_that_stops_reading_is_replaced(tmp_path):
    agent = usual_agent().on("go deaf", StopReading(), Stop())
    async with open_client(agent.command(tmp_path), cancel_grace=0.2) as client:
        await say(client, "go deaf")
        with pytest.raises(harness.TurnTimeout):
            await say(client, "x" * MIB, timeout=0.2)
        assert await say(client, "recall") == "go deaf"


async def test_an_exit_fails_every_turn_though_a_child_holds_stdout(tmp_path):
    family = Family(usual_agent().on("die", Say("bye"), Exit(7)), tmp_path)
    async with open_client(family.command) as client, client.prompt("hang").stream() as other:
        await anext(other)
        members = family.members()
        with pytest.raises(harness.ConnectionLost, match="status 7") as raised:
            await say(client, "die")
        end = await anext(other)
        assert (raised.value.partial, end.cause.partial, end.cause.exit_status) == ("bye", "", 7)
        await until_gone(members)


async def test_an_agent_that_closes_stdout_but_lives_is_lost_and_ended(tmp_path):
    agent = " ".join(map(json.dumps, ScriptedAgent(Exit(0)).command(tmp_path)))
    script = f"echo $$ > pid; {agent}; echo why >&2; exec sleep 600 >&-"
    async with open_client(["sh", "-c", script], workspace=tmp_path, permissions="edit") as client:
        await client.open_session("s")
        shell = descendant((tmp_path / "pid").read_text())
        [end] = await events_of(client.prompt("go").session("s"))
        assert (end.cause.exit_status, end.cause.stderr) == (None, "why")
    assert not living([shell])


async def test_a_prompt_to_an_agent_that_has_just_died_goes_to_the_next_one(tmp_path):
    command = ["sh", "-c", 'echo $$ > pid; exec "$@"', "sh", *usual_agent().command(tmp_path)]
    async with open_client(command, workspace=tmp_path, permissions="edit") as client:
        await say(client, "one")
        agent = descendant((tmp_path / "pid").read_text())
        agent.kill()
        agent.wait(30)  # Blocks, so that the client has not yet noticed.
        assert await say(client, "recall") == "one"


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (["no-such-agent"], "'no-such-agent' is not on PATH"),
        (["/no/such"], "not an executable file"),
        (["sh", "-c", "echo no config >&2; exit 2"], "initialize.*status 2(.|\n)*no config"),
    ],
)
async def test_an_agent_that_cannot_start_says_why(command, named):
    async with open_client(command) as client:
        with pytest.raises(harness.AgentUnavailable, match=named):
            await say(client, "go")
        assert not client.is_alive()


async def test_a_program_that_cannot_be_run_says_why(tmp_path):
    program = tmp_path / "agent"
    program.write_text("#!/no/such/interpreter\n")
    program.chmod(0o755)
    async with open_client([program]) as client:
        with pytest.raises(harness.AgentUnavailable, match="could not be run: No such file"):
            await say(client, "go")


async def test_the_agent_gets_only_the_allow_list_and_env(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "host secret")
    command = ["sh", "-c", 'env > env; exec "$@"', "sh", *ScriptedAgent().command(tmp_path)]
    async with open_client(
        command, workspace=tmp_path, permissions="edit", env={"GIVEN": "a $b"}
    ) as client:
        await say(client, "go")
    env = (tmp_path / "env").read_text()
    assert "GIVEN=a $b\n" in env
    assert f"PATH={os.environ['PATH']}\n" in env
    assert "host secret" not in env
    assert "PYTEST" not in env


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


@pytest.mark.parametrize("ending", ["return", "raise", "cancel"])
async def test_nothing_is_left(tmp_path, bystander, ending):
    family = Family(usual_agent().on("deaf", StopReading(), Say("x"), Sleep()), tmp_path)
    me = psutil.Process()
    before = me.num_fds(), me.children()
    with trio.CancelScope() as scope, contextlib.suppress(KeyError):
        async with open_client(family.command) as client, client.prompt("deaf").stream() as turn:
            await anext(turn)
            members = family.members()
            if ending == "raise":
                raise KeyError
            if ending == "cancel":
                scope.cancel()
                await trio.sleep_forever()
    assert (living(members), (me.num_fds(), me.children())) == ([], before)
    assert bystander.poll() is None


@pytest.mark.parametrize("agent_dies_first", [False, True])
async def test_a_keeper_that_cannot_adopt_ends_what_it_saw(tmp_path, monkeypatch, agent_dies_first):
    """The way that it works on macOS."""
    if os.environ["ACP_HARNESS_SANDBOX"] == "bubblewrap":
        monkeypatch.setenv("ACP_HARNESS_SANDBOX", "none")  # The first process always adopts.
    source = Path(child._KEEPER).read_text()
    assert source.count("= _adopt_orphans()") == 1
    (tmp_path / "keeper.py").write_text(source.replace("= _adopt_orphans()", "= False"))
    monkeypatch.setattr(child, "_KEEPER", str(tmp_path / "keeper.py"))
    family = Family(usual_agent().on("work", Sleep(2)).on("die", Exit()), tmp_path)
    async with open_client(family.command, env={"NO_ORPHAN": "1"}) as client:
        await say(client, "work")
        members = family.members()
        if agent_dies_first:
            with pytest.raises(harness.ConnectionLost):
                await say(client, "die")
    assert living(members) == []


async def test_a_cancel_at_any_moment_of_the_start_leaves_nothing(tmp_path):
    command, me = usual_agent().command(tmp_path), psutil.Process()
    before = me.num_fds(), me.children()
    for seconds in (0, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1):
        with trio.move_on_after(seconds):
            async with open_client(command) as client:
                await say(client, "hang")
        assert (me.num_fds(), me.children()) == before


@pytest.mark.parametrize("signals", [[signal.SIGINT], [signal.SIGINT] * 20, [signal.SIGKILL]])
async def test_nothing_outlives_a_host_that_is_interrupted_or_killed(tmp_path, signals):
    family = Family(ScriptedAgent(Say("x", repeat=math.inf)), tmp_path)
    program = f"""
        import os, trio, harness
        async def main():
            async with harness.open_client({family.command!r}, sandbox={sandbox()}) as client:
                async with client.prompt("go").stream() as turn:
                    await anext(turn)
                    print(flush=True)
                    async for event in turn:
                        pass
        try:
            trio.run(main)
        except KeyboardInterrupt:
            os._exit(130)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    (temporary := tmp_path / "temporary").mkdir()
    env = os.environ | {"TMPDIR": str(temporary)}
    host = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE, env=env)
    try:
        async with host.stdout:
            await host.stdout.receive_some()
        members = family.members()
        everyone = psutil.Process(host.pid).children(recursive=True)
        for number in signals:
            host.send_signal(number)
            await trio.sleep(0.02)
        status = await host.wait()
    finally:
        host.kill()
    if signals != [signal.SIGKILL]:
        assert (status, living(members)) == (130, [])
    await until_gone(everyone)
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize(("end", "status"), [("exit 143", 143), ("kill -TERM $$", -15)])
async def test_a_status_is_not_taken_for_a_signal(tmp_path, end, status):
    command = ["sh", "-c", f'"$@"; {end}', "sh", *ScriptedAgent(Exit(0)).command(tmp_path)]
    async with open_client(command) as client:
        with pytest.raises(harness.ConnectionLost) as raised:
            await say(client, "go")
    assert raised.value.exit_status == status
    assert ("it was confined by" in str(raised.value)) == (sandbox() is None)


async def test_an_agent_that_needs_a_signal_to_stop_has_time_to_save(tmp_path):
    script = 'trap "sleep 0.2; echo all > saved; exit" TERM; "$@"; sleep 600 & wait'
    command = ["sh", "-c", script, "sh", *ScriptedAgent().command(tmp_path)]
    async with open_client(command, workspace=tmp_path, permissions="edit") as client:
        await say(client, "go")
    assert (tmp_path / "saved").read_text() == "all\n"


async def test_the_commands_of_one_session_can_be_ended(tmp_path):
    script = "ID=a sleep 600 & echo $!; ID=b sleep 600 & echo $!; wait"
    command = harness.Command(["sh", "-c", script], {"PATH": os.defpath}, tmp_path)
    settings = harness.Settings(workspace=tmp_path, sandbox=sandbox())
    since, lines = time.monotonic(), []
    async with open_confined(command, settings, str) as link:
        while len(lines) < 2:
            lines += filter(None, await link.receive())
        ended, spared = map(descendant, lines)
        with trio.fail_after(30):
            while not all("ID" in each.environ() for each in (ended, spared)):  # noqa: ASYNC110
                await trio.sleep(0.02)
        await link.end_commands("ID", "a", since, math.inf)
        await until_gone([ended])
        assert is_alive(spared)


async def test_killing_the_keeper_still_ends_the_agent(tmp_path):
    command = ["sh", "-c", 'echo $$ > pid; exec "$@"', "sh", *usual_agent().command(tmp_path)]
    async with open_client(command, workspace=tmp_path, permissions="edit") as client:
        await say(client, "one")
        agent = descendant((tmp_path / "pid").read_text())
        agent.suspend()
        agent.parent().kill()
        await until_gone([agent])
        assert await say(client, "recall") == "one"


async def test_a_turn_answered_before_its_actor_wakes_still_frees_the_seat(tmp_path):
    async with open_client(
        usual_agent().command(tmp_path), pool=harness.Pool(max_processes=1, sessions_per_process=1)
    ) as client:
        for _ in range(20):  # Whether the reader or the actor runs first is trio's coin toss.
            await say(client, "open", "a")
            await trio.sleep(0.01)
            async with client.prompt("quick").session("a").stream() as turn:
                time.sleep(0.03)  # noqa: ASYNC251  The application is busy for a moment.
                [event async for event in turn]
            assert await say(client, "b", "b", timeout=2) == "b"
