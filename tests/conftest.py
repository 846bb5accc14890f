import functools
import os

import hypothesis
import pytest

from . import installs
from .sandbox.backends import backend, backend_or_none  # noqa: F401

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile("long", max_examples=5000, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

_has_node = functools.cache(installs.has_node)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI: {report.longrepr}"
    return report


def need(install):
    if not (install.is_there() and _has_node()):
        pytest.skip(f"needs Node {installs.NODE_MAJOR}+ and {install.package}: `nox -s agents`")
    return install


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.agents) for name in installs.AGENTS],
)
def install(request):
    """Each of the pinned real agents in turn."""
    return need(installs.AGENTS[request.param])
