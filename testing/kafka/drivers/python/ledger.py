"""What the drivers in Python share: the lines that they print, and the end of their input."""

import os
import select
import sys


def say(*words: object) -> None:
    print(*words, flush=True)


def has_input_ended() -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], 0)
    return bool(readable) and not os.read(sys.stdin.fileno(), 4096)


def message(number: int) -> tuple[bytes, bytes]:
    """A key and a body."""
    return b"%d" % (number % 7), b"%d" % number


class Ledger:
    """Prints what happens to messages, and knows whether all that are confirmed have been read."""

    def __init__(self) -> None:
        self._confirmed: set[bytes] = set()
        self._read: set[bytes] = set()

    def confirmed(self, partition: object, offset: object, body: bytes) -> None:
        self._confirmed.add(body)
        say("confirmed", partition, offset, body.decode())

    def failed(self, body: bytes, cause: object) -> None:
        print(f"publishing {body.decode()}: {cause!r}", file=sys.stderr)
        say("failed", body.decode())

    def read(self, partition: object, offset: object, body: bytes) -> None:
        self._read.add(body)
        say("read", partition, offset, body.decode())

    def has_read_all(self) -> bool:
        return self._confirmed <= self._read
