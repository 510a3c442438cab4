"""Transactions: publishes and acks that all happen, or none.

The actions are gathered here, and sent as one step. The commit is a call of its own because that is safe to repeat, so
the outcome is known even if a broker dies in the middle.
"""

import contextlib
import time
from collections import deque
from datetime import timedelta
from typing import Self, Unpack

from ._brokers import CALL_SECONDS, Brokers, pauses
from ._errors import Aborted, OutcomeUnknown, TidelogError, error_of, in_doubt
from ._holdings import Job
from ._messages import Data, Message, MessageOptions, Published, to_wire
from ._standing import Polled, Share, Standing
from .v1 import subscriptions_pb2, transactions_pb2
from .v1.transactions_pb2 import Actions

# How long a process that dies between its step and its commit holds readers up.
TIMEOUT = timedelta(seconds=15)
COMMIT_SECONDS = 120.0


class Transactor:
    """Keeps the handle that each transaction's end gives for the next."""

    def __init__(self, brokers: Brokers) -> None:
        self._brokers = brokers
        self._unused: deque[transactions_pb2.Transaction] = deque(maxlen=64)

    def run(self, actions: Actions) -> transactions_pb2.StepResponse:
        give_up_at, waits = time.monotonic() + CALL_SECONDS, pauses()
        while True:
            try:
                return self._try(actions)
            except TidelogError as error:
                # An abort costs a job its receipt, which the next step then finds stale.
                is_passing = error.code.startswith("transaction_") or error.code in ("unavailable", "overloaded")
                if not is_passing or time.monotonic() >= give_up_at:
                    raise
            time.sleep(next(waits))

    def _try(self, actions: Actions) -> transactions_pb2.StepResponse:
        transaction = self._begin()
        step = transactions_pb2.StepRequest(transaction=transaction, actions=actions)
        try:
            stored = self._brokers.call(step, transactions_pb2.StepResponse, is_repeatable=False)
        except TidelogError as error:
            # One that is never committed ends with its timeout, so the abort only saves others the wait.
            with contextlib.suppress(TidelogError):
                abort = transactions_pb2.AbortTransactionRequest(transaction=transaction)
                self._brokers.call(abort, transactions_pb2.AbortTransactionResponse)
            if isinstance(error, OutcomeUnknown):
                raise error_of("transaction_aborted", f"the transaction has been aborted: {error}") from None
            raise
        try:
            commit = transactions_pb2.CommitTransactionRequest(transaction=transaction)
            ended = self._brokers.call(commit, transactions_pb2.CommitTransactionResponse, COMMIT_SECONDS)
        except TidelogError as error:
            if isinstance(error, Aborted):
                raise
            raise in_doubt("the transaction may or may not be committed", error) from None
        if ended.HasField("next"):
            self._unused.append(ended.next)
        return stored

    def _begin(self) -> transactions_pb2.Transaction:
        with contextlib.suppress(IndexError):
            return self._unused.pop()
        try:
            begun = self._brokers.call(transactions_pb2.BeginRequest(timeout=TIMEOUT), transactions_pb2.BeginResponse)
        except OutcomeUnknown as error:
            raise error_of("unavailable", f"no transaction could be begun: {error}") from None
        return begun.transaction


class Draft:
    """The actions of one transaction."""

    def __init__(self, transactor: Transactor) -> None:
        self.published: list[Published] = []
        """Once it is committed: where the messages are, in the order of `publish`."""
        self._transactor = transactor
        self._actions = Actions()
        self._topics: dict[str, int] = {}
        self._order: list[tuple[int, int]] = []
        self._jobs: dict[str, Job] = {}
        self._offsets: dict[tuple[Standing, Share], int] = {}
        self._is_over = False

    def publish(self, topic: str, body: Data, key: Data = None, **options: Unpack[MessageOptions]) -> None:
        self._check_open()
        message = to_wire(body, key, options)
        if topic not in self._topics:
            self._actions.publish.add(topic=topic)
            self._topics[topic] = len(self._topics)
        messages = self._actions.publish[self._topics[topic]].messages
        self._order.append((self._topics[topic], len(messages)))
        messages.append(message)

    def ack(self, *messages: Message) -> None:
        """Takes a worker's jobs, or messages that a consumer has in hand. If the transaction fails, they come again."""
        self._check_open()
        for message in messages:
            if isinstance(message, Job):
                self._jobs[message._receipt] = message
            elif isinstance(message, Polled):
                with message._standing.gate.lock:
                    message._standing.check_in_hand(message)
                place = message._standing, message._share
                self._offsets[place] = max(self._offsets.get(place, 0), message._next)
            else:
                raise TypeError(f"only a worker's job or a consumer's message can be acked, and not {message!r}")

    def _check_open(self) -> None:
        if self._is_over:
            raise ValueError("the transaction is over")

    def _end(self, failure: BaseException | None) -> None:
        self._check_open()
        self._is_over = True
        if failure:
            return self._give_back(failure)
        try:
            self._commit()
        except BaseException as error:
            self._give_back(error)
            raise
        for job in self._jobs.values():
            # This gives the worker its credit back.
            job._holdings.settle(job, subscriptions_pb2.Settlement(action=subscriptions_pb2.ACTION_ACK), is_news=False)

    def _commit(self) -> None:
        queues = {job._holdings for job in self._jobs.values()}
        for queue in queues:
            receipts = [receipt for receipt, job in self._jobs.items() if job._holdings is queue]
            self._actions.ack.add(topic=queue.topic, subscription=queue.subscription, receipts=receipts)
        for group, member in {(standing.group, share.member) for standing, share in self._offsets}:
            commit = self._actions.commit.add(group=group, member_id=member)
            for (standing, share), offset in self._offsets.items():
                if (standing.group, share.member) == (group, member):
                    commit.offsets.add(topic=share.place[0], partition=share.place[1], offset=offset)
        if self._actions.ListFields():
            stored = self._transactor.run(self._actions).published
            results = (stored[topic].results[index] for topic, index in self._order)
            self.published = [Published(it.partition, it.offset, it.duplicate) for it in results]

    def _give_back(self, cause: BaseException) -> None:
        """An application that catches the exception and goes on must not thereby ack what was never done."""
        for job in self._jobs.values():
            job.nack(f"{type(cause).__name__}: {cause}")
        for standing in {standing for standing, _ in self._offsets}:
            standing.start_over()


class Transaction(Draft):
    """Commits at the end of its `with` block, and does nothing after an exception in it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        self._end(failure)
