"""Answers one session's requests."""

from ..policy import PermissionRequest
from ..settings import Settings
from ..wire import messages
from ..wire.codec import Json
from .turn import RunningTurn, SessionOwner


def capabilities(settings: Settings) -> Json:
    """What every agent is offered in `initialize`."""
    return {"session": {"notices": {}}}


def offers(capabilities: Json, method: str) -> bool:
    return method == "session/request_permission"


class Host:
    def __init__(self, settings: Settings, owner: SessionOwner) -> None:
        self._settings = settings
        self._owner = owner

    async def answer(self, turn: RunningTurn, method: str, params: Json) -> Json:
        """The result of an offered method, or `RequestError`. Cancelled when the turn ends."""
        asked = messages.read(params, messages.Permission)
        call = asked.tool_call
        request = PermissionRequest(
            session=self._owner.name,
            principal=self._owner.principal,
            tool_call_id=call.tool_call_id,
            title=call.title or "",
            kind=call.kind or "other",
        )
        policy = self._settings.permissions
        allowed = await policy(request) is True if callable(policy) else False
        if not allowed:
            turn.refused.append(request)
        for option in asked.options:
            if option.kind == ("allow_once" if allowed else "reject_once"):
                return {"outcome": {"outcome": "selected", "optionId": option.option_id}}
        return {"outcome": {"outcome": "cancelled"}}
