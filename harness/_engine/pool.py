"""Decides which process stands behind each session's connection.

Sessions are packed into as few processes as the limits allow, and seated in order of arrival.
While any wait, idle sessions that can be reattached later give up their seats.

Where one session's MCP servers could show in another, a process has a single tenant: it serves
one principal, and is restarted before it serves the next.
"""

import functools
import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import attrs
import trio

from .connection import AgentConnection
from .process import AgentProcess
from .services import Services

_ANYONE = object()
_LONGEST_BACKOFF = 5.0


class _Tenant(NamedTuple):
    principal: str | None
    model: str | None  # Where it takes a process that was started with it.


@attrs.define(eq=False)
class _Place:
    process: AgentProcess
    seats: set[AgentConnection] = attrs.Factory(set)
    tenant: object = _ANYONE
    borrowers: int = 0

    @property
    def empty(self) -> bool:
        return not self.seats and not self.borrowers


class ProcessPool:
    def __init__(self, services: Services) -> None:
        settings, per_session = services.settings, services.runtime.mcp_is_per_session
        self.failed_starts = 0  # In a row.
        self._services = services
        self._limits = settings.pool
        self._by_principal = per_session is False or (
            per_session is None and bool(settings.mcp_auth or settings.tools)
        )
        # A tool call must be traced to its session, and only the process would tell.
        alone = bool(settings.tools) and per_session is not True
        self._capacity = 1 if alone else settings.pool.sessions_per_process
        self._places: dict[AgentProcess, _Place] = {}  # Until the process is gone.
        self._waiting: OrderedDict[AgentConnection, trio.Event] = OrderedDict()
        self._queues: dict[object, OrderedDict[AgentConnection, None]] = {}  # The same, by tenant.
        self._retry_at = -math.inf
        self._closed = False

    @property
    def processes(self) -> list[AgentProcess]:
        return [process for process in self._places if not process.error]

    def warm_up(self) -> None:
        while len(self._open()) < self._limits.warm and self._has_room() and not self.failed_starts:
            self._start()

    def close(self) -> None:
        self._closed = True
        for process in list(self._places):
            process.stop("the client was closed")

    async def seat(self, connection: AgentConnection) -> None:
        """Wait for a seat. If this is cancelled, `connection.seated` tells whether it got one."""
        seated = self._waiting[connection] = trio.Event()
        self._queues.setdefault(self._tenant(connection), OrderedDict())[connection] = None
        try:
            self.rebalance()
            self.warm_up()
            if not connection.seated:
                await seated.wait()
        finally:
            if not connection.seated:
                self._dequeue(connection)
                self.rebalance()

    def leave(self, connection: AgentConnection) -> None:
        if place := self._places.get(connection.process):
            place.seats.discard(connection)
            self._review(connection.process)

    @contextmanager
    def borrow(self) -> Iterator[AgentProcess]:
        """A process for a call that belongs to no session."""
        places = self._open()
        if not places and not self._has_room():
            places = [place for place in self._places.values() if place.process.alive]
        place = places[0] if places else self._start()
        place.borrowers += 1
        place.process.stop_at(math.inf)
        try:
            yield place.process
        finally:
            place.borrowers -= 1
            self._review(place.process)

    def rebalance(self) -> None:
        """Seat those who can be seated, and make room for the rest."""
        while self._waiting and not self._closed:
            first = next(iter(self._waiting))
            if place := self._place_for(self._tenant(first)):
                self._assign(first, place)
                continue
            draining = self._drain_one_for(self._tenant(first))
            others = [place for place in self._open() if place is not draining]
            for tenant in {place.tenant for place in others} & self._queues.keys():
                self._serve_tenant(tenant, [place for place in others if place.tenant == tenant])
            return

    def _tenant(self, connection: AgentConnection) -> _Tenant:
        return _Tenant(
            connection.owner.principal if self._by_principal else None, connection.own_model
        )

    def _open(self) -> list[_Place]:
        return [place for place in self._places.values() if place.process.usable]

    def _has_room(self) -> bool:
        # Retired and stopping processes give up their places, but may at most double the count.
        most = self._limits.max_processes
        return not self._closed and len(self._open()) < most and len(self._places) < 2 * most

    def _place_for(self, tenant: _Tenant) -> _Place | None:
        places = self._open()
        for wanted in [tenant] if tenant.model else [tenant, _ANYONE]:
            for place in places:
                if place.tenant == wanted and len(place.seats) < self._capacity:
                    return place
        if self._has_room():
            return self._start(tenant.model)
        for place in places:
            if place.empty:
                place.process.stop_at(-math.inf)
                return self._start(tenant.model, after=place.process)
        return None

    def _drain_one_for(self, tenant: object) -> _Place | None:
        """Empty a process for a tenant that has no idle seat of its own to take."""
        own = [place for place in self._open() if place.tenant == tenant]
        if any(_can_yield(seat) for place in own for seat in place.seats):
            return None
        # One that has a process will get a seat in time, so it disturbs no busy process.
        fit = _can_yield if own else lambda seat: seat.movable
        place = min(
            (place for place in self._open() if place not in own and all(map(fit, place.seats))),
            key=lambda place: (
                sum(seat.idle_since is None for seat in place.seats),
                sum(not seat.evicted for seat in place.seats),
            ),
            default=None,
        )
        for seat in place.seats if place else ():
            seat.evict()
        return place

    def _serve_tenant(self, tenant: object, places: list[_Place]) -> None:
        queue = self._queues[tenant]
        for place in places:
            while queue and len(place.seats) < self._capacity:
                self._assign(next(iter(queue)), place)
        idle = [s for p in places for s in p.seats if _can_yield(s)]
        idle.sort(key=lambda seat: (not seat.evicted, seat.idle_since))
        for seat in idle[: len(queue)]:
            seat.evict()

    def _assign(self, connection: AgentConnection, place: _Place) -> None:
        place.tenant = self._tenant(connection)
        place.seats.add(connection)
        place.process.stop_at(math.inf)
        connection.process, connection.seated = place.process, True
        self._dequeue(connection).set()

    def _dequeue(self, connection: AgentConnection) -> trio.Event:
        tenant = self._tenant(connection)
        del self._queues[tenant][connection]
        if not self._queues[tenant]:
            del self._queues[tenant]
        return self._waiting.pop(connection)

    def _review(self, process: AgentProcess) -> None:
        """Act on a process that someone has left, or that has been retired."""
        if not (place := self._places.get(process)):
            return
        if process.retired:
            for seat in place.seats:
                seat.evict()
            if place.empty:
                process.stop("the agent was stuck, and was stopped")
        elif place.empty:
            staying = sum(other.process.stops_at == math.inf for other in self._open())
            if staying > self._limits.warm:
                process.stop_at(trio.current_time() + self._limits.process_ttl)
        self.rebalance()

    def _start(self, model: str | None = None, after: AgentProcess | None = None) -> _Place:
        process = AgentProcess(self._services, self._on_change, model)
        self._places[process] = _Place(process)
        self._services.start_soon(functools.partial(self._run, process, after))
        return self._places[process]

    async def _run(self, process: AgentProcess, after: AgentProcess | None) -> None:
        await process.run(self._retry_at, after)
        del self._places[process]
        self.rebalance()

    def _on_change(self, process: AgentProcess) -> None:
        if process.retired and not process.error:
            return self._review(process)
        if not process.error:
            self.failed_starts, self._retry_at = 0, -math.inf
            return
        if process.start_failed:
            backoff = min(0.1 * 2 ** min(self.failed_starts, 10), _LONGEST_BACKOFF)
            self._retry_at = trio.current_time() + backoff
            self.failed_starts += 1
        for seat in self._places[process].seats:
            seat.owner.wake_actor()
        self.rebalance()


def _can_yield(seat: AgentConnection) -> bool:
    return seat.idle_since is not None and seat.movable
