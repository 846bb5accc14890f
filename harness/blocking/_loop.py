"""The trio thread behind a blocking client, and the only ways into it.

Ctrl-C can strike between any two bytecodes. That can leave a `Future`, an `Event` or a
`Condition` locked for good, and on Python 3.11 make a `Thread` take itself for dead. So callers
wait only on a `SimpleQueue` or a plain lock, which are written in C.
"""

import atexit
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, closing, suppress
from queue import SimpleQueue
from typing import TypeAlias, TypeVar

import trio

from .. import Client
from .._util.groups import open_service_nursery
from ._mailbox import Mailbox

T = TypeVar("T")
Result: TypeAlias = T | BaseException


def unwrap(result: Result[T]) -> T:
    if isinstance(result, BaseException):
        raise result
    return result


class Loop:
    """Holds a trio client open on a thread of its own, until `close` or the program's exit."""

    def __init__(self, opening: AbstractAsyncContextManager[Client]) -> None:
        self._pid = os.getpid()
        self._mailbox: Mailbox | None = None
        self._nursery: trio.Nursery | None = None
        self._closing = trio.Event()
        self._close_called = False
        self._running = threading.Lock()
        self._crash: BaseException | None = None
        opened: SimpleQueue[Result[Client]] = SimpleQueue()
        # A daemon, because Python waits for other threads before it runs the exit handlers.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run, opening, opened.put),
            name="harness.blocking",
            daemon=True,
        )
        try:
            atexit.register(self.close)
            self._thread.start()
            self.client: Client = unwrap(opened.get())
        except BaseException:
            with suppress(Exception):
                self.close()
            raise

    def close(self) -> None:
        """Close the client, and wait until nothing of it is left."""
        self.check_may_wait()
        self._close_called = True
        if self._thread.ident and self._pid == os.getpid():
            self._soon(self._closing.set)
            with self._running:
                pass
            self._thread.join()
        atexit.unregister(self.close)
        crash, self._crash = self._crash, None
        unwrap(crash)

    def start(
        self,
        job: Callable[[], Awaitable[T]],
        scope: trio.CancelScope,
        deliver: Callable[[Result[T]], object],
    ) -> None:
        """Run `job` in `scope` and the caller's context. `deliver` is called once, in any case."""
        context = contextvars.copy_context()

        def spawn() -> None:
            if self._nursery:
                context.run(self._nursery.start_soon, _run_job, job, scope, deliver)
            else:
                deliver(_closed())

        if not self._soon(spawn):
            deliver(_closed())

    def cancel(self, scope: trio.CancelScope) -> None:
        self._soon(scope.cancel)

    def run(self, job: Callable[[], Awaitable[T]]) -> T:
        """Wait for `job`. An exception that ends the wait, such as Ctrl-C, cancels it."""
        self.check_may_wait()
        scope = trio.CancelScope()
        results: SimpleQueue[Result[T]] = SimpleQueue()
        try:
            self.start(job, scope, results.put)
            result = results.get()
        except BaseException:
            self.cancel(scope)
            raise
        return unwrap(result)

    def submit(self, job: Callable[[], Awaitable[T]]) -> Future[T]:
        """Start `job`. Its future stays pending to the end, so that it can always be cancelled."""
        scope = trio.CancelScope()
        future: Future[T] = Future()

        def settle(result: Result[T]) -> None:
            if future.set_running_or_notify_cancel():
                if isinstance(result, BaseException):
                    future.set_exception(result)
                else:
                    future.set_result(result)

        future.add_done_callback(lambda done: self.cancel(scope) if done.cancelled() else None)
        self.start(job, scope, settle)
        return future

    def run_sync(self, function: Callable[[], T]) -> T:
        """Call `function` where the engine is not running beside it, even after `close`."""
        results: SimpleQueue[Result[T]] = SimpleQueue()

        def call() -> None:
            try:
                results.put(function())
            except BaseException as error:
                results.put(error)

        if self._pid != os.getpid():
            raise _closed()
        if threading.current_thread() is self._thread or not self._soon(call):
            call()
        return unwrap(results.get())

    def check_may_wait(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "this call would block the client's own thread for ever: make it from a plain "
                "function, not an async callback, an observer or a future's callback"
            )

    def _soon(self, function: Callable[[], object]) -> bool:
        # After a fork the mailbox is still there, but the thread is not.
        return (
            self._mailbox is not None and self._pid == os.getpid() and self._mailbox.post(function)
        )

    def _run(
        self, opening: AbstractAsyncContextManager[Client], opened: Callable[[Result[Client]], None]
    ) -> None:
        with self._running:
            try:
                trio.run(self._main, opening, opened)
            except BaseException as error:
                self._crash = error
                opened(error)

    async def _main(
        self, opening: AbstractAsyncContextManager[Client], opened: Callable[[Client], None]
    ) -> None:
        # The client closes first, so that the calls under way fail as they would in trio.
        with closing(Mailbox()) as self._mailbox:
            async with open_service_nursery() as self._nursery:
                self._nursery.start_soon(self._mailbox.serve)
                try:
                    async with opening as client:
                        opened(client)
                        if not self._close_called:
                            await self._closing.wait()
                finally:
                    self._nursery = None


async def _run_job(
    job: Callable[[], Awaitable[T]], scope: trio.CancelScope, deliver: Callable[[Result[T]], object]
) -> None:
    result: Result[T] = _closed()  # If it is cancelled, and anyone still waits, that is why.
    try:
        with scope:
            result = await job()
    except trio.Cancelled:
        raise
    except BaseException as error:
        result = error
    finally:
        deliver(result)


def _closed() -> trio.ClosedResourceError:
    return trio.ClosedResourceError(
        "the client is closed: use it inside its `with` block, in the process that opened it"
    )
