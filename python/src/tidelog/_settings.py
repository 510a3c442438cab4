"""Settings and positions as Python writes them, and their form on the wire."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

from google.protobuf.message import Message as Wire

from .v1 import messages_pb2, subscriptions_pb2

Settings = TypeVar("Settings", bound=Wire)

Duration: TypeAlias = float | timedelta
"""A number is so many seconds."""

Position: TypeAlias = Literal["earliest", "latest"] | int | datetime
"""A number is an offset."""


class TopicSettings(TypedDict, total=False):
    """As in topics.proto. A limit of zero means none."""

    partitions: int
    replicas: int
    retention: Duration
    retention_bytes: int
    compact: bool
    segment_bytes: int
    segment_age: Duration
    tombstone_grace: Duration
    drop_settled: bool
    expire_compacted: bool
    compaction_delay: Duration
    compaction_deadline: Duration
    dirty_percent: int
    append_time: bool
    max_timestamp_age: Duration
    max_timestamp_lead: Duration
    max_message_bytes: int


class SubscriptionSettings(TypedDict, total=False):
    """As in subscriptions.proto, where `start` is `from`."""

    mode: Literal["shared", "fifo", "key_shared", "exclusive"]
    start: Position
    visibility_timeout: Duration
    max_attempts: int
    backoff: Duration
    on_exhausted: Literal["dead_letter", "block_key", "drop"]
    dead_letter_topic: str
    filter: subscriptions_pb2.Filter | Mapping[str, Any]
    ttl: Duration
    max_length: int
    overflow: Literal["drop_oldest", "reject"]
    dead_letter_expired: bool
    dead_letter_overflowed: bool
    at_most_once: bool
    holds_retention: bool
    fair: bool


def duration(value: Duration) -> timedelta:
    return value if isinstance(value, timedelta) else timedelta(seconds=value)


def seconds(value: Duration) -> float:
    return duration(value).total_seconds()


def moment(value: datetime) -> datetime:
    """A time without a zone is local, as everywhere in Python. Protobuf would take it for UTC."""
    return value if value.tzinfo else value.astimezone()


def position(value: Position) -> dict[str, Any]:
    """The field of a `Position`, or of a fetch."""
    match value:
        case "earliest":
            return {"edge": messages_pb2.EDGE_EARLIEST}
        case "latest":
            return {"edge": messages_pb2.EDGE_LATEST}
        case int():
            return {"offset": value}
        case datetime():
            return {"time": moment(value)}
    raise ValueError(f'a position is "earliest", "latest", an offset or a datetime, and not {value!r}')


def _condition(value: str | list[str] | Mapping[str, Any]) -> subscriptions_pb2.Condition:
    terms: dict[str, Any] = dict(value) if isinstance(value, Mapping) else {"equals": value}
    if unknown := terms.keys() - {"equals", "prefix", "not"}:
        raise ValueError(f"a filter's condition has `equals`, `prefix` and `not`, and no {min(unknown)!r}")
    negate = terms.pop("not", False)
    values = {name: [it] if isinstance(it, str) else list(it) for name, it in terms.items()}
    if not all(values.values()):
        raise ValueError("a filter's condition must name at least one value")
    return subscriptions_pb2.Condition(equals=values.get("equals"), prefixes=values.get("prefix"), negate=negate)


def _filter(value: Mapping[str, Any]) -> subscriptions_pb2.Filter:
    """From the form that it has in REST and on the command line."""
    if unknown := value.keys() - {"key", "headers"}:
        raise ValueError(f"a filter has `key` and `headers`, and no {min(unknown)!r}")
    headers = {name: _condition(it) for name, it in value.get("headers", {}).items()}
    return subscriptions_pb2.Filter(key=_condition(value["key"]) if "key" in value else None, headers=headers)


def to_wire(kind: type[Settings], settings: Mapping[str, Any]) -> Settings:
    fields: dict[str, Any] = {}
    for name, value in settings.items():
        field = kind.DESCRIPTOR.fields_by_name.get("from" if name == "start" else name)
        if field is None:
            raise TypeError(f"there is no setting {name!r}")
        if field.name == "from":
            value = position(value)
        elif field.name == "filter" and isinstance(value, Mapping):
            value = _filter(value)
        elif field.message_type and field.message_type.name == "Duration":
            value = duration(value)
        elif field.enum_type:
            unspecified, *others = field.enum_type.values
            prefix = unspecified.name.removesuffix("UNSPECIFIED")
            choices = {choice.name.removeprefix(prefix).lower(): choice.number for choice in others}
            if value not in choices:
                raise ValueError(f"`{name}` is one of {', '.join(choices)}, and not {value!r}")
            value = choices[value]
        fields[field.name] = value
    return kind(**fields)
