"""The brokers that a client knows, which of them answer, and calls that any of them can take."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message as Wire
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status

from ._errors import Denied, OutcomeUnknown, TidelogError, error_of, in_doubt, is_transient
from .v1 import cluster_pb2, groups_pb2, messages_pb2, subscriptions_pb2, tokens_pb2, topics_pb2, transactions_pb2

Answer = TypeVar("Answer", bound=Wire)

# Enough for a broker that was started a moment before the client.
CONNECT_SECONDS = 3.0
# How long a call is repeated. Longer than a broker waits for metadata, so its reason arrives.
CALL_SECONDS = 15.0
# A broker answers every call within 20 s, if only to say that it does not know the outcome.
ANSWER_SECONDS = 25.0
PROBE_SECONDS = 1.0
LISTING_SECONDS = 60.0
# Past this many, brokers that were learned and do not answer are forgotten.
KNOWN_BROKERS = 256

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 40 << 20),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # These find a frozen broker well within a member's session timeout.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
]

# Each method has a type of request to itself.
_PATHS = {
    method.input_type: f"/{service.full_name}/{method.name}"
    for file in (cluster_pb2, groups_pb2, messages_pb2, subscriptions_pb2, tokens_pb2, topics_pb2, transactions_pb2)
    for service in file.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca`, the public authorities are trusted. `cert` and `key` log the client in."""

    ca: str | PathLike[str] | None = None
    cert: str | PathLike[str] | None = None
    key: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise ValueError("give both `cert` and `key`, or neither")


def pauses() -> Iterator[float]:
    """Between tries. A take-over after a crash needs about 20 ms, so the first are short."""
    pause = 0.004
    while True:
        yield random.uniform(pause / 2, pause)
        pause = min(2 * pause, 0.5)


class Broker:
    """The connection to one broker. After a failure it counts as out of reach until a probe is answered."""

    def __init__(self, address: str, credentials: grpc.ChannelCredentials | None, token: Callable[[], str]) -> None:
        self.address = address
        self.has_answered = False
        self._token = token
        self._probe_at = 0.0
        self.channel = (
            grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)
            if credentials
            else grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        )

    def is_reachable(self) -> bool:
        """If it is not, this sees to it that it is tried again."""
        if not self.has_answered and time.monotonic() >= self._probe_at:
            self._probe_at = time.monotonic() + PROBE_SECONDS
            # A fetch that names no topic is refused at once, without asking any other node.
            self.start(messages_pb2.FetchRequest(), messages_pb2.FetchResponse, lambda _: None, CONNECT_SECONDS)
        return self.has_answered

    def call(self, request: Wire, answer: type[Answer], timeout: float) -> Answer:
        try:
            answered: Answer = self._method(request, answer)(request, timeout, self._metadata())
        except grpc.RpcError as failure:
            raise self.error_of(failure) from None
        self.has_answered = True
        return answered

    def start(
        self, request: Wire, answer: type[Answer], then: Callable[[Answer | TidelogError], None], timeout: float
    ) -> None:
        """Makes a call without waiting. `then` is called once, on any thread."""

        def finish(call: Any) -> None:
            if call.code() != grpc.StatusCode.OK:
                return then(self.error_of(call))
            self.has_answered = True
            then(call.result())

        try:
            call = self._method(request, answer).future(request, timeout, self._metadata())
        except TidelogError as error:
            return then(error)
        except ValueError as error:
            return then(error_of("invalid_argument", f"the call cannot be made: {error}"))
        call.add_done_callback(finish)

    def stream(self, first: Wire, later: Iterator[Wire], answer: type[Answer]) -> Any:
        method = self.channel.stream_stream(_PATHS[first.DESCRIPTOR], type(first).SerializeToString, answer.FromString)
        return method(itertools.chain([first], later), metadata=self._metadata())

    def error_of(self, failure: Any) -> TidelogError:
        """What a failed call means for a write."""
        details, info = failure.details() or failure.code().name, ErrorInfo()
        status = Status.FromString(dict(failure.trailing_metadata() or ()).get("grpc-status-details-bin", b""))
        self.has_answered = any(detail.Unpack(info) for detail in status.details)
        if self.has_answered:
            return error_of(info.reason, status.message)
        if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
            return error_of("unavailable", f"{self.address} is no broker, or one that is too old for this call")
        # Only gRPC's text tells that a request has never left.
        was_not_sent = details.startswith(("failed to connect", "errors resolving", "DNS resolution failed"))
        return error_of("unavailable" if was_not_sent else "outcome_unknown", f"{self.address}: {details}")

    def _method(self, request: Wire, answer: type[Answer]) -> Any:
        return self.channel.unary_unary(_PATHS[request.DESCRIPTOR], type(request).SerializeToString, answer.FromString)

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        try:
            token = self._token().strip()
        except Exception as error:
            raise error_of("unavailable", f"the function for the token has failed: {error!r}") from error
        if not (token.isascii() and token.isprintable()):
            raise error_of("unauthenticated", "the token has characters that no token has")
        return (("authorization", f"Bearer {token}"),) if token else ()


