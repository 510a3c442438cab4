"""What the Python drivers share: their output, and sending for as long as standard input says."""

import itertools
import os
import select
import sys
from collections.abc import Callable

PAUSE_SECONDS = 0.2


def say(*words: object) -> None:
    """One write, so that the lines of threads and processes do not mix."""
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def send_until_told(send: Callable[[int], None]) -> None:
    """Calls `send` with 0, 1, 2 and so on until a line comes, and returns when the input ends."""
    for number in itertools.count():
        send(number)
        if select.select([sys.stdin], [], [], PAUSE_SECONDS)[0]:
            break
    say("stopped")
    sys.stdin.read()
