"""What an ASGI app must do about its caller, whichever server runs it."""

from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import trio

from .groups import open_service_nursery

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]


class HungUp(Exception):
    """The caller left before it had its answer."""


@asynccontextmanager
async def watching_for_hang_up(
    receive: Receive, at_once: Callable[[], None] = lambda: None
) -> AsyncIterator[trio.Nursery]:
    """A nursery that a hang-up cancels, which then comes out as `HungUp`."""
    hung_up = False

    async def watch() -> None:
        nonlocal hung_up
        await _discard(receive)
        hung_up = True
        at_once()
        nursery.cancel_scope.cancel()

    async with open_service_nursery() as nursery:
        nursery.start_soon(watch)
        yield nursery
    if hung_up:
        raise HungUp


def draining(receive: Receive, send: Send, linger: float) -> tuple[Receive, Send]:
    """Lets an app answer a request that it has not read: the rest is discarded.

    The answer goes out at once, and its end waits up to `linger` seconds for the request's.
    Closing on a caller who is still sending can cost them the answer. And Hypercorn stalls for
    good on the end of a response while its queue of unread chunks is full.
    """
    body_read = trio.Event()

    async def read() -> Message:
        message = await receive()
        if not message.get("more_body"):
            body_read.set()
        return message

    async def answer(message: Message) -> None:
        if message["type"] != "http.response.body" or message.get("more_body"):
            return await send(message)
        if body_read.is_set():
            return await send(message)
        async with open_service_nursery() as nursery:
            nursery.start_soon(_discard, read)
            await send({**message, "more_body": True})
            with trio.move_on_after(linger):
                await body_read.wait()
            await send({"type": "http.response.body", "body": b""})

    return read, answer


async def _discard(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
