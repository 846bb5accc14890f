"""Decides which process stands behind each session's connection.

Sessions with equal keys are packed into as few processes as the limits allow, and seated in order
of arrival. While any wait, idle sessions that can be reattached later give up their seats, and a
process that nobody needs makes way for one with another key.
"""

import functools
import math
from collections import OrderedDict
from typing import Protocol

import attrs
import trio

from .._host.owner import SessionOwner
from .._values.errors import AtCapacity, ConnectionLost
from .._values.pool import Pool
from .process import AgentProcess
from .services import Services
from .view import ProcessKey, View

_LONGEST_BACKOFF = 5.0
_FAILURES_KEPT = 256
_MOST_LEFT_OPEN = 100  # Sessions that an agent cannot close, each of which may cost megabytes.


class Occupant(SessionOwner, Protocol):
    @property
    def has_context(self) -> bool: ...

    @property
    def idle_since(self) -> float | None: ...

    def wake(self) -> None: ...


class Seat:
    """A session's place on a process. With no occupant, it is a visit for one call."""

    evicted = False

    def __init__(
        self, pool: "ProcessPool", process: AgentProcess, key: ProcessKey, occupant: Occupant | None
    ) -> None:
        self.process = process
        self.key = key
        self.occupant = occupant
        self._pool = pool

    @property
    def movable(self) -> bool:
        """Whether the conversation could go on in another process."""
        return self.process.can_reattach or not (self.occupant and self.occupant.has_context)

    @property
    def idle_since(self) -> float | None:
        return self.occupant.idle_since if self.occupant else None

    @property
    def can_yield(self) -> bool:
        return self.idle_since is not None and self.movable

    def evict(self) -> None:
        """Ask the session to leave, once no turn is running."""
        if self.occupant and not self.evicted:
            self.evicted = True
            self.occupant.wake()

    def leave(self, *, still_open: bool) -> None:
        if self.occupant:
            self.process.mcp.release(self.occupant)
        self._pool.vacate(self, still_open=still_open)


@attrs.define(eq=False)
class _Wish:
    key: ProcessKey
    occupant: Occupant | None
    granted: trio.Event = attrs.Factory(trio.Event)
    seat: Seat | None = None


@attrs.define(eq=False)
class _Place:
    process: AgentProcess
    key: ProcessKey
    seats: set[Seat] = attrs.Factory(set)
    visits: int = 0  # Those of the seats that have no occupant.
    left_open: int = 0
    gone: trio.Event = attrs.Factory(trio.Event)
    heir: bool = False  # Whether another process waits for it to be gone.

    def takes(self, wish: _Wish) -> bool:
        view, model, tenant = self.key
        if view != wish.key.view or not wish.occupant:
            return view == wish.key.view
        has_room = len(self.seats) - self.visits < view.seats
        return has_room and model == wish.key.model and tenant in ((), wish.key.tenant)


