"""For checks that nothing is left running."""

from contextlib import suppress

import psutil


def is_alive(process: psutil.Process) -> bool:
    """False for a zombie too, which has ended and only waits to be reaped."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
