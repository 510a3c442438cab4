//! The one error that clients see, through whichever front door.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::Offset;
use crate::wire::v1;

const DOMAIN: &str = "tidelog";

/// A result whose error a client may see.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! error_codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $http:literal, $grpc:ident;)*) => {
        /// What went wrong, and so what to do next. Only after [`ErrorCode::OutcomeUnknown`] may a write have happened.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum ErrorCode {
            $($(#[$doc])* $variant,)*
        }

        impl ErrorCode {
            /// Every code.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The stable name that REST and gRPC show.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The status of a REST answer.
            pub fn http_status(self) -> u16 {
                match self { $(Self::$variant => $http,)* }
            }

            fn grpc_code(self) -> Code {
                match self { $(Self::$variant => Code::$grpc,)* }
            }
        }
    };
}

error_codes! {
    /// The request is malformed. Fix it.
    InvalidArgument = "invalid_argument", 400, InvalidArgument;
    /// A message's timestamp is further from the present than its topic allows.
    InvalidTimestamp = "invalid_timestamp", 400, InvalidArgument;
    /// The request has no token, or one that is unknown or revoked.
    Unauthenticated = "unauthenticated", 401, Unauthenticated;
    /// The caller may not do this.
    PermissionDenied = "permission_denied", 403, PermissionDenied;
    /// There is no such route.
    NotFound = "not_found", 404, NotFound;
    /// The route does not take this method.
    MethodNotAllowed = "method_not_allowed", 405, Unimplemented;
    /// There is no such topic.
    TopicNotFound = "topic_not_found", 404, NotFound;
    /// The topic has fewer partitions.
    PartitionNotFound = "partition_not_found", 404, NotFound;
    /// There is no such group.
    GroupNotFound = "group_not_found", 404, NotFound;
    /// The topic has no such subscription.
    SubscriptionNotFound = "subscription_not_found", 404, NotFound;
    /// The topic exists with other settings.
    TopicExists = "topic_exists", 409, AlreadyExists;
    /// The change does not fit the current state, such as shrinking a topic.
    Conflict = "conflict", 409, FailedPrecondition;
    /// The cluster has fewer bookies than the topic asks for replicas.
    NotEnoughBookies = "not_enough_bookies", 409, FailedPrecondition;
    /// An earlier batch of this producer is missing. Resend from the oldest unanswered one.
    OutOfOrderSequence = "out_of_order_sequence", 409, Aborted;
    /// The partition does not remember this producer. Start again at sequence 0 under a new id.
    UnknownProducer = "unknown_producer", 409, FailedPrecondition;
    /// The batch was routed by fewer partitions than the topic has now. Route its messages again.
    TopicGrew = "topic_grew", 409, Aborted;
    /// The member is no longer in its group, or does not hold the partition. Stop reading it.
    MemberLost = "member_lost", 409, FailedPrecondition;
    /// Another producer has taken the transactional id. Stop.
    ProducerFenced = "producer_fenced", 409, FailedPrecondition;
    /// The transaction was open for longer than its timeout, and has been aborted. Do its work again in another.
    TransactionExpired = "transaction_expired", 409, Aborted;
    /// The transaction has been aborted. Do its work again in another.
    TransactionAborted = "transaction_aborted", 409, Aborted;
    /// The request is for a transaction that is over. This does not say how it has ended.
    TransactionEnded = "transaction_ended", 409, FailedPrecondition;
    /// The cluster knows no such transaction, or no longer. This does not say how it has ended.
    TransactionNotFound = "transaction_not_found", 404, NotFound;
    /// A receipt no longer holds its message, so a transaction cannot ack that.
    StaleReceipt = "stale_receipt", 409, FailedPrecondition;
    /// A message or a request is over its limit.
    TooLarge = "too_large", 413, InvalidArgument;
    /// The offset is outside [`Error::offsets`].
    OffsetOutOfRange = "offset_out_of_range", 416, OutOfRange;
    /// Retention has removed [`Error::offsets`] before the group read them. Go on after them.
    MessagesMissed = "messages_missed", 416, OutOfRange;
    /// The broker has more work than it can hold. Slow down and try again.
    Overloaded = "overloaded", 429, ResourceExhausted;
    /// A subscription is at its length limit, and refuses publishes until its workers have made room.
    SubscriptionFull = "subscription_full", 429, ResourceExhausted;
    /// No good copy of the data is within reach.
    DataDamaged = "data_damaged", 500, DataLoss;
    /// A fault that this release has no name for.
    Internal = "internal", 500, Internal;
    /// Another broker owns the partition. Look it up again.
    NotOwner = "not_owner", 503, Unavailable;
    /// Nothing was done. Try again.
    Unavailable = "unavailable", 503, Unavailable;
    /// The write may or may not have happened. Repeat it in a way that is safe to repeat.
    OutcomeUnknown = "outcome_unknown", 503, Unavailable;
}

impl ErrorCode {
    fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|code| code.name() == name)
    }

    /// Whether the same request may succeed later.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::Overloaded | Self::NotOwner | Self::Unavailable | Self::OutcomeUnknown)
    }
}

