"""What a worker holds, and what it has yet to tell its broker."""

import time
from collections import deque
from collections.abc import Iterable
from datetime import timedelta

from ._brokers import Brokers
from ._errors import TidelogError, log
from ._messages import Message
from ._session import Session, Stopped
from ._settings import Duration, duration
from .v1 import subscriptions_pb2
from .v1.subscriptions_pb2 import ACTION_ACK, ACTION_EXTEND, ACTION_NACK, ACTION_REJECT, ACTION_RELEASE, Settlement

RECEIPTS_AT_ONCE = 10_000
REASON_CHARACTERS = 256
LONGEST_DELAY = timedelta(days=366)

_GIVING_BACK = (ACTION_NACK, ACTION_REJECT, ACTION_RELEASE)


class Job(Message):
    """A message that a worker holds. Only its first settlement counts."""

    __slots__ = ("_extended_at", "_follows", "_holdings", "_receipt", "_since", "attempt")

    def __init__(self, holdings: "Holdings", delivery: subscriptions_pb2.Delivery) -> None:
        super().__init__(holdings.topic, delivery.message)
        self.attempt: int = delivery.attempt
        """From 1."""
        self._holdings, self._receipt, self._follows = holdings, delivery.receipt, delivery.follows
        self._since = self._extended_at = time.monotonic()

    def ack(self) -> None:
        """It is done with."""
        self._holdings.settle(self, Settlement(action=ACTION_ACK))

    def nack(self, reason: str = "", delay: Duration | None = None) -> None:
        """It comes again after `delay` or the subscription's backoff, unless this was its last attempt."""
        wait = None if delay is None else min(max(duration(delay), timedelta()), LONGEST_DELAY)
        self._holdings.settle(self, Settlement(action=ACTION_NACK, reason=_brief(reason), duration=wait))

    def reject(self, reason: str = "") -> None:
        """It will never succeed, and becomes a dead letter at once."""
        self._holdings.settle(self, Settlement(action=ACTION_REJECT, reason=_brief(reason)))

    def release(self) -> None:
        """Nothing has been done with it. It comes again at once, and the attempt does not count."""
        self._holdings.settle(self, Settlement(action=ACTION_RELEASE))


def _brief(reason: str) -> str:
    """An exception's text may hold surrogates, which protobuf refuses."""
    return reason[:REASON_CHARACTERS].encode(errors="replace").decode()


