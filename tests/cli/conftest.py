import json
import os
import shlex
import subprocess
import sys
import time

import pytest

from harness.testing import scratch_env

from ..docs import ROOT

PATIENCE = 120  # Seconds. Only a failing test waits this long.


def wait_for(condition, describe=lambda: "the condition never held"):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.02)


class Shell:
    """Runs `acp-harness` as a user would, with a home and a workspace of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.home, self.workspace = folder / "home", folder / "workspace"
        self.home.mkdir()
        self.workspace.mkdir()
        self.argv = [sys.executable, "-P", "-m", "harness._cli"]
        self.env = {
            "HOME": str(self.home),
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(ROOT),
        }
        self.agent = []

    def use(self, agent):
        """Name this scripted agent in the commands that follow."""
        self.agent = ["--command", shlex.join(agent.command(self.folder / "agent"))]

    def use_real(self, install, model):
        """As `use`, for a pinned agent on a model that is serving."""
        lines = [
            f"agent = '{install.runtime}'",
            f"executable = '{install.executable}'",
            f"model = '{model.models[0]}'",
            f"provider = {{ base_url = '{model.base_url}', api_key.from_env = 'KEY' }}",
            "[env]",
            *(f"{name} = {json.dumps(value)}" for name, value in scratch_env(self.home).items()),
        ]
        (self.folder / "real.toml").write_text("\n".join(lines))
        self.agent, self.env["KEY"] = ["--config", "../real.toml"], model.api_key

    def overhear(self, agent):
        """As `use`. Returns the file that collects what the agent is sent."""
        log = self.folder / "sent"
        log.touch()
        argv = ["sh", "-c", 'tee "$0" | "$@"', str(log), *agent.command(self.folder / "agent")]
        self.agent = ["--command", shlex.join(argv)]
        return log

    def start(self, *words, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        argv = [*self.argv, *words, *self.agent]
        return subprocess.Popen(argv, env=self.env, cwd=self.workspace, **pipes | options)

    def __call__(self, *words, stdin=b""):
        """Returns the exit status, stdout and stderr."""
        with self.start(*words) as process:
            try:
                stdout, stderr = process.communicate(stdin, PATIENCE)
            finally:
                process.kill()
        assert b"Traceback" not in stderr, stderr.decode()
        return process.returncode, stdout.decode(), stderr.decode()


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)
