"""Takes the exception groups of our own nurseries off what users see."""

from collections.abc import AsyncIterator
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
        errors = [error for error in group.exceptions if not isinstance(error, trio.Cancelled)]
        if len(errors) > 1:
            raise
        error = (errors or group.exceptions)[0]
    else:
        return
    # Raising would chain the error to whatever is being handled, in place of its own context.
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, errors, context
