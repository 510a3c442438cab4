"""Exceptions. Each class stands for one thing that the caller can do next."""

import logging

log = logging.getLogger("tidelog")


class TidelogError(Exception):
    """A call has failed. `code` is the broker's stable name for the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class Refused(TidelogError):
    """Nothing was done, and a repeat would fail again. Fix what the message names."""


class NotFound(Refused):
    """There is no such topic, partition, group or subscription."""


class Denied(Refused):
    """The token is missing or no longer good, or lacks the right."""


class Unavailable(TidelogError):
    """Nothing was done. Try again later."""


class OutcomeUnknown(TidelogError):
    """It may or may not have been done. Look, or repeat it in a way that is safe to repeat."""


class Aborted(TidelogError):
    """A transaction has done nothing. What it was to ack comes again, so go on with the next message."""


class MessagesMissed(TidelogError):
    """Retention has removed messages before the group read them. The next read goes on after the loss."""


_KINDS: dict[str, type[TidelogError]] = {
    **dict.fromkeys(["unauthenticated", "permission_denied"], Denied),
    **dict.fromkeys(["unavailable", "not_owner", "overloaded", "subscription_full"], Unavailable),
    **dict.fromkeys(["member_lost", "stale_receipt", "transaction_aborted", "transaction_expired"], Aborted),
    "outcome_unknown": OutcomeUnknown,
    "messages_missed": MessagesMissed,
}


def error_of(code: str, message: str) -> TidelogError:
    return _KINDS.get(code, NotFound if code.endswith("not_found") else Refused)(code, message)


def is_transient(error: TidelogError) -> bool:
    """Whether the same request may succeed in a moment."""
    return error.code in ("unavailable", "not_owner", "overloaded", "outcome_unknown")


def in_doubt(what: str, cause: TidelogError) -> TidelogError:
    return error_of("outcome_unknown", f"{what}: {cause}")
