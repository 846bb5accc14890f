"""`run` and `chat` in a real terminal, which tmux provides."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile

import psutil
import pytest

from harness.testing import Ask, Call, Echo, Fail, Recall, Say, ScriptedAgent, Sleep, Tool, Update

from .conftest import wait_for


class Tmux:
    def __init__(self, shell, socket):
        self._shell, self._socket = shell, socket

    def __call__(self, *words):
        argv = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *words]
        env = self._shell.env
        return subprocess.run(argv, env=env, capture_output=True, text=True).stdout

    def start(self, *words):
        shell = self._shell
        command = shlex.join([*shell.argv, *words, *shell.agent])
        script = f'trap : INT; {command}; echo "status $?"; exec cat'
        self("new-session", "-d", "-x120", "-y60", "-c", shell.workspace, "sh", "-c", script)

    def screen(self):
        return self("capture-pane", "-p").rstrip()

    def see(self, pattern):
        wait_for(lambda: re.search(pattern, self.screen()), lambda: f"{pattern}\n{self.screen()}")

    def type(self, *keys):
        self("send-keys", *keys)

    def say(self, *keys):
        self.see(r"\n>$")
        self.type(*keys, "Enter")


@pytest.fixture
def tmux(shell):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        terminal = Tmux(shell, f"{folder}/socket")
        yield terminal
        terminal("kill-server")


def test_run_shows_the_turn_as_it_happens(shell, tmux):
    escapes = "\x1b[2J\x1b]2;taken\x07"
    plan = [{"content": "Look" + escapes, "status": "in_progress", "priority": "high"}]
    shell.use(
        ScriptedAgent(
            Say("First words"),
            Update({"sessionUpdate": "plan", "entries": plan}),
            Tool("Read a.py" + escapes),
            Tool("Read b.py", status="failed", output="no such file"),
            Say(escapes[:1]),
            Say(escapes[1:]),
            Update({"sessionUpdate": "tool_call", "toolCallId": "t", "title": "make test"}),
            Sleep(),
        )
    )
    tmux.start("run", "go")
    tmux.see(r"[⠀-⣿] \d+s make test$")
    tmux.type("C-c")
    tmux.see("status 130")
    spelled = r"\x1b[2J\x1b]2;taken\x07"
    assert tmux.screen().splitlines() == [
        "First words",
        "Plan",
        f"  [>] Look{spelled}",
        f"✓ Read a.py{spelled}",
        "✗ Read b.py: no such file",
        spelled,
        "… make test",
        "status 130",
    ]
    assert "taken" not in tmux("display-message", "-p", "#{pane_title}")


def test_chat_edits_lines_and_outlives_ctrl_c_and_failures(shell, tmux):
    agent = ScriptedAgent(Say("heard "), Echo())
    agent.on("stall", Say("stalling"), Sleep()).on("fail", Fail("no model")).on("recall", Recall())
    sent = shell.overhear(agent)
    tmux.start("chat", "--session", "mine")
    tmux.say("bc", "C-a", "a")
    tmux.see("heard abc")
    tmux.say("thrown away", "C-c", "Up", "d")
    tmux.see("heard abcd")
    tmux.say("stall")
    tmux.see("stalling")
    tmux.type("C-c")
    tmux.see("Cancelled")
    tmux.say("fail")
    tmux.see("no model")
    tmux.say("recall")
    tmux.see(r"abc \| abcd \| stall \| fail\n>$")
    assert "session/cancel" in sent.read_text()
    tmux.type("C-d")
    tmux.see("status 0")

    tmux("respawn-pane", "-k")
    tmux.see("Continuing mine")
    tmux.say("Up")
    tmux.see(r"fail \| recall")
    history = shell.home / ".local/state/acp-harness/chat-history.v1"
    assert history.stat().st_mode & 0o077 == 0


def test_chat_puts_to_the_person_what_the_policy_leaves_open(shell, tmux):
    def ask(title, **more):
        return Ask(title, **more, allowed=[Say(f"did {title}")], refused=[Say(f"left {title}")])

    (shell.workspace / "rules.toml").write_text("permissions.deny = [{ kind = 'fetch' }]")
    diff = {"type": "diff", "path": "a.py", "oldText": "keep\nold\n", "newText": "keep\nnew\n"}
    call = {"toolCallId": "e", "title": "Edit", "kind": "edit", "content": [diff]}
    options = [
        {"optionId": kind, "name": "", "kind": kind} for kind in ("allow_once", "reject_once")
    ]
    agent = (
        ScriptedAgent()
        .on("read", ask("read", kind="read", paths=["a.py"]))
        .on("fetch", ask("fetch", kind="fetch"))
        .on("build", ask("build", input={"command": "make\nrm x\x1b[2K"}))
        .on("edit", Call("session/request_permission", {"toolCall": call, "options": options}))
    )
    shell.use(agent)
    tmux.start("chat", "--config", "rules.toml")
    tmux.say("read")
    tmux.see("did read")
    tmux.say("fetch")
    tmux.see("left fetch")

    question = r"│ \$ make\n  │ rm x\\x1b\[2K\n  Allow\? \[y/N\]$"
    tmux.say("build", "Enter", "y")  # A yes that is typed ahead does not count.
    tmux.see(question)
    tmux.type("Enter")
    tmux.see("left build")
    tmux.say("build")
    tmux.see(question)
    tmux.type("C-c")
    tmux.see("Cancelled")
    assert "did build" not in tmux.screen()

    tmux.say("edit")
    tmux.see(r"(?s)a\.py.*│  keep\n  │ -old\n  │ \+new.*\[y/N\]$")
    tmux.type("y", "Enter")
    tmux.see("allow_once")


def test_chat_puts_the_agents_questions_to_the_person(shell, tmux):
    colours = [{"const": "t", "title": "Teal"}, {"const": "o", "title": "Ochre\x1b[2J"}]
    properties = {
        "colour": {"type": "string", "title": "Colour", "oneOf": colours},
        "sizes": {"type": "array", "items": {"type": "string", "enum": ["S", "M", "L"]}},
        "count": {"type": "integer"},
        "gift": {"type": "boolean"},
        "note": {"type": "string"},
    }
    schema = {"type": "object", "properties": properties, "required": ["colour"]}
    form = {"mode": "form", "message": "Which shirt?", "requestedSchema": schema}
    shell.use(ScriptedAgent(Call("elicitation/create", form)))
    tmux.start("chat")
    tmux.say("go")
    for prompt, line in [
        (r"│ Which shirt\?\n  │ Colour\n  │   1. Teal\n  │   2. Ochre\\x1b\[2J\n  Its number:", ""),
        ("Its number:\n  Its number:", "3"),
        ("3\n  Its number:", "2"),
        ("Their numbers, or Enter to skip:", "1, 3"),
        ("A whole number, or Enter to skip:", "12"),
        ("y or n, or Enter to skip:", "n"),
        ("Text, or Enter to skip:", ""),
    ]:
        tmux.see(prompt + "$")
        tmux.type("-l", line + "\n")
    tmux.see(r"accept.*\n>$")
    content = {"colour": "o", "sizes": ["S", "L"], "count": 12, "gift": False}
    assert json.loads(tmux.screen().splitlines()[-2]) == {"action": "accept", "content": content}

    tmux.say("go")
    tmux.see("Its number:$")
    tmux.type("C-d")
    tmux.see(r'"decline"}\n>$')


@pytest.mark.parametrize("in_a_turn", [False, True])
def test_chat_stops_in_order_on_sigterm(shell, tmux, in_a_turn):
    sent = shell.overhear(ScriptedAgent(Say("working"), Sleep()))
    tmux.start("chat")
    tmux.see(r"\n>$")
    if in_a_turn:
        tmux.say("go")
        tmux.see("working")
    [chat] = psutil.Process(int(tmux("display-message", "-p", "#{pane_pid}"))).children()
    chat.terminate()
    tmux.see("status 143")
    assert "Terminated" not in tmux.screen()
    assert ("session/cancel" in sent.read_text()) == in_a_turn


def test_chat_needs_a_terminal(shell):
    shell.use(ScriptedAgent())
    status, _, stderr = shell("chat")
    assert status == 2
    assert "needs a terminal" in stderr


def test_chat_on_a_real_agent(shell, tmux, install, scripted_model):
    shell.use_real(install, scripted_model)
    tmux.start("chat")
    tmux.say("hello")
    tmux.see(r"Hello from the scripted model\.")
    tmux.see(r"\n>$")
    tmux.type("C-d")
    tmux.see("status 0")
