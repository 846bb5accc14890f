"""The blocking client in programs that are interrupted, exit or fork."""

import inspect
import signal
import subprocess
import sys

import psutil
import pytest

import harness.blocking
from harness._util.processes import is_alive
from harness.testing import Ask, Recall, Say, ScriptedAgent, Sleep

from .test_client import PATIENCE, until

PROGRAM = """
import os, signal, sys, threading, trio, harness.blocking
signal.signal(signal.SIGINT, signal.default_int_handler)

def ready(request=None):
    print("ready", flush=True)
    threading.Event().wait()

client = harness.blocking.open_client(sys.argv[1:], permissions=ready, cancel_grace=60)
prompt = client.prompt().session("a")
"""


@pytest.fixture
def run_program(tmp_path):
    """Runs a program on a child agent, acts once it is ready, and checks that nothing is left."""
    agent = (
        ScriptedAgent()
        .on("hang", Say("so far"), Sleep())
        .on("recall", Recall())
        .on("ask", Ask("rm"))
    )

    def run(code, act):
        argv = [sys.executable, "-c", PROGRAM + inspect.cleandoc(code), *agent.command(tmp_path)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(argv, text=True, **pipes) as program:
            try:
                assert program.stdout.readline() == "ready\n"
                children = psutil.Process(program.pid).children(recursive=True)
                act(program)
                out, err = program.communicate(timeout=PATIENCE)
            finally:
                program.kill()
        assert children
        assert [child for child in children if child.is_running()] == []
        return out, err

    return run


def ctrl_c(program):
    program.send_signal(signal.SIGINT)


def test_ctrl_c_ends_the_call_and_the_session_goes_on(run_program):
    code = """
        try:
            prompt.user("ask").call()
        except KeyboardInterrupt:
            print(prompt.user("recall").options(timeout=20).call().content)
    """
    assert run_program(code, ctrl_c) == ("ask\n", "")


def test_ctrl_c_comes_out_of_the_blocks_as_itself(run_program):
    code = """
        with client, prompt.user("ask").stream() as turn:
            list(turn)
    """
    _, err = run_program(code, ctrl_c)
    assert err.endswith("\nKeyboardInterrupt\n")
    assert err.count("Traceback") == 1


def test_a_program_exits_while_a_thread_is_still_in_the_block(run_program):
    code = """
        def stay():
            with client, prompt.user("hang").stream() as turn:
                next(turn)
                ready()
        threading.Thread(target=stay, daemon=True).start()
        sys.stdin.read()
    """
    assert run_program(code, lambda _: None) == ("", "")


def test_a_forked_process_is_refused_and_leaves_the_parent_alone(run_program):
    code = """
        import warnings; warnings.simplefilter("ignore", DeprecationWarning)
        prompt.user("one").call()
        print("ready", flush=True)
        sys.stdin.read()
        if os.fork() == 0:
            try:
                prompt.user("two").call()
            except trio.ClosedResourceError:
                sys.exit("refused")
        os.wait()
        print(prompt.user("recall").call().content)
    """
    assert run_program(code, lambda _: None) == ("one\n", "refused\n")


def test_ctrl_c_at_any_moment_leaves_the_client_working(run_program):
    code = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        client.open_session("a")
        print("ready", flush=True)
        sys.stdin.read()
        for n in range(1, 1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, n / 1e6)
                for _ in range(1000):  # Python drops an interrupt that lands in a finalizer.
                    client.statistics()
                    with client.prompt("hi").session("b").stream() as turn:
                        next(turn)
                    client.sessions.close("b")
                    client.sessions.names()
            except KeyboardInterrupt:
                pass
        print(prompt.user("still here").call().content)
    """
    assert run_program(code, lambda _: None)[0] == "still here\n"


def test_a_forked_worker_keeps_neither_the_agent_nor_a_name_of_a_killed_program(tmp_path):
    command, state = ScriptedAgent(Recall()).command(tmp_path / "agent"), tmp_path / "state"
    code = f"""
        import multiprocessing, time, harness.blocking
        client = harness.blocking.open_client({command!r}, state_dir={str(state)!r})
        client.prompt("one").session("a").call()
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        worker.start()
        print(worker.pid, flush=True)
        time.sleep(600)
    """
    argv = [sys.executable, "-Wignore", "-c", inspect.cleandoc(code)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as program:
        worker = psutil.Process(int(program.stdout.readline()))
        try:
            agents = set(psutil.Process(program.pid).children(recursive=True)) - {worker}
            program.kill()
            until(lambda: agents and not any(map(is_alive, agents)))
            with harness.blocking.open_client(command, state_dir=state) as client:
                assert client.prompt("two").session("a").wait_if_busy(0).call().content == "one"
            assert is_alive(worker)
        finally:
            worker.kill()