class Brokers:
    """All brokers that the client has heard of."""

    def __init__(self, servers: Sequence[str], tls: Tls | None, token: Callable[[], str]) -> None:
        files = [Path(file).read_bytes() if file else None for file in (tls.ca, tls.key, tls.cert)] if tls else None
        self._credentials = grpc.ssl_channel_credentials(*files) if files else None
        self._servers, self._token = servers, token
        self._lock = threading.Lock()
        self._known = {address: Broker(address, self._credentials, token) for address in servers}
        self._turns = itertools.count()
        self._listing_at = 0.0

    def make_first_contact(self) -> None:
        try:
            self._learn_all(self.call(cluster_pb2.GetClusterRequest(), cluster_pb2.GetClusterResponse, CONNECT_SECONDS))
        except Denied as error:
            # Such a client learns brokers from its topics.
            if error.code != "permission_denied":
                raise
        except TidelogError as error:
            if not is_transient(error):
                raise
            advice = "check the address, that one runs, and whether it speaks TLS: this client is"
            tls = "with TLS" if self._credentials else "without TLS"
            servers = ", ".join(self._servers)
            raise error_of("unavailable", f"no broker answers at {servers} ({error}); {advice} {tls}") from None

    def learn(self, address: str) -> Broker:
        with self._lock:
            if address not in self._known:
                if len(self._known) >= KNOWN_BROKERS:
                    self._known = {at: it for at, it in self._known.items() if it.has_answered or at in self._servers}
                self._known[address] = Broker(address, self._credentials, self._token)
            return self._known[address]

    def reachable(self) -> list[Broker]:
        with self._lock:
            known = list(self._known.values())
        return [broker for broker in known if broker.is_reachable()]

    def pick(self, owner: str = "") -> Broker:
        """The `owner` if that can be reached from here, or else a broker that will forward."""
        if owner and (broker := self.learn(owner)).is_reachable():
            return broker
        brokers = self.reachable() or [self.learn(address) for address in self._servers]
        return brokers[next(self._turns) % len(brokers)]

    def keep_up(self) -> None:
        """Asks now and then which brokers there are, since those that are known may all be replaced in time."""
        if time.monotonic() >= self._listing_at:
            self._listing_at = time.monotonic() + LISTING_SECONDS
            request = cluster_pb2.GetClusterRequest()
            self.pick().start(request, cluster_pb2.GetClusterResponse, self._learn_all, CALL_SECONDS)

    def call(
        self, request: Wire, answer: type[Answer], patience: float = CALL_SECONDS, *, is_repeatable: bool = True
    ) -> Answer:
        """Tries broker after broker. A call that is not repeatable is made again only if it certainly did nothing."""
        give_up_at, is_in_doubt, waits = time.monotonic() + patience, False, pauses()
        is_read = request.DESCRIPTOR.name.startswith(("Get", "List", "Fetch", "Peek", "Explain"))
        while True:
            try:
                return self.pick().call(request, answer, patience if is_read else max(patience, ANSWER_SECONDS))
            except TidelogError as error:
                is_in_doubt |= isinstance(error, OutcomeUnknown) and not is_read
                if is_transient(error) and time.monotonic() < give_up_at and (is_repeatable or not is_in_doubt):
                    time.sleep(next(waits))
                elif not is_transient(error):
                    raise
                elif is_in_doubt:
                    raise in_doubt("it may or may not have been done", error) from None
                else:
                    raise error_of("unavailable", str(error)) from None

    def close(self) -> None:
        with self._lock:
            known = list(self._known.values())
        for broker in known:
            broker.channel.close()

    def _learn_all(self, cluster: cluster_pb2.GetClusterResponse | TidelogError) -> None:
        self._listing_at = time.monotonic() + LISTING_SECONDS
        for node in () if isinstance(cluster, TidelogError) else cluster.nodes:
            if node.role == cluster_pb2.ROLE_BROKER and node.state == "up":
                self.learn(node.client_address).is_reachable()
