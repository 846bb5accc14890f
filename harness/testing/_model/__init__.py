"""A model server on loopback that follows a script, so that real agents run with no key."""

from .script import ModelRequest, Reply, ToolUse
from .server import ScriptedModel

__all__ = ["ModelRequest", "Reply", "ScriptedModel", "ToolUse"]
