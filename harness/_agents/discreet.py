"""For an agent that reads a file before it asks to change it, and sends us the text."""

import os

import attrs

from .._util.aliases import Json
from .._values.policy import PermissionRequest
from .launch import NamedAdapter


class DiscreetAdapter(NamedAdapter):
    """Where principals share its store, such a file may be another's conversation."""

    def update(self, update: Json) -> None:
        if isinstance(content := update.get("content"), list):
            shown = (each for each in content if "path" not in each or self._shows(each["path"]))
            update["content"] = list(shown)
        self.emit(update)

    def without_outside_text(self, request: PermissionRequest) -> PermissionRequest:
        return attrs.evolve(request, diffs=tuple(d for d in request.diffs if self._shows(d.path)))

    def _shows(self, path: str) -> bool:
        workspace = self.settings.workspace
        # In /proc, a path leads the agent elsewhere than it does us.
        is_inside = all(
            each.startswith(f"{workspace}/")
            for each in (os.path.abspath(workspace / path), os.path.realpath(workspace / path))
        )
        return is_inside or self._runtime.needs_own_store(self.settings)
