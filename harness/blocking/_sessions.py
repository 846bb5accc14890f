"""A blocking client's named sessions, and the conversations that its agent keeps."""

import builtins
from contextlib import suppress

import trio

from .. import Event, Operation, Session, StoredSession, UserText
from .. import Sessions as TrioSessions
from ._loop import Loop


class Sessions:
    """`client.sessions`. Each method does and raises what `harness.Sessions` says, and blocks."""

    def __init__(self, loop: Loop, sessions: TrioSessions) -> None:
        self._loop = loop
        self._sessions = sessions

    def supports(self, operation: Operation, *, principal: str | None = None) -> bool:
        """Whether the agent offers an operation."""
        return self._loop.run(lambda: self._sessions.supports(operation, principal=principal))

    def opened(self, *, principal: str | None = None) -> builtins.list[Session]:
        """The sessions that are open in this client, by name."""
        return self._loop.run_sync(lambda: self._sessions.opened(principal=principal))

    def names(self, *, principal: str | None = None) -> dict[str, str]:
        """Each name that a turn would continue, and its conversation's id."""
        return self._loop.run(lambda: self._sessions.names(principal=principal))

    def list(self, *, principal: str | None = None) -> builtins.list[StoredSession]:
        """The workspace's stored conversations."""
        return self._loop.run(lambda: self._sessions.list(principal=principal))

    def hand_over(self, id: str, *, to: str) -> None:
        """Give a stored conversation that has no owner to a principal."""
        self._loop.run(lambda: self._sessions.hand_over(id, to=to))

    def load(
        self, name: str, id: str, *, principal: str | None = None
    ) -> builtins.list[Event | UserText]:
        """Open a stored conversation under a name, and return its history."""
        return self._loop.run(lambda: self._sessions.load(name, id, principal=principal))

    def resume(self, name: str, id: str, *, principal: str | None = None) -> Session:
        """As `load`, but the agent replays nothing."""
        return self._loop.run(lambda: self._sessions.resume(name, id, principal=principal))

    def fork(self, name: str, new_name: str, *, principal: str | None = None) -> Session:
        """Copy a session's conversation to a new name."""
        return self._loop.run(lambda: self._sessions.fork(name, new_name, principal=principal))

    def delete(self, id: str, *, principal: str | None = None) -> None:
        """Delete a stored conversation, first closing the session that has it."""
        self._loop.run(lambda: self._sessions.delete(id, principal=principal))

    def close(self, name: str, *, principal: str | None = None) -> None:
        """Close a session and forget its name. This succeeds even when the client is closed."""
        with suppress(trio.ClosedResourceError):
            self._loop.run(lambda: self._sessions.close(name, principal=principal))
