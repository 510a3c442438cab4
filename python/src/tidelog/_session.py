"""A member's or a worker's stream, kept alive by threads of its own, so that the application may block."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message as Wire

from ._brokers import CALL_SECONDS, Broker, Brokers, pauses
from ._errors import TidelogError, error_of, is_transient, log
from ._gate import Gate

Event = TypeVar("Event", bound=Wire)

TICK_SECONDS = 0.05


class Stopped(Exception):
    """Nothing more is handed out."""


class Session(ABC, Generic[Event]):
    """A subclass is a state machine. Its methods are called under the gate's lock, and do no I/O."""

    def __init__(self, brokers: Brokers, event: type[Event], retry_timeout: float, idle_timeout: float | None) -> None:
        self.gate = Gate()
        self.is_stopping = self.is_closing = self.has_ended = False
        self.is_open = False
        """Whether the present stream has been answered."""
        self.failure: TidelogError | None = None
        self.active_at = time.monotonic()
        self._brokers, self._event = brokers, event
        self._retry_timeout, self._idle_timeout = retry_timeout, idle_timeout
        self._stream: object = None
        self._call: tuple[Broker, Any] | None = None

    @abstractmethod
    def opening(self) -> Wire | None:
        """The first request of a new stream, if one is wanted now."""

    @abstractmethod
    def poll_request(self, now: float) -> Wire | None:
        """What is to be said next. `Stopped` half-closes the stream."""

    @abstractmethod
    def handle_event(self, event: Event) -> None: ...

    @abstractmethod
    def handle_end(self, error: TidelogError | None) -> bool:
        """Returns whether it has dealt with the error."""

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether the application has nothing, and nothing waits for it."""

    @abstractmethod
    def is_settled(self) -> bool:
        """Whether the broker has confirmed all that it was to be told."""

    def start(self) -> None:
        """Returns once a broker has answered."""
        threading.Thread(target=self._keep_open, name="tidelog-stream", daemon=True).start()
        self.gate.wait(lambda: self.is_open or self.has_ended)
        self.check()

    def check(self) -> None:
        if self.failure:
            raise error_of(self.failure.code, self.failure.message)

    def close(self) -> None:
        with self.gate.lock:
            was_closing, self.is_stopping, self.is_closing = self.is_closing, True, True
            self.gate.notify()
            if not self.gate.wait(lambda: self.has_ended, CALL_SECONDS):
                self.has_ended = True
                self.abandon()
            if not (was_closing or self.failure or self.is_settled()):
                raise error_of("outcome_unknown", "no broker has confirmed the last messages, so they may come again")

    def abandon(self) -> None:
        """Breaks the present stream off."""
        if self._call:
            self._call[1].cancel()

    def has_alternative(self) -> bool:
        return any(not self._call or broker is not self._call[0] for broker in self._brokers.reachable())

    def _keep_open(self) -> None:
        failing_since, waits = time.monotonic(), pauses()
        while first := self._wait_for_opening():
            error = self._converse(first)
            with self.gate.lock:
                was_open, self.is_open, self._stream, self._call = self.is_open, False, None, None
                if was_open or not error:
                    failing_since, waits = time.monotonic(), pauses()
                if not self.handle_end(error) and error:
                    self._judge(error, was_open, time.monotonic() - failing_since)
                self.gate.notify()
            time.sleep(next(waits))

    def _judge(self, error: TidelogError, was_open: bool, failing_for: float) -> None:
        # A token that has expired may have a successor.
        if not (is_transient(error) or (was_open and error.code == "unauthenticated")):
            self.failure = error
        elif failing_for >= self._retry_timeout:
            self.failure = error_of("unavailable", f"no broker has answered for {failing_for:.0f} s: {error}")
        elif was_open:
            log.info("a stream has ended, and another is opened: %s", error)

    def _wait_for_opening(self) -> Wire | None:
        with self.gate.lock:
            while not (self.has_ended or self.failure or (self.is_closing and self.is_settled())):
                if first := self.gate.wait(self.opening, TICK_SECONDS):
                    return first
                self.gate.notify()
            self.has_ended = True
            self.gate.notify()
            return None

    def _converse(self, first: Wire) -> TidelogError | None:
        broker, self._stream = self._brokers.pick(), object()
        try:
            call = broker.stream(first, self._requests(self._stream), self._event)
            self._call = broker, call
            for event in call:
                with self.gate.lock:
                    if not self.is_open:
                        self.is_open, self.active_at = True, time.monotonic()
                    self.handle_event(event)
                    self.gate.notify()
        except grpc.RpcError as failure:
            return broker.error_of(failure)
        except TidelogError as error:
            return error
        return None

    def _requests(self, stream: object) -> Iterator[Wire]:
        """Runs on gRPC's thread, and is also the clock."""

        def poll() -> Wire | None:
            if self._stream is not stream:
                raise Stopped
            return self.poll_request(time.monotonic()) if self.is_open else None

        try:
            while True:
                if request := self.gate.wait(poll, TICK_SECONDS):
                    yield request
                self._tick()
        except Stopped:
            return

    def _tick(self) -> None:
        self._brokers.keep_up()
        with self.gate.lock:
            if not (self.is_open and self.is_idle()):
                self.active_at = time.monotonic()
            elif self._idle_timeout is not None and time.monotonic() >= self.active_at + self._idle_timeout:
                self.is_stopping = True
            # A signal handler can set this, but cannot take the lock.
            if self.is_stopping:
                self.gate.notify()
