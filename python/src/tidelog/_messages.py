"""Messages on their way out and as they are read."""

import json
import struct
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeAlias, TypedDict

from ._settings import Duration, duration, moment
from .v1 import messages_pb2

Data: TypeAlias = bytes | str | None
"""Text is stored as UTF-8."""


class MessageOptions(TypedDict, total=False):
    """As in messages.proto."""

    headers: Mapping[str, Data] | Iterable[tuple[str, Data]]
    id: str
    partition: int
    timestamp: datetime
    priority: int
    delay: Duration
    ttl: Duration


class Published(NamedTuple):
    """Where a message is. It is a `duplicate` if it had been stored before."""

    partition: int
    offset: int
    duplicate: bool


class Message:
    """A message as it is read."""

    __slots__ = ("_stored", "topic")

    def __init__(self, topic: str, stored: messages_pb2.StoredMessage) -> None:
        self.topic = topic
        self._stored = stored

    @property
    def partition(self) -> int:
        return self._stored.partition

    @property
    def offset(self) -> int:
        return self._stored.offset

    @property
    def key(self) -> bytes | None:
        return self._stored.key if self._stored.HasField("key") else None

    @property
    def body(self) -> bytes | None:
        """`None` in a tombstone."""
        return self._stored.body if self._stored.HasField("body") else None

    @property
    def text(self) -> str:
        """The body as UTF-8. A tombstone's is empty."""
        return self._stored.body.decode()

    def json(self) -> Any:
        return json.loads(self._stored.body)

    @property
    def headers(self) -> list[tuple[str, bytes | None]]:
        """In their order. Names may repeat."""
        return [(it.name, it.value if it.HasField("value") else None) for it in self._stored.headers]

    @property
    def id(self) -> str | None:
        return self._stored.id or None

    @property
    def timestamp(self) -> datetime:
        return self._stored.timestamp.ToDatetime(UTC)

    @property
    def priority(self) -> int:
        return self._stored.priority

    def __repr__(self) -> str:
        return f"<offset {self.offset} of partition {self.partition} of topic {self.topic!r}>"


class Fetched(NamedTuple):
    """Consecutive messages, where the next fetch starts, and the partition's end."""

    messages: list[Message]
    next_offset: int
    end: int


def as_bytes(data: Data) -> bytes | None:
    if data is None or isinstance(data, bytes):
        return data
    if isinstance(data, str):
        return data.encode()
    raise TypeError(f"a body, a key or a header is bytes or str, and not {type(data).__name__}; use json.dumps first")


def to_wire(body: Data, key: Data, options: MessageOptions) -> messages_pb2.Message:
    if unknown := options.keys() - MessageOptions.__optional_keys__:
        raise TypeError(f"a message has no {unknown.pop()!r}")
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    headers = fields.pop("headers", ())
    pairs = headers.items() if isinstance(headers, Mapping) else headers
    fields |= {name: duration(fields[name]) for name in ("delay", "ttl") if name in fields}
    if "timestamp" in fields:
        fields["timestamp"] = moment(fields["timestamp"])
    wired = [messages_pb2.Header(name=name, value=as_bytes(value)) for name, value in pairs]
    return messages_pb2.Message(body=as_bytes(body), key=as_bytes(key), headers=wired, **fields)


def hash_of(key: bytes) -> int:
    """What a key's partition is the remainder of: MurmurHash2 with Kafka's seed, without its top bit."""
    mix, size = 0x5BD1E995, len(key)
    state = 0x9747B28C ^ size
    for word in struct.unpack_from(f"<{size >> 2}I", key):
        word = word * mix & 0xFFFFFFFF
        state = (state * mix ^ (word ^ word >> 24) * mix) & 0xFFFFFFFF
    if size & 3:
        state = (state ^ int.from_bytes(key[size & ~3 :], "little")) * mix & 0xFFFFFFFF
    state = (state ^ state >> 13) * mix & 0xFFFFFFFF
    return int(state ^ state >> 15) & 0x7FFFFFFF