/// A failed request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    /// For programs.
    pub code: ErrorCode,
    /// For people: what was wrong and what to do.
    pub message: String,
    /// With [`ErrorCode::OffsetOutOfRange`], the partition's start and end. With [`ErrorCode::MessagesMissed`], the
    /// offsets that were missed.
    pub offsets: Option<Range<Offset>>,
    /// The cause will last at least about this long, so a broker answers at once in place of trying again itself.
    pub retry_after: Option<Duration>,
}

impl Error {
    /// An error with no further details.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), offsets: None, retry_after: None }
    }

    /// An [`ErrorCode::InvalidArgument`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidArgument, message)
    }

    /// The error for a request of more than `limit_bytes`.
    pub fn request_too_large(limit_bytes: usize) -> Self {
        let limit = crate::units::format_size(limit_bytes as u64);
        Self::too_large(format!("the request is over the limit of {limit}; send less at once"))
    }

    /// An [`ErrorCode::TooLarge`].
    pub fn too_large(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::TooLarge, message)
    }

    /// An [`ErrorCode::Unavailable`].
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Unavailable, message)
    }

    /// An [`ErrorCode::OutcomeUnknown`].
    pub fn outcome_unknown(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::OutcomeUnknown, message)
    }

    /// An [`ErrorCode::Unavailable`] for a publish that the bookies have no room for.
    pub fn cluster_full() -> Self {
        let why = "the cluster is full: too few bookies have free space for these messages, so nothing was \
                   stored; try again once consumers, retention or tiering have made room";
        Self { retry_after: Some(Duration::from_secs(1)), ..Self::unavailable(why) }
    }

    /// An [`ErrorCode::TopicNotFound`].
    pub fn topic_not_found(topic: &str) -> Self {
        Self::new(ErrorCode::TopicNotFound, format!("topic {topic:?} does not exist; create it first"))
    }

    /// An [`ErrorCode::GroupNotFound`].
    pub fn group_not_found(group: &str) -> Self {
        Self::new(ErrorCode::GroupNotFound, format!("group {group:?} does not exist"))
    }

    /// An [`ErrorCode::SubscriptionNotFound`].
    pub fn subscription_not_found(topic: &str, subscription: &str) -> Self {
        Self::new(ErrorCode::SubscriptionNotFound, format!("topic {topic:?} has no subscription {subscription:?}"))
    }

    /// An [`ErrorCode::MemberLost`] for a member that its group no longer has.
    pub fn member_lost() -> Self {
        let why = "the member was silent or busy for too long, and its partitions have gone to others; join again";
        Self::new(ErrorCode::MemberLost, why)
    }

    /// An [`ErrorCode::MessagesMissed`] for `count` messages.
    pub fn messages_missed(count: u64, offsets: Range<Offset>) -> Self {
        let Range { start, end } = offsets;
        let message = format!("retention removed {count} unread messages, from offset {start} up to {end}");
        Self { offsets: Some(offsets), ..Self::new(ErrorCode::MessagesMissed, message) }
    }

    /// An [`ErrorCode::PartitionNotFound`] in a topic of `partitions` partitions.
    pub fn partition_not_found(topic: &str, partition: u32, partitions: u32) -> Self {
        let last = partitions.saturating_sub(1);
        Self::new(ErrorCode::PartitionNotFound, format!("topic {topic:?} has partitions 0 to {last}, not {partition}"))
    }

    /// An [`ErrorCode::OffsetOutOfRange`].
    pub fn offset_out_of_range(offset: Offset, offsets: Range<Offset>) -> Self {
        let Range { start, end } = offsets;
        let message = format!("offset {offset} is out of range: the partition starts at {start} and ends at {end}");
        Self { offsets: Some(offsets), ..Self::new(ErrorCode::OffsetOutOfRange, message) }
    }

    /// Says which part of the request the error is about, as in `message 3: ...`.
    #[must_use]
    pub fn within(mut self, part: impl std::fmt::Display) -> Self {
        self.message = format!("{part}: {}", self.message);
        self
    }

    /// The same failure, met after the request has changed something. It no longer promises that nothing was done.
    #[must_use]
    pub fn after_change(self) -> Self {
        if !self.code.is_transient() || self.code == ErrorCode::OutcomeUnknown {
            return self;
        }
        Self::outcome_unknown(format!("the request has been carried out, or a part of it, and then failed: {self}"))
    }

    /// The error of a call that only reads. If it did not come from a broker, it is a connection's: try again.
    pub fn from_read(status: &Status) -> Self {
        Self::sent_by_broker(status).unwrap_or_else(|| Self::unavailable(describe_transport(status)))
    }

    /// The error of a call that writes. If it did not come from a broker, the write may have happened, unless no
    /// connection was ever made or a node that is stopping has turned the call away.
    pub fn from_write(status: &Status) -> Self {
        Self::sent_by_broker(status).unwrap_or_else(|| {
            let never_arrived = causes(status).any(|cause| cause.is::<tonic::ConnectError>() || is_turned_away(cause));
            let code = if never_arrived { ErrorCode::Unavailable } else { ErrorCode::OutcomeUnknown };
            Self::new(code, describe_transport(status))
        })
    }

    fn sent_by_broker(status: &Status) -> Option<Self> {
        let info = status.get_details_error_info().filter(|info| info.domain == DOMAIN)?;
        let offset = |name: &str| info.metadata.get(name)?.parse().ok().map(Offset);
        Some(Self {
            code: ErrorCode::from_name(&info.reason).unwrap_or(ErrorCode::Internal),
            message: status.message().to_owned(),
            offsets: offset("start").zip(offset("end")).map(|(start, end)| start..end),
            retry_after: status.get_details_retry_info().and_then(|retry| retry.retry_delay),
        })
    }
}

