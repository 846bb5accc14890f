"""The pinned real agents that the tests run. As a program, this installs them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent.parent / ".agents"
NODE_MAJOR = 22


class Install(NamedTuple):
    folder: str
    package: str
    runtime: str = ""
    program: str = ""

    @property
    def executable(self):
        return FOLDER / self.folder / "node_modules" / ".bin" / self.program

    @property
    def files(self):
        return FOLDER / self.folder / "node_modules" / self.package.rpartition("@")[0]

    @property
    def stamp(self):
        return FOLDER / self.folder / "installed"

    def is_there(self):
        return self.stamp.exists() and self.stamp.read_text() == self.package


AGENTS = {
    install.folder: install
    for install in [
        Install("opencode-1", "opencode-ai@1.19.5", "opencode", "opencode"),
        Install("opencode-2", "@opencode/cli@2.2.5", "opencode", "opencode"),
        Install("codex", "@agentclientprotocol/codex-acp@2.14.1", "codex", "codex-acp"),
        Install("goose", "@aaif/goose-acp@1.50.0", "goose", "goose"),
        Install(
            "claude", "@agentclientprotocol/claude-agent-acp@0.117.1", "claude", "claude-agent-acp"
        ),
        Install("gemini", "@google/gemini-cli@0.72.0", "gemini", "gemini"),
    ]
}
SCHEMA = Install("schema", "@agentclientprotocol/sdk@2.14.0")


def has_node():
    if not (shutil.which("node") and shutil.which("npm")):
        return False
    version = subprocess.run(["node", "--version"], capture_output=True, text=True).stdout
    return int(re.match(r"v(\d+)", version)[1]) >= NODE_MAJOR


def install(wanted):
    if not wanted.is_there():
        options = ["--no-audit", "--no-fund", "--loglevel=error"]
        prefix = FOLDER / wanted.folder
        subprocess.run(["npm", "install", *options, "--prefix", prefix, wanted.package], check=True)
        wanted.stamp.write_text(wanted.package)


if __name__ == "__main__":
    if has_node():
        for each in [*AGENTS.values(), SCHEMA]:
            install(each)
    else:
        print(
            f"Node {NODE_MAJOR} or newer is not on PATH: the tests of real agents will be skipped."
        )
        sys.exit(1 if os.environ.get("CI") else 0)
