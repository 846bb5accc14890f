import subprocess

import pytest

import harness
from harness._host.judge import Judge


class Bench:
    """A workspace, `work`, in a home folder, and the policy's answers about it."""

    def __init__(self, home):
        self.home, self.work = home, home / "work"
        self.put("a.py", "needle = 1\n")
        self.put("src/b.py", "needle = 2\n")
        self.put("../outside/secret.txt", "needle\n")
        (self.work / "door").symlink_to("../outside")

    def put(self, name, text="x"):
        (path := self.work / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def git(self, *words):
        who = ["-c", "user.name=x", "-c", "user.email=x@example.com"]
        return subprocess.check_output(["git", *who, *words], cwd=self.work, text=True).strip()

    async def reason(self, permissions="read-only", settings={}, **fields):  # noqa: B006
        judge = Judge(
            harness.Settings(
                **{"workspace": self.work, "sandbox": False, **settings}, permissions=permissions
            )
        )
        request = harness.PermissionRequest(
            session=None, principal=None, tool_call_id="1", title="", **fields
        )
        return (await judge.settle(await judge.verdict(request))).reason

    async def runs(self, line, permissions="read-only", **more):
        return not await self.reason(permissions, kind="execute", command=line, **more)

    async def allows(self, kind, path, permissions="edit", **more):
        return not await self.reason(permissions, kind=kind, paths=(str(path),), **more)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    return Bench(tmp_path)
