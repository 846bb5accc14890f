"""The agent of the benchmarks: a blocking loop that costs as little as Python allows.

The prompt says what to do:

    when      one chunk, the time at which the last cancel arrived, and the answer in one write
    burst N   N chunks and the answer
    hold      one chunk, the time now, and then nothing until cancelled
    poll      the same, but without sleeping, so that no time goes in waking it
    flood     chunks as fast as they are read, until cancelled
    trickle   fifty chunks a second, until cancelled
    file PATH the session updates in a file of JSON lines, and the answer
    echo TEXT the text, as a message with an id, and the answer
    linger T  the text, and once more when cancelled

Loading the session "N" replays N messages. `session/list` gives as many sessions as the
program's argument says, fifty to a page.

Times are `time.monotonic`, which is the same clock in every process.
"""

import json
import os
import select
import sys
import time

WORDS = b"the quick brown fox "
BATCH = 64
HELLO = {
    "protocolVersion": 1,
    "agentCapabilities": {
        "loadSession": True,
        "sessionCapabilities": {"resume": {}, "close": {}, "list": {}},
    },
}
out = sys.stdout.buffer


def update(session, body):
    head = b'{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":"%s","update":%s}}\n'
    return head % (session, body)


def chunk(session, text, id=None):
    body = b'{"sessionUpdate":"agent_message_chunk",%s"content":{"type":"text","text":"%s"}}'
    return update(session, body % (b'"messageId":"%s",' % id if id else b"", text))


def answer(id, reason):
    return b'{"jsonrpc":"2.0","id":%d,"result":{"stopReason":"%s"}}\n' % (id, reason)


def send(data):
    out.write(data)
    out.flush()


class Agent:
    def __init__(self):
        self.open = {}
        self.flood = b""
        self.polling = False
        self.trickles = {}
        self.late = {}
        self.stored = int(sys.argv[1]) if sys.argv[1:] else 0
        self.cancelled_at = 0.0

    def run(self):
        unfinished, next_trickle = bytearray(), 0.0
        while True:
            if self.flood:
                send(self.flood)
                if not select.select([0], [], [], 0)[0]:
                    continue
            elif self.trickles:
                if (wait := next_trickle - time.monotonic()) <= 0:
                    # One session at a time, so that the load is even.
                    session = next(iter(self.trickles))
                    self.trickles[session] = line = self.trickles.pop(session)
                    send(line)
                    next_trickle = max(next_trickle, time.monotonic() - 0.01)
                    next_trickle += 0.02 / len(self.trickles)
                if not select.select([0], [], [], 0 if self.polling else max(wait, 0))[0]:
                    continue
            elif self.polling and not select.select([0], [], [], 0)[0]:
                continue
            if not (data := os.read(0, 1 << 16)):
                return
            arrived = time.monotonic()
            unfinished += data
            if b"\n" in data:
                *lines, unfinished = unfinished.split(b"\n")
                for line in lines:
                    self.handle(json.loads(line), arrived)

    def handle(self, message, arrived):
        method, params = message["method"], message["params"]
        session = params.get("sessionId", "").encode()
        if method == "session/prompt":
            self.prompt(message["id"], session, *params["prompt"][0]["text"].split(" ", 1))
        elif method == "session/cancel":
            if session in self.open:
                self.cancelled_at, self.flood, self.polling = arrived, b"", False
                self.trickles.pop(session, None)
                send(self.late.pop(session, b"") + answer(self.open.pop(session), b"cancelled"))
        elif "id" in message:
            reply = {"jsonrpc": "2.0", "id": message["id"], "result": self.result(method, params)}
            send(json.dumps(reply).encode() + b"\n")

    def result(self, method, params):
        if method == "session/load":
            session = params["sessionId"].encode()
            for number in range(int(session)):
                line = chunk(session, WORDS * 10, b"m%d" % number)
                out.write(line if number % 2 else line.replace(b"agent_", b"user_"))
        if method == "session/list":
            first = int(params.get("cursor", 0))
            end = min(first + 50, self.stored)
            about = {"cwd": params["cwd"], "title": "A title", "updatedAt": "2027-01-01T00:00:00Z"}
            page = [{"sessionId": str(number), **about} for number in range(first, end)]
            return {"sessions": page, "nextCursor": str(end) if end < self.stored else None}
        results = {"initialize": HELLO, "session/new": {"sessionId": os.urandom(12).hex()}}
        return results.get(method, {})

    def prompt(self, id, session, verb, argument=""):
        if verb == "when":
            send(chunk(session, b"%.7f" % self.cancelled_at) + answer(id, b"end_turn"))
        elif verb == "burst":
            batches, rest = divmod(int(argument), BATCH)
            batch = chunk(session, WORDS) * BATCH
            for _ in range(batches):
                send(batch)
            send(chunk(session, WORDS) * rest + answer(id, b"end_turn"))
        elif verb == "file":
            with open(argument, "rb") as file:
                for line in file:
                    out.write(update(session, line.rstrip()))
            send(answer(id, b"end_turn"))
        elif verb == "echo":
            send(chunk(session, argument.encode(), b"m%d" % id) + answer(id, b"end_turn"))
        elif verb == "linger":
            self.open[session], self.late[session] = id, chunk(session, argument.encode())
            send(self.late[session])
        else:
            self.open[session], self.polling = id, verb == "poll"
            if verb == "flood":
                self.flood = chunk(session, WORDS) * BATCH
            elif verb == "trickle":
                self.trickles[session] = chunk(session, WORDS)
            send(chunk(session, b"%.7f" % time.monotonic()))


if __name__ == "__main__":
    Agent().run()
