"""What the tests of single agents share."""

import pytest

from ..conftest import need
from ..installs import AGENTS


@pytest.fixture
def install(pinned):
    """In a module that imports it, this takes the place of the fixture for all six."""
    return need(AGENTS[pinned])


def on(*names):
    return pytest.mark.parametrize(
        "pinned", [pytest.param(name, marks=pytest.mark.agents) for name in names]
    )


def result(rig):
    """What the model was last told by a tool."""
    return rig.last.tool_results[-1]
