"""Agents and models that follow a script, for tests that need no key and no waiting."""

import importlib
from typing import TYPE_CHECKING

from ._steps import (
    Answer,
    Ask,
    Call,
    Echo,
    Exit,
    Fail,
    IgnoreCancels,
    OnCancel,
    Recall,
    Say,
    SayOptions,
    Sleep,
    Step,
    Stop,
    StopReading,
    Think,
    Tool,
    Update,
    Write,
)

if TYPE_CHECKING:
    from ._agent import ScriptedAgent
    from ._contract import RuntimeContract, Subject
    from ._model import ModelRequest, Reply, ScriptedModel, ToolUse
    from ._recording import record
    from ._replaying import replay
    from ._scratch import scratch_env, scratch_settings

__all__ = [
    "Answer",
    "Ask",
    "Call",
    "Echo",
    "Exit",
    "Fail",
    "IgnoreCancels",
    "ModelRequest",
    "OnCancel",
    "Recall",
    "Reply",
    "RuntimeContract",
    "Say",
    "SayOptions",
    "ScriptedAgent",
    "ScriptedModel",
    "Sleep",
    "Step",
    "Stop",
    "StopReading",
    "Subject",
    "Think",
    "Tool",
    "ToolUse",
    "Update",
    "Write",
    "record",
    "replay",
    "scratch_env",
    "scratch_settings",
]

# These need the `testing` extra, or are slow to import.
_LAZY = dict.fromkeys(["ModelRequest", "Reply", "ScriptedModel", "ToolUse"], "model") | {
    "ScriptedAgent": "agent",
    "record": "recording",
    "replay": "replaying",
    "RuntimeContract": "contract",
    "Subject": "contract",
    "scratch_env": "scratch",
    "scratch_settings": "scratch",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            module = importlib.import_module(f"._{_LAZY[name]}", __name__)
        except ModuleNotFoundError as error:
            fix = 'pip install "trio-acp-harness[testing]"'
            raise ModuleNotFoundError(
                f"{name} needs {error.name}: {fix}", name=error.name
            ) from None
        return getattr(module, name)