class ProcessPool:
    def __init__(self, services: Services, limits: Pool, warm_view: View) -> None:
        self._services = services
        self._limits = limits
        self._warm_key = ProcessKey(warm_view)
        self._places: dict[AgentProcess, _Place] = {}  # Until the process is gone.
        self._waiting: OrderedDict[_Wish, None] = OrderedDict()
        self._queues: dict[ProcessKey, OrderedDict[_Wish, None]] = {}  # The same, by key.
        self._failures: dict[View, tuple[int, float]] = {}  # Starts in a row, and when to retry.
        self._closed = False

    @property
    def processes(self) -> list[AgentProcess]:
        return [process for process in self._places if not process.error]

    def can_start(self, view: View) -> bool:
        """False while the agent fails to start under a view's settings."""
        running = any(process.info and process.view.origin == view for process in self.processes)
        return running or view not in self._failures

    def warm_up(self) -> None:
        failing = self._warm_key.view in self._failures
        while len(self._open()) < self._limits.warm and self._has_room() and not failing:
            self._start(self._warm_key)

    def close(self) -> None:
        self._closed = True
        for process in list(self._places):
            process.stop("the client was closed")
        for wish in self._waiting:
            wish.granted.set()

    async def seat(self, key: ProcessKey, occupant: Occupant | None, until: float) -> Seat:
        """Wait for a seat, or raise `AtCapacity`. This is no checkpoint if there is one at once."""
        wish = _Wish(key, occupant)
        self._waiting[wish] = self._queues.setdefault(key, OrderedDict())[wish] = None
        try:
            if not occupant:  # A visit takes nobody's seat, and even a retired process will do.
                places = self._open() if self._has_room() else self._places.values()
                if place := next((p for p in places if p.takes(wish) and p.process.alive), None):
                    self._grant(wish, place)
            self.rebalance()
            self.warm_up()
            if not wish.seat and not self._closed:
                with trio.move_on_at(until):
                    await wish.granted.wait()
            while not wish.seat and self._is_making_room():
                await trio.lowlevel.checkpoint()
            if not wish.seat:
                raise ConnectionLost("the client was closed") if self._closed else no_room()
        except BaseException:
            if wish.seat:
                wish.seat.leave(still_open=False)
            else:
                self._dequeue(wish)
                self.rebalance()
            raise
        return wish.seat

    def vacate(self, seat: Seat, *, still_open: bool) -> None:
        if not (place := self._places.get(process := seat.process)):
            return
        place.seats.remove(seat)
        place.visits -= not seat.occupant
        place.left_open += still_open
        # Sessions that cannot move would pin it, and there must still be room for another.
        may_go = process.can_reattach or not place.seats or self._may_overlap()
        if place.left_open >= _MOST_LEFT_OPEN and may_go and not process.retired:
            process.retire()
        else:
            self._review(place)

    def rebalance(self) -> None:
        """Seat those who can be seated, and make room for the rest."""
        while self._waiting and not self._closed:
            first = next(iter(self._waiting))
            if place := self._place_for(first):
                self._grant(first, place)
                continue
            draining = self._drain_one_for(first.key)
            others = [place for place in self._open() if place is not draining]
            for key in [key for key in dict.fromkeys(p.key for p in others) if key in self._queues]:
                self._serve(self._queues[key], [place for place in others if place.key == key])
            return

    def _open(self) -> list[_Place]:
        return [p for p in self._places.values() if p.process.alive and not p.process.retired]

    def _is_making_room(self) -> bool:
        """An idle session that was asked to leave does so in its next step."""
        return any(s.evicted and s.can_yield for place in self._open() for s in place.seats)

    def _may_overlap(self) -> bool:
        # Retired processes give up their places, but may at most double the count.
        return sum(process.alive for process in self._places) < 2 * self._limits.max_processes

    def _has_room(self) -> bool:
        has_room = len(self._open()) < self._limits.max_processes and self._may_overlap()
        return has_room and not self._closed

    def _place_for(self, wish: _Wish) -> _Place | None:
        places = self._open()
        if fit := [place for place in places if place.takes(wish)]:
            return max(fit, key=lambda place: len(place.key.tenant))  # Its own, before a new one.
        if self._has_room():
            return self._start(wish.key)
        if place := next((place for place in places if not place.seats), None):
            place.process.stop_at(-math.inf)
            return self._start(wish.key, place)
        return None

    def _drain_one_for(self, key: ProcessKey) -> _Place | None:
        """Empty a process for a key that has no idle seat of its own to take."""
        own = [place for place in self._open() if place.key == key]
        if any(seat.can_yield for place in own for seat in place.seats):
            return None
        # A key that has a process will get a seat in time, so it disturbs no busy process.
        fit = [
            place
            for place in self._open()
            if place not in own and all(s.can_yield if own else s.movable for s in place.seats)
        ]
        place = min(
            fit,
            key=lambda place: (
                sum(seat.idle_since is None for seat in place.seats),
                sum(not seat.evicted for seat in place.seats),
            ),
            default=None,
        )
        for seat in place.seats if place else ():
            seat.evict()
        return place

    def _serve(self, queue: OrderedDict[_Wish, None], places: list[_Place]) -> None:
        for place in places:
            while queue and place.takes(next(iter(queue))):
                self._grant(next(iter(queue)), place)
        idle = [seat for place in places for seat in place.seats if seat.can_yield]
        idle.sort(key=lambda seat: (not seat.evicted, seat.idle_since))
        for seat in idle[: len(queue)]:
            seat.evict()

    def _grant(self, wish: _Wish, place: _Place) -> None:
        wish.seat = Seat(self, place.process, wish.key, wish.occupant)
        place.seats.add(wish.seat)
        if wish.occupant:
            place.key = wish.key
        else:
            place.visits += 1
        place.process.stop_at(math.inf)
        self._dequeue(wish)
        wish.granted.set()

    def _dequeue(self, wish: _Wish) -> None:
        del self._waiting[wish], self._queues[wish.key][wish]
        if not self._queues[wish.key]:
            del self._queues[wish.key]

    def _review(self, place: _Place) -> None:
        """Act on a process that someone has left, or that has been retired."""
        if place.process.retired:
            for seat in place.seats:
                seat.evict()
            if not place.seats:
                place.process.stop("the agent's process was replaced")
        elif not place.seats:
            staying = sum(other.process.stops_at == math.inf for other in self._open())
            if staying > self._limits.warm:
                place.process.stop_at(trio.current_time() + self._limits.process_ttl)
        self.rebalance()

    def _start(self, key: ProcessKey, after: _Place | None = None) -> _Place:
        if not after and len(self._places) >= 2 * self._limits.max_processes:
            after = next(
                (p for p in self._places.values() if not (p.process.alive or p.heir)), None
            )
        process = AgentProcess(key, self._services, self._on_change)
        place = self._places[process] = _Place(process, key)
        if after:
            after.heir = True
        self._services.start_soon(
            functools.partial(self._run, place, after.gone if after else None)
        )
        return place

    async def _run(self, place: _Place, room: trio.Event | None) -> None:
        _, retry_at = self._failures.get(place.key.view.origin, (0, -math.inf))
        await place.process.run(place.key, retry_at, room)
        del self._places[place.process]
        place.gone.set()
        self.rebalance()

    def _on_change(self, process: AgentProcess) -> None:
        if process.error:
            if not process.info and not isinstance(process.error, ConnectionLost):
                count, _ = self._failures.pop(process.view.origin, (0, 0))
                backoff = min(0.1 * 2 ** min(count, 10), _LONGEST_BACKOFF)
                self._failures[process.view.origin] = (count + 1, trio.current_time() + backoff)
                if len(self._failures) > _FAILURES_KEPT:
                    del self._failures[next(iter(self._failures))]
            self.rebalance()
        elif process.retired:
            self._review(self._places[process])
        else:
            self._failures.pop(process.view.origin, None)


def no_room() -> AtCapacity:
    return AtCapacity("the pool has no room for another session: see `Pool`")
