import os
import subprocess

import pytest

import harness
from harness._sandbox import open_confined
from harness._util import own_files


def put(path, text="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


class Lab:
    """A home with a workspace in it, and a shell that is confined as an agent is."""

    def __init__(self, folder):
        self.home, self.temporary = folder / "home", folder / "temporary"
        self.work, self.outside = self.home / "project", self.home / "documents"
        for each in (self.work, self.outside, self.temporary):
            each.mkdir(parents=True)
        self.env = {"HOME": str(self.home), "PATH": os.defpath, "TMPDIR": str(self.temporary)}
        self.needs = harness.Sandbox()
        self.arguments = []

    def settings(self, **keywords):
        return harness.Settings(**{"workspace": self.work} | keywords)

    async def sh(self, script, settings=None, **keywords):
        """The script's output and errors."""
        settings = settings or self.settings(**keywords)
        argv = ["sh", "-c", f"exec 2>&1; {script}", "sh", *self.arguments]
        command = harness.Command(argv, self.env, settings.workspace, self.needs)
        lines = []
        with pytest.raises(harness.ConnectionLost):
            async with open_confined(command, settings, str) as link:
                while True:
                    lines += await link.receive()
        return b"\n".join(lines).decode()

    async def access(self, *paths, **keywords):
        """For each file that holds some text: "rw", "r" or ""."""
        tries = 'printf :; grep -qs . "{0}" && printf r; (echo >> "{0}") 2>&- && printf w; echo;'
        output = await self.sh(" ".join(map(tries.format, paths)), **keywords)
        return [line[1:] for line in output.splitlines()]

    def git(self, folder, *words):
        subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True, env=self.env)

    def repository(self, folder):
        put(self.home / ".gitconfig", "[include]\npath = dotfiles/git")
        put(self.home / "dotfiles/git", "[user]\nname = Ann\nemail = ann@example.com")
        put(folder / "a.txt")
        for words in (["init"], ["add", "."], ["commit", "-m", "First"]):
            self.git(folder, *words)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    lab = Lab(tmp_path.resolve())
    monkeypatch.setenv("HOME", str(lab.home))
    for name in ("CONFIG", "DATA", "STATE", "CACHE"):
        monkeypatch.delenv(f"XDG_{name}_HOME", raising=False)
    monkeypatch.setattr(own_files, "_loaded", set())
    return lab
