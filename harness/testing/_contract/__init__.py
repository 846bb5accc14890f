"""The tests that every runtime passes, run on a real agent and a `ScriptedModel`."""

import pytest

pytest.register_assert_rewrite(__name__)

from .permissions import PermissionCases  # noqa: E402
from .principals import PrincipalCases  # noqa: E402
from .rig import Subject  # noqa: E402
from .set_ups import SetUpCases  # noqa: E402
from .turns import TurnCases  # noqa: E402

__all__ = ["RuntimeContract", "Subject"]


class RuntimeContract(TurnCases, PermissionCases, PrincipalCases, SetUpCases):
    """Subclass this as `TestSomething`, with a fixture named `subject` that gives a `Subject`."""
