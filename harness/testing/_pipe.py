"""The standard output of an agent in memory."""

import trio
import trio.testing

CAPACITY = 65536


class Pipe(trio.abc.ReceiveStream):
    """`put` never blocks. A writer that could go on for ever waits for `room` as well."""

    def __init__(self) -> None:
        self._stream = trio.testing.MemoryReceiveStream()
        self._unread = 0
        self._writers = trio.lowlevel.ParkingLot()

    def put(self, data: bytes) -> None:
        self._unread += len(data)
        self._stream.put_data(data)

    def put_eof(self) -> None:
        self._stream.put_eof()

    async def room(self) -> None:
        while self._unread > CAPACITY:
            await self._writers.park()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        data = await self._stream.receive_some(max_bytes)
        self._unread -= len(data)
        if self._unread <= CAPACITY:
            self._writers.unpark_all()
        return data

    async def aclose(self) -> None:
        await self._stream.aclose()
