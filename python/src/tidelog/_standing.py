"""What a member of a group holds, and how far it has come in each partition.

A message is finished when the application asks for the next one. Only what is finished is committed, and a partition is
given up only once nothing of it is in hand, so a planned move repeats nothing.
"""

import time
from collections import deque
from dataclasses import dataclass
from typing import TypeAlias

from ._brokers import Brokers
from ._errors import TidelogError, error_of, log
from ._messages import Message
from ._session import Session, Stopped
from .v1 import groups_pb2, messages_pb2
from .v1.groups_pb2 import JoinRequest

Place: TypeAlias = tuple[str, int]

COMMIT_SECONDS = 0.1


@dataclass(eq=False)
class Share:
    """A partition, for as long as the member holds it. `committed <= said <= finished <= received`."""

    place: Place
    member: int
    committed: int
    said: int
    finished: int
    received: int
    is_revoked: bool = False


class Polled(Message):
    """A message with the offset to commit after it."""

    __slots__ = ("_next", "_share", "_standing")

    def __init__(self, standing: "Standing", share: Share, stored: messages_pb2.StoredMessage) -> None:
        self.topic, self._stored = share.place[0], stored
        self._standing, self._share, self._next = standing, share, stored.offset + 1


@dataclass
class Passed:
    """Offsets without a message, and the loss that they stand for, if any."""

    _share: Share
    _next: int
    loss: TidelogError | None = None