class Holdings(Session[subscriptions_pb2.WorkResponse]):
    def __init__(
        self,
        brokers: Brokers,
        opening: subscriptions_pb2.Open,
        processing_timeout: float,
        retry_timeout: float,
        idle_timeout: float | None,
    ) -> None:
        super().__init__(brokers, subscriptions_pb2.WorkResponse, retry_timeout, idle_timeout)
        self.topic, self.subscription, self._opening = opening.topic, opening.subscription, opening
        self._processing_timeout = processing_timeout
        self._settings = subscriptions_pb2.SubscriptionSettings()
        self._inbox: deque[Job] = deque()
        self._held: dict[str, Job] = {}
        """All that is unsettled, handed out or not."""
        self._unsent: deque[Settlement] = deque()
        self._unanswered: deque[Settlement] = deque()
        self._given_back: set[str] = set()
        """For as long as a message that follows one of them may be on its way here."""
        self._outdated: list[str] = []
        self._acked_elsewhere: set[str] = set()
        self._extend_at = 0.0
        self._has_credit = False

    def take(self) -> Job | None:
        """The next job that follows none which is still being worked on."""
        self.check()
        # Messages that are settled before they arrive must not be dropped here.
        is_owed = self._settings.at_most_once and (self._inbox or self._has_credit or self._unanswered or self._unsent)
        if self.is_closing or (self.is_stopping and not is_owed):
            raise Stopped
        job = next((job for job in self._inbox if job._follows not in self._held), None)
        if job:
            self._inbox.remove(job)
            job._since = self.active_at = time.monotonic()
        return job

    def settle(self, job: Job, settlement: Settlement, *, is_news: bool = True) -> None:
        with self.gate.lock:
            if self._held.pop(job._receipt, None):
                if not is_news:
                    self._acked_elsewhere.add(job._receipt)
                self._queue(settlement, job)
                if settlement.action in _GIVING_BACK:
                    self._put_back([job._receipt])
                self.gate.notify()

    def _queue(self, settlement: Settlement, job: Job) -> None:
        if settlement.action in _GIVING_BACK:
            self._given_back.add(job._receipt)
        last = self._unsent[-1] if self._unsent else None
        is_alike = last and last.action == settlement.action and last.action not in (ACTION_NACK, ACTION_REJECT)
        if not (last and is_alike and 0 < len(last.receipts) < RECEIPTS_AT_ONCE):
            self._unsent.append(settlement)
        self._unsent[-1].receipts.append(job._receipt)

    def _put_back(self, receipts: Iterable[str]) -> None:
        """Releases those that are not handed out, and whatever waits here behind any of them."""
        if self._settings.at_most_once or not (gone := set(receipts)):
            return
        waiting, self._inbox = self._inbox, deque()
        for job in waiting:
            if job._receipt in gone or job._follows in gone:
                gone.add(job._receipt)
                del self._held[job._receipt]
                self._queue(Settlement(action=ACTION_RELEASE), job)
            else:
                self._inbox.append(job)

    def _extend(self, now: float) -> None:
        timeout = self._settings.visibility_timeout
        interval = timeout.ToTimedelta().total_seconds() / 5
        self._extend_at = now + interval
        self._put_back(job._receipt for job in self._inbox if now > job._since + self._processing_timeout)
        if self._settings.at_most_once or any(it.action == ACTION_EXTEND for it in self._unanswered):
            return
        for job in self._held.values():
            if job._extended_at + interval <= now <= job._since + self._processing_timeout:
                job._extended_at = now
                self._queue(Settlement(action=ACTION_EXTEND, duration=timeout), job)

    def opening(self) -> subscriptions_pb2.WorkRequest:
        request = subscriptions_pb2.WorkRequest(open=self._opening)
        self._has_credit = not self.is_stopping
        if self.is_stopping:
            request.open.credit.messages = 0
        return request

    def poll_request(self, now: float) -> subscriptions_pb2.WorkRequest | None:
        if self.is_stopping:
            self._put_back(job._receipt for job in self._inbox)
            if self._has_credit:
                # Once this settlement of nothing is answered, no more messages are on their way.
                self._has_credit = False
                self._unsent.append(Settlement(action=ACTION_RELEASE))
                return subscriptions_pb2.WorkRequest(credit=subscriptions_pb2.Credit())
        if now >= self._extend_at:
            self._extend(now)
        if self._unsent:
            self._unanswered.append(self._unsent.popleft())
            return subscriptions_pb2.WorkRequest(settle=self._unanswered[-1])
        if self.is_closing and not self._unanswered:
            raise Stopped
        return None

    def handle_event(self, event: subscriptions_pb2.WorkResponse) -> None:
        match event.WhichOneof("event"):
            case "opened":
                self._settings, self._extend_at = event.opened.settings, 0.0
            case "received":
                for delivery in event.received.deliveries:
                    self._held[delivery.receipt] = job = Job(self, delivery)
                    self._inbox.append(job)
                self._put_back(self._given_back)
                self._given_back.difference_update(self._outdated)
                self._outdated.clear()
            case "settled":
                self._handle_settled(self._unanswered.popleft(), set(event.settled.stale))

    def _handle_settled(self, settlement: Settlement, stale: set[str]) -> None:
        if settlement.action in _GIVING_BACK:
            self._outdated.extend(settlement.receipts)
        elif settlement.action == ACTION_EXTEND:
            self._put_back(stale)
        else:
            if (late := stale - self._acked_elsewhere) and not self._settings.at_most_once:
                log.warning("%d acks in %r came too late, so their messages come again", len(late), self.subscription)
            self._acked_elsewhere.difference_update(settlement.receipts)

    def handle_end(self, error: TidelogError | None) -> bool:
        self._unsent.extendleft(reversed(self._unanswered))
        self._unsent = deque(it for it in self._unsent if it.receipts)
        self._unanswered.clear()
        self._has_credit = False
        # What the stream has brought may be on its way to another worker now.
        self._put_back(job._receipt for job in self._inbox)
        return False

    def is_idle(self) -> bool:
        return not self._held

    def is_settled(self) -> bool:
        return not (self._unsent or self._unanswered)
