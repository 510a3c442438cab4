"""The folder, the addresses and the processes of one check."""

import itertools
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from .checks import Failure

REPOSITORY = Path(__file__).resolve().parents[4]
PATIENCE = 120

Command = Sequence[str | Path]
Process = subprocess.Popen[str]


class Sandbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # With a loopback address to itself, it finds every port free.
        self.host = "127." + ".".join(str(random.randint(1, 254)) for _ in range(3))
        self._ports = itertools.count(21000, 10)
        self._running: dict[Process, str] = {}

    def port(self) -> int:
        """A free port, with nine more after it."""
        return next(self._ports)

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def properties(self, name: str, values: Mapping[str, object]) -> Path:
        path = self.folder / f"{name}.properties"
        path.write_text("".join(f"{key}={value}\n" for key, value in values.items()))
        return path

    def run(self, name: str, command: Command, text: str = "", codes: Container[int] = (0,)) -> str:
        """Runs a command that must end with one of `codes`, with `text` as its input, and returns its output."""
        with self.log(name).open("a") as log:
            done = subprocess.run(
                command, input=text, stdout=subprocess.PIPE, stderr=log, text=True, timeout=PATIENCE, check=False
            )
        if done.returncode not in codes:
            raise Failure(f"{name} has ended with {done.returncode}")
        return done.stdout

    def start(self, name: str, command: Command) -> Process:
        """Starts a process that must keep running until it is stopped. It ends too if this program crashes."""
        command = ["setpriv", "--pdeathsig=TERM", *command]
        with self.log(name).open("a") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True, cwd=self.folder, process_group=0
            )
        self._running[process] = name
        return process

    def stop(self, process: Process, how: signal.Signals = signal.SIGTERM) -> None:
        process.send_signal(how)
        process.wait(PATIENCE)
        del self._running[process]

    def close(self) -> None:
        """Kills what still runs, with its children."""
        for process in reversed(self._running):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def wait_until(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            for process, name in self._running.items():
                if process.poll() is not None:
                    raise Failure(f"{name} has ended with {process.returncode}, during the wait for {what}")
            if time.monotonic() > deadline:
                raise Failure(f"waited {PATIENCE} s for {what}")
            time.sleep(0.1)

    def wait_for_port(self, what: str, port: int) -> None:
        def is_open() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex((self.host, port)) == 0

        self.wait_until(f"{what} to listen", is_open)
