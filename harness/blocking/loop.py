"""The trio thread behind a blocking client, and the only ways into it."""

import atexit
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from typing import TypeVar

import trio

from .. import Client
from ..groups import open_service_nursery

T = TypeVar("T")


def _closed() -> trio.ClosedResourceError:
    return trio.ClosedResourceError(
        "the client is closed: use it inside its `with` block, in the process that opened it"
    )


class Loop:
    """Holds a trio client open on a thread of its own, until `close` or the program's exit."""

    client: Client

    def __init__(self, opening: AbstractAsyncContextManager[Client]) -> None:
        self._closing = trio.Event()
        self._nursery: trio.Nursery | None = None
        self._started: Future[trio.lowlevel.TrioToken] = Future()
        self._stopped: Future[None] = Future()
        opened: Future[Client] = Future()
        # A daemon, because Python waits for other threads before it runs the exit handlers.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run, opening, opened),
            name="harness.blocking",
            daemon=True,
        )
        try:
            atexit.register(self.close)
            self._thread.start()
            self.client = opened.result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the client, and wait until nothing of it is left."""
        self.check_may_wait()
        if self._thread.is_alive():
            with suppress(trio.RunFinishedError):
                self._started.result().run_sync_soon(self._closing.set)
            self._stopped.exception()  # An interrupted join() takes the thread for dead on 3.11.
            self._thread.join()
        atexit.unregister(self.close)
        if self._stopped.done():
            self._stopped.result()

    def start(self, job: Callable[[], Awaitable[T]], future: Future[T]) -> Future[T]:
        """Run `job` in the caller's context, and settle `future`. Cancelling that cancels it."""
        scope, context = trio.CancelScope(), contextvars.copy_context()

        def spawn() -> None:
            if self._nursery:
                context.run(self._nursery.start_soon, _settle, future, job, scope)
            else:
                _fail(future, _closed())

        future.add_done_callback(lambda _: future.cancelled() and self._soon(scope.cancel))
        if not self._soon(spawn):
            _fail(future, _closed())
        return future

    def run(self, job: Callable[[], Awaitable[T]]) -> T:
        """Wait for `job`. An exception that ends the wait, such as Ctrl-C, cancels it."""
        self.check_may_wait()
        future: Future[T] = Future()
        try:
            return self.start(job, future).result()
        finally:
            future.cancel()

    def run_sync(self, function: Callable[[], T]) -> T:
        """Call `function` where the engine is not running beside it, even after `close`."""
        future: Future[T] = Future()

        def call() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        if threading.current_thread() is self._thread:
            call()
        elif not self._soon(call):
            if not (self._thread.is_alive() or self._stopped.done()):
                raise _closed()  # After a fork, the engine is the parent's.
            call()
        return future.result()

    def check_may_wait(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "this call would block the client's own thread for ever: "
                "make it from a plain function, not an async callback, an observer or a future's "
                "callback"
            )

    def _soon(self, function: Callable[[], object]) -> bool:
        # After a fork the token is still there, but the thread is not.
        if self._thread.is_alive():
            with suppress(trio.RunFinishedError):
                self._started.result().run_sync_soon(function)
                return True
        return False

    def _run(self, opening: AbstractAsyncContextManager[Client], opened: Future[Client]) -> None:
        try:
            trio.run(self._main, opening, opened)
        except BaseException as error:
            (self._stopped if opened.done() else opened).set_exception(error)
        if not self._started.done():
            self._started.set_exception(trio.RunFinishedError())
        if not self._stopped.done():
            self._stopped.set_result(None)

    async def _main(
        self, opening: AbstractAsyncContextManager[Client], opened: Future[Client]
    ) -> None:
        self._started.set_result(trio.lowlevel.current_trio_token())
        # The client closes first, so that the calls under way fail as they would in trio.
        async with open_service_nursery() as self._nursery:
            try:
                async with opening as client:
                    opened.set_result(client)
                    await self._closing.wait()
            finally:
                self._nursery = None


# A future stays pending until it is settled, since a running one cannot be cancelled.
async def _settle(
    future: Future[T], job: Callable[[], Awaitable[T]], scope: trio.CancelScope
) -> None:
    try:
        with scope:
            result = await job()
    except trio.Cancelled:
        _fail(future, _closed())
        raise
    except BaseException as error:
        _fail(future, error)
    else:
        if future.set_running_or_notify_cancel():
            future.set_result(result)


def _fail(future: Future[T], error: BaseException) -> None:
    if future.set_running_or_notify_cancel():
        future.set_exception(error)
