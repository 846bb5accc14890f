import shlex

import pytest

from harness import Sandbox, Settings
from harness.testing import ScriptedAgent

from ..docs import example


@pytest.fixture
def reader(shell, backend):
    """Runs the command line on an agent that first tries to read a file, and tells if it could."""

    def read(path, *options):
        agent = ScriptedAgent().command(shell.folder / "agent")
        script = f'grep -qs . {path} && exec "$@"'
        argv = shlex.join(["sh", "-c", script, "sh", *agent])
        status, stdout, stderr = shell("run", "hi", "--command", argv, *options)
        assert stdout == "hi\n" or (status == 1 and f"confined by {backend}" in stderr), stderr
        return status == 0

    shell.env["ACP_HARNESS_SANDBOX"] = backend
    return read


def test_options_widen_the_sandbox_and_turn_it_off(shell, reader):
    for name in ("a", "b"):
        (shell.home / name).write_text("text")
    (shell.folder / "c.toml").write_text("sandbox.read = ['home/a']")
    assert not reader("~/a", "--permissions", "run")
    assert reader("~/a", "--no-sandbox")
    assert reader("~/a", "--permissions", "allow-all")
    assert not reader("~/a", "--permissions", "allow-all", "--sandbox")
    for name in ("~/a", "~/b"):
        assert reader(name, "--config", "../c.toml", "--sandbox-read", "../home/b")


def test_the_config_file_is_out_of_reach_in_the_workspace(shell, reader):
    for name in ("harness.toml", "other.toml"):
        (shell.workspace / name).write_text("timeout = 100")
    assert reader("other.toml", "--config", "harness.toml")
    assert not reader("harness.toml", "--config", "harness.toml")


def test_with_no_back_end_the_refusal_and_doctor_say_so(shell):
    shell.use(ScriptedAgent())
    shell.env["ACP_HARNESS_SANDBOX"] = "none"
    status, _, stderr = shell("run", "hi")
    assert (status, "--no-sandbox" in stderr) == (1, True)
    assert "sandbox     none works here" in shell("doctor")[1]
    assert "sandbox     off\n" in shell("doctor", "--no-sandbox")[1]
    assert shell("run", "hi", "--no-sandbox") == (0, "hi\n", "")
    assert shell("run", "hi", "--no-sandbox", "--sandbox-read", ".")[0] == 2


def test_the_config_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    file = tmp_path / "harness.toml"
    file.write_text(example("sandbox-in-config"))
    wanted = Sandbox(read=["/home/ann/datasets"], write=[tmp_path / "reports"])
    assert Settings.from_toml(file).sandbox == wanted
    file.write_text("sandbox = false")
    assert Settings.from_toml(file).sandbox is False
    for text, message in [
        ("sandbox = 'off'", "true, false, or a table"),
        ("sandbox.read = '~/a'", "sandbox: read must be a list"),
        ("sandbox.reads = []", "did you mean 'read'"),
    ]:
        file.write_text(text)
        with pytest.raises(ValueError, match=message):
            Settings.from_toml(file)