fn causes(status: &Status) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(std::error::Error::source(status), |cause| cause.source())
}

/// A graceful GOAWAY names the last stream that the server works on, and fails only later ones (RFC 9113, 6.8).
/// A call that hyper cancels was still waiting for the connection when that closed, and its body has not been sent.
fn is_turned_away(cause: &(dyn std::error::Error + 'static)) -> bool {
    let is_graceful = |it: &h2::Error| it.is_go_away() && it.is_remote() && it.reason() == Some(h2::Reason::NO_ERROR);
    cause.downcast_ref().is_some_and(is_graceful) || cause.downcast_ref().is_some_and(hyper::Error::is_canceled)
}

/// The innermost cause says "connection refused" where the status itself says "transport error".
fn describe_transport(status: &Status) -> String {
    match causes(status).last() {
        Some(cause) => format!("the connection failed: {cause}"),
        None if status.message().is_empty() => status.code().description().to_owned(),
        None => status.message().to_owned(),
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let bounds = error.offsets.into_iter().flat_map(|offsets| [("start", offsets.start), ("end", offsets.end)]);
        let metadata: HashMap<_, _> = bounds.map(|(name, offset)| (name.to_owned(), offset.to_string())).collect();
        let mut details = ErrorDetails::with_error_info(error.code.name(), DOMAIN, metadata);
        if error.retry_after.is_some() {
            details.set_retry_info(error.retry_after);
        }
        Self::with_error_details(error.code.grpc_code(), error.message, details)
    }
}

impl From<Error> for v1::Error {
    fn from(error: Error) -> Self {
        Self { code: error.code.name().to_owned(), message: error.message }
    }
}

impl From<v1::Error> for Error {
    fn from(error: v1::Error) -> Self {
        Self::new(ErrorCode::from_name(&error.code).unwrap_or(ErrorCode::Internal), error.message)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[test]
    fn every_error_survives_a_grpc_hop() {
        let ranged = Error::offset_out_of_range(Offset(9), Offset(2)..Offset(5));
        for error in ErrorCode::ALL.iter().map(|code| Error::new(*code, "why")).chain([ranged, Error::cluster_full()]) {
            assert_eq!(Error::from_write(&error.clone().into()), error);
        }
    }

    #[test]
    fn after_a_change_no_error_invites_a_blind_repeat() {
        for &code in ErrorCode::ALL {
            let expected = if code.is_transient() { ErrorCode::OutcomeUnknown } else { code };
            assert_eq!(Error::new(code, "why").after_change().code, expected);
        }
    }

    #[tokio::test]
    async fn a_write_is_safe_to_repeat_only_if_a_go_away_has_left_it_out() {
        for (last_stream, expected) in [(0, ErrorCode::Unavailable), (1, ErrorCode::OutcomeUnknown)] {
            let (near, mut far) = tokio::io::duplex(4096);
            let (mut calls, connection) = h2::client::handshake(near).await.unwrap();
            let (answer, _body) = calls.send_request(http::Request::post("http://b/").body(()).unwrap(), true).unwrap();
            tokio::spawn(connection);
            tokio::task::yield_now().await;
            let (settings, go_away) = ([0, 0, 0, 4, 0, 0, 0, 0, 0], [0, 0, 8, 7, 0, 0, 0, 0, 0]);
            far.write_all(&[&settings[..], &go_away, &[0, 0, 0, last_stream], &[0; 4]].concat()).await.unwrap();
            far.shutdown().await.unwrap();
            let status = Status::from_error(answer.await.unwrap_err().into());
            assert_eq!(Error::from_write(&status).code, expected, "{status:?}");
        }
    }

    #[tokio::test]
    async fn a_write_that_a_closed_connection_has_never_taken_is_safe_to_repeat() {
        use hyper_util::rt::{TokioExecutor, TokioIo};

        let (near, _far) = tokio::io::duplex(4096);
        let (mut calls, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(near)).await.unwrap();
        let answer = calls.send_request(http::Request::post("http://b/").body(String::new()).unwrap());
        drop(connection);
        let status = Status::from_error(answer.await.unwrap_err().into());
        assert_eq!(Error::from_write(&status), Error::unavailable("the connection failed: connection closed"));
    }

    #[test]
    fn a_broken_connection_leaves_a_write_in_doubt() {
        let broken = Status::unknown("h2 protocol error");
        assert_eq!(Error::from_write(&broken).code, ErrorCode::OutcomeUnknown);
        assert_eq!(Error::from_read(&broken).code, ErrorCode::Unavailable);
    }
}
