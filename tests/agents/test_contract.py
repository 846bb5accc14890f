"""The contract on the pinned agents: whole under bubblewrap, and its permission part elsewhere."""

import os
import subprocess
import sys

import pytest

from harness.testing import RuntimeContract
from harness.testing._contract.permissions import PermissionCases
from harness.testing._contract.principals import PrincipalCases

from ..docs import ROOT

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the back end is Linux's")


class TestPinnedAgents(RuntimeContract):
    pass


@on_linux
class TestUnderLandlock(PermissionCases, PrincipalCases):
    @pytest.fixture(autouse=True)
    def backend(self, monkeypatch):
        monkeypatch.setenv("ACP_HARNESS_SANDBOX", "landlock")


class TestWithNoSandbox(PermissionCases):
    @pytest.fixture(autouse=True)
    def backend(self, monkeypatch):
        monkeypatch.setenv("ACP_HARNESS_SANDBOX", "none")


@on_linux
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_as_a_user_who_is_not_root(install, backend, tmp_path):
    # In a namespace of its own, root keeps its files and loses its powers.
    ordinary = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
    names = ("test_read_only", "test_run")
    cases = [f"{__file__}::TestPinnedAgents::{name}[{install.folder}]" for name in names]
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/t"]
    done = subprocess.run(
        [*ordinary, sys.executable, "-m", "pytest", *options, *cases],
        cwd=ROOT,
        env=os.environ | {"ACP_HARNESS_SANDBOX": backend},
        capture_output=True,
        text=True,
    )
    assert "2 passed" in done.stdout, done.stdout[-4000:] + done.stderr
