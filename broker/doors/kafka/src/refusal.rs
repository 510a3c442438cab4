//! Errors as Kafka clients are told them. A client decides by the code whether to try again, and whether a write may
//! have happened, so a code is chosen for that and not for its name.

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use tidelog_proto::{Error, ErrorCode};

pub(super) type Refused<T> = Result<T, Refusal>;

/// A request, or one part of it, that has failed.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Refusal {
    pub(super) error: ResponseError,
    /// Only some answers have a place for it.
    pub(super) message: StrBytes,
}

impl Refusal {
    pub(super) fn new(error: ResponseError, message: impl ToString) -> Self {
        Self { error, message: super::text(message) }
    }

    /// The usual translation, except that an error with this `code` becomes `instead`.
    pub(super) fn naming(code: ErrorCode, instead: ResponseError) -> impl Fn(Error) -> Self {
        move |error| if error.code == code { Self::new(instead, error) } else { error.into() }
    }

    /// Java's consumer throws on any error in a fetch that it does not expect there, even one that is retriable elsewhere.
    pub(super) fn in_a_fetch(self) -> Self {
        use ResponseError::*;
        let error = match self.error {
            OffsetOutOfRange | CorruptMessage | TopicAuthorizationFailed => self.error,
            UnknownTopicOrPartition | UnknownTopicId | FencedLeaderEpoch | UnknownLeaderEpoch => self.error,
            error if error.is_retriable() => NotLeaderOrFollower,
            _ => UnknownServerError,
        };
        Self { error, ..self }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match error.code {
            ErrorCode::InvalidArgument | ErrorCode::Conflict => ResponseError::InvalidRequest,
            ErrorCode::InvalidTimestamp => ResponseError::InvalidTimestamp,
            ErrorCode::TopicNotFound | ErrorCode::PartitionNotFound => ResponseError::UnknownTopicOrPartition,
            ErrorCode::PermissionDenied | ErrorCode::Unauthenticated => ResponseError::TopicAuthorizationFailed,
            ErrorCode::TopicExists => ResponseError::TopicAlreadyExists,
            ErrorCode::NotEnoughBookies => ResponseError::InvalidReplicationFactor,
            ErrorCode::OutOfOrderSequence => ResponseError::OutOfOrderSequenceNumber,
            ErrorCode::ProducerFenced | ErrorCode::TransactionExpired => ResponseError::InvalidProducerEpoch,
            ErrorCode::TransactionAborted | ErrorCode::TransactionEnded => ResponseError::InvalidProducerEpoch,
            ErrorCode::TransactionNotFound => ResponseError::InvalidProducerIdMapping,
            ErrorCode::TooLarge => ResponseError::MessageTooLarge,
            ErrorCode::SubscriptionFull => ResponseError::PolicyViolation,
            ErrorCode::OffsetOutOfRange => ResponseError::OffsetOutOfRange,
            ErrorCode::DataDamaged => ResponseError::CorruptMessage,
            // Nothing was written; look the leader up, and try again.
            ErrorCode::NotOwner | ErrorCode::Unavailable => ResponseError::NotLeaderOrFollower,
            // It may have been written; try again.
            ErrorCode::OutcomeUnknown | ErrorCode::Overloaded => ResponseError::RequestTimedOut,
            _ => ResponseError::UnknownServerError,
        };
        Self::new(code, error)
    }
}

impl From<Refusal> for ResponseError {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

/// The `error_code` that stands for a result.
pub(super) fn code<T>(result: &Refused<T>) -> i16 {
    result.as_ref().err().map_or(0, |refusal| refusal.error.code())
}

/// Whether a result is this error.
pub(super) fn is<T>(result: &Refused<T>, error: ResponseError) -> bool {
    code(result) == error.code()
}

/// The `error_message` that stands for a result.
pub(super) fn message<T>(result: &Refused<T>) -> Option<StrBytes> {
    result.as_ref().err().map(|refusal| refusal.message.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_passes_by_itself_is_retried_by_every_client() {
        for code in ErrorCode::ALL.iter().filter(|code| code.is_transient()) {
            let refusal = Refusal::from(Error::new(*code, ""));
            assert!(refusal.error.is_retriable(), "{code:?}");
            assert_eq!(refusal.in_a_fetch().error, ResponseError::NotLeaderOrFollower, "{code:?}");
        }
        let unsure = Refusal::new(ResponseError::LeaderNotAvailable, "");
        assert_eq!(unsure.in_a_fetch().error, ResponseError::NotLeaderOrFollower);
    }
}
