//! What a coordinator tells a client that it turns away. It says "aborted" only of a transaction that it knows to be.

use std::time::Duration;

use tidelog_proto::units::{format_duration, quoted};
use tidelog_proto::wire::state::v1::{Holder, Outcome, TransactionalId};
use tidelog_proto::{Error, ErrorCode, Result, TransactionId, limits};

/// Passes a request to end a transaction if that has ended so already.
pub(super) fn check_repeat(record: &TransactionalId, holder: Option<Holder>, is_commit: bool) -> Result<()> {
    match last_of(record, holder) {
        Some(outcome) if (outcome == Outcome::Committed) == is_commit => Ok(()),
        Some(Outcome::Committed) if holder == record.holder || holder == record.previous => {
            Err(Error::new(ErrorCode::Conflict, "the transaction has been committed, and cannot be aborted"))
        }
        Some(Outcome::Aborted | Outcome::Withdrawn) if holder == record.holder || holder == record.previous => {
            Err(Error::new(ErrorCode::TransactionAborted, "the transaction has been aborted, and cannot be committed"))
        }
        None if holder == record.holder => Err(Error::new(ErrorCode::Conflict, "no transaction is open")),
        _ => Err(not_held(record, holder)),
    }
}

/// For a request of another than the present holder.
pub(super) fn not_held(record: &TransactionalId, holder: Option<Holder>) -> Error {
    let (theirs, present) = (holder.unwrap_or_default(), record.holder.unwrap_or_default());
    let is_same_client = holder == record.previous
        || (theirs.producer == present.producer && (record.held_since..present.epoch).contains(&theirs.epoch));
    match last_of(record, holder) {
        _ if ![present.producer, record.former_producer].contains(&theirs.producer) => unknown(&record.name),
        _ if !is_same_client => fenced(&record.name),
        Some(Outcome::Expired) => {
            let timeout = format_duration(Duration::from_millis(record.timeout_ms));
            Error::new(
                ErrorCode::TransactionExpired,
                format!("the transaction has been aborted, because it was open for longer than {timeout}"),
            )
        }
        Some(Outcome::Forced) => Error::new(ErrorCode::TransactionAborted, "an operator has aborted the transaction"),
        _ => Error::new(
            ErrorCode::TransactionEnded,
            "the request is for an earlier transaction, and has changed nothing",
        ),
    }
}

fn last_of(record: &TransactionalId, holder: Option<Holder>) -> Option<Outcome> {
    record.last.as_ref().filter(|last| last.by == holder).map(|last| last.outcome())
}

pub(super) fn fenced(name: &str) -> Error {
    Error::new(
        ErrorCode::ProducerFenced,
        format!("another producer has taken the transactional id {}; stop this one", quoted(name)),
    )
}

pub(super) fn unknown(name: &str) -> Error {
    Error::new(
        ErrorCode::TransactionNotFound,
        format!("the transactional id {} has no such producer, or no longer; begin anew", quoted(name)),
    )
}

pub(crate) fn not_live(id: TransactionId) -> Error {
    Error::new(ErrorCode::TransactionNotFound, format!("transaction {id} is over, or has never been"))
}

pub(super) fn not_added() -> Error {
    Error::new(ErrorCode::Conflict, "the producer has no open transaction that this has been added to")
}

pub(super) fn too_many_parts() -> Error {
    Error::too_large(format!(
        "a transaction may publish and ack in at most {} partitions",
        limits::TRANSACTION_PARTITIONS
    ))
}

pub(super) fn full(what: &str) -> Error {
    Error::new(ErrorCode::Overloaded, format!("the coordinator has too many {what}; slow down and try again"))
}
