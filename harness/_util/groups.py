"""Nurseries for our own tasks, which keep their exception groups off what users see."""

import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio


@asynccontextmanager
async def open_service_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks are cancelled when its block ends, and that raises one error bare."""
    try:
        async with trio.open_nursery(strict_exception_groups=True) as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        failures = group.split(trio.Cancelled)[1]
        if failures and len(failures.exceptions) > 1:
            raise
        error = (failures or group).exceptions[0]
        while not failures and isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
    else:
        return
    # Raising would chain the error to whatever is being handled, in place of its own context.
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, failures, context


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_shielded_nursery(seconds_to_stop: float) -> AsyncIterator[trio.Nursery]:
    """A nursery that no outer cancellation reaches, until a while after its block has ended."""
    shield = trio.CancelScope(shield=True)
    stopped = trio.Event()
    # Not `nursery.start`, which waits for ever on a shielded task if it is cancelled.
    hand_over, handed_over = trio.open_memory_channel[trio.Nursery](1)

    @trio.lowlevel.enable_ki_protection
    async def keep_nursery() -> None:
        with shield:
            async with trio.open_nursery() as nursery:
                hand_over.send_nowait(nursery)
                await stopped.wait()

    async with open_service_nursery() as outer:
        outer.start_soon(keep_nursery)
        try:
            yield await handed_over.receive()
        finally:
            stopped.set()
            shield.relative_deadline = seconds_to_stop


def start_in(
    nursery: trio.Nursery, context: contextvars.Context, job: Callable[[], Awaitable[None]]
) -> None:
    name = getattr(job, "func", job)
    context.copy().run(lambda: nursery.start_soon(_uninterrupted, job, name=name))


@trio.lowlevel.enable_ki_protection
async def _uninterrupted(job: Callable[[], Awaitable[None]]) -> None:
    # Ctrl-C goes to the application's main task, which then stops us in order.
    await job()