class Standing(Session[groups_pb2.JoinResponse]):
    def __init__(
        self, brokers: Brokers, hello: groups_pb2.Hello, retry_timeout: float, idle_timeout: float | None
    ) -> None:
        super().__init__(brokers, groups_pb2.JoinResponse, retry_timeout, idle_timeout)
        self.group, self._hello = hello.group, hello
        self._processing_timeout = hello.processing_timeout.ToTimedelta().total_seconds()
        self._shares: dict[Place, Share] = {}
        self._inbox: deque[Polled | Passed] = deque()
        self._hand: list[Polled] = []
        self._member = self._to_accept = 0
        self._session_timeout = self._said_at = self._commit_at = self._in_touch_at = self._held_since = 0.0
        self._is_wanted = True
        """False while the application is overdue: a new member would only hold partitions up again."""
        self._is_starting_over = self._is_leaving = self._is_polling = self._has_polled = False

    def take(self, most: int) -> list[Message]:
        """Finishes what is in hand, and hands out the next messages."""
        self.finish()
        self.check()
        if self.is_stopping:
            raise Stopped
        had = len(self._inbox)
        while self._inbox and len(self._hand) < most:
            if isinstance(first := self._inbox[0], Polled):
                self._hand.append(first)
            elif self._hand:
                break
            elif first.loss:
                self._inbox.popleft()
                raise first.loss
            else:
                first._share.finished = max(first._share.finished, first._next)
            self._inbox.popleft()
        if had >= self._hello.max_messages > len(self._inbox) or not self._is_wanted:
            self._is_wanted = True
            self.gate.notify()
        if self._hand:
            self._held_since = self.active_at = time.monotonic()
        return list(self._hand)

    def finish(self) -> None:
        for message in self._hand:
            message._share.finished = message._next
        was_awaited = self._hand and (self._to_accept or not self._has_polled)
        self._hand = []
        if was_awaited:
            self.gate.notify()

    def hurry(self) -> list[tuple[Share, int]]:
        """Has all that is finished committed at once, and returns what `has_committed` takes."""
        self._commit_at = 0.0
        self.gate.notify()
        return [(share, share.finished) for share in self._shares.values()]

    def has_committed(self, goal: list[tuple[Share, int]]) -> bool:
        open_ones = [share for share, offset in goal if share.committed < offset]
        if open_ones:
            self.check()
        if any(self._shares.get(share.place) is not share for share in open_ones) or (open_ones and self.has_ended):
            raise error_of("member_lost", "a partition has gone to another member, which may read some messages again")
        return not open_ones

    def check_in_hand(self, message: Polled) -> None:
        if not (self._hand and self._shares.get(message._share.place) is message._share):
            raise error_of("member_lost", f"{message} is no longer this consumer's, and comes again unless it is done")
        if message._next <= message._share.finished:
            raise ValueError(f"{message} is finished already, since the consumer has been asked for the next")

    def start_over(self) -> None:
        """Leaves without finishing what is in hand. A new member then begins at what the group has committed."""
        with self.gate.lock:
            self._is_starting_over, self._hand = bool(self._member), []
            self._inbox.clear()
            self.gate.notify()

    def opening(self) -> JoinRequest | None:
        if not self._member and (self.is_stopping or not self._is_wanted):
            return None
        request = JoinRequest(hello=self._hello)
        request.hello.member_id = self._member
        return request

    def poll_request(self, now: float) -> JoinRequest | None:
        if self._is_leaving:
            raise Stopped
        if not self.is_idle() and now > self._held_since + self._processing_timeout:
            log.warning("a message has taken over the processing timeout, so this member leaves group %r", self.group)
            self._is_wanted = False
            self.start_over()
        if request := self._next_request(now):
            self._said_at = now
        return request

    def _next_request(self, now: float) -> JoinRequest | None:
        is_done = self.is_closing or self._is_starting_over
        may_accept = self._to_accept and not any(message._share.is_revoked for message in self._hand)
        # What an earlier stream has brought can be committed only before this one polls.
        may_poll = not (self._is_polling or self.is_stopping or (self._hand and not self._has_polled))
        may_poll = may_poll and len(self._inbox) < self._hello.max_messages
        if is_done or may_accept or (may_poll and not self._has_polled) or now >= self._commit_at:
            self._commit_at = now + COMMIT_SECONDS
            if commit := self._commit():
                return commit
        if is_done:
            self._is_leaving = True
            return JoinRequest(leave=groups_pb2.Leave())
        if may_accept:
            accept, self._to_accept = groups_pb2.Accept(assignment=self._to_accept), 0
            return JoinRequest(accept=accept)
        if may_poll:
            self._is_polling = self._has_polled = True
            return JoinRequest(poll=groups_pb2.Poll())
        if now >= self._said_at + min(1.0, self._session_timeout / 5):
            return JoinRequest(heartbeat=groups_pb2.Heartbeat())
        return None

    def _commit(self) -> JoinRequest | None:
        request = JoinRequest()
        for share in self._shares.values():
            if share.finished > share.said:
                share.said = share.finished
                request.commit.offsets.add(topic=share.place[0], partition=share.place[1], offset=share.said)
        return request if request.commit.offsets else None

    def handle_event(self, event: groups_pb2.JoinResponse) -> None:
        match event.WhichOneof("event"):
            case "assignment":
                self._handle_assignment(event.assignment)
            case "messages":
                self._is_polling = False
                self._handle_messages(event.messages)
            case "missed":
                at = getattr(event.missed, "from")
                if share := self._reading(at):
                    where = f"partition {at.partition} of topic {at.topic!r}"
                    why = f"retention has removed {event.missed.count} messages of {where} before the group read them"
                    self._receive([Passed(share, at.offset, error_of("messages_missed", why))])
            case "committed":
                self._handle_committed(event.committed)
            case "heartbeat" if not event.heartbeat.cut_off:
                self._in_touch_at = time.monotonic()
            case "heartbeat" if time.monotonic() > self._in_touch_at + self._session_timeout / 2:
                if self.has_alternative():
                    self.abandon()

    def _handle_assignment(self, assignment: groups_pb2.Assignment) -> None:
        self._member, self._to_accept, self._in_touch_at = assignment.member_id, assignment.number, time.monotonic()
        self._session_timeout = assignment.session_timeout.ToTimedelta().total_seconds()
        starts = {(it.topic, it.partition): it.offset for it in assignment.partitions}
        in_hand = {message._share for message in self._hand}
        for place, share in list(self._shares.items()):
            # One that was given up may have been read on, or moved back, before it has returned.
            if share.is_revoked and share not in in_hand and share.said == share.finished:
                if place in starts or share.committed == share.said:
                    del self._shares[place]
            else:
                share.is_revoked = place not in starts
        for place, start in starts.items():
            self._shares.setdefault(place, Share(place, self._member, start, start, start, start))
        self._put_back([share for share in self._shares.values() if share.is_revoked])

    def _handle_messages(self, polled: groups_pb2.Polled) -> None:
        share, end = self._reading(polled.next_offset), polled.next_offset.offset
        if share and end > share.received:
            # The broker starts at the committed offset, which may lag.
            messages = [Polled(self, share, it) for it in polled.messages if it.offset >= share.received]
            if messages:
                messages[-1]._next = end
            share.received = end
            self._receive(messages or [Passed(share, end)])

    def _handle_committed(self, committed: groups_pb2.Committed) -> None:
        if committed.HasField("error"):
            log.warning("a commit of group %r is refused, so some messages come again: %s", self.group, committed.error)
            return self.start_over()
        self._in_touch_at = time.monotonic()
        for at in committed.offsets:
            if share := self._shares.get((at.topic, at.partition)):
                share.committed = max(share.committed, at.offset)

    def _reading(self, at: groups_pb2.PartitionOffset) -> Share | None:
        share = self._shares.get((at.topic, at.partition))
        return share if share and not (share.is_revoked or self._is_starting_over) else None

    def _receive(self, items: "list[Polled] | list[Passed]") -> None:
        if self.is_idle():
            self._held_since = time.monotonic()
        self._inbox.extend(items)

    def _put_back(self, shares: list[Share]) -> None:
        """Forgets what has come of these partitions and has not been handed out."""
        handed, dropped = {message._share: message._next for message in self._hand}, set(shares)
        self._inbox = deque(item for item in self._inbox if item._share not in dropped)
        for share in shares:
            share.received = handed.get(share, share.finished)

    def handle_end(self, error: TidelogError | None) -> bool:
        is_lost = error is not None and error.code == "member_lost"
        if is_lost:
            log.warning("this member has lost its partitions in group %r, and joins again", self.group)
        if is_lost or (self._is_leaving and not error):
            self._member, self._shares, self._hand, self._is_starting_over = 0, {}, [], False
            self._inbox.clear()
        self._put_back(list(self._shares.values()))
        for share in self._shares.values():
            share.said = min(share.committed, share.finished)
        self._to_accept, self._is_leaving, self._is_polling, self._has_polled = 0, False, False, False
        return is_lost

    def is_idle(self) -> bool:
        return not (self._hand or self._inbox)

    def is_settled(self) -> bool:
        return not self._member
