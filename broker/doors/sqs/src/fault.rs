//! Errors as AWS gives them. An SDK picks its exception by the code, and tries again by the status or a few known codes.

use std::fmt::Display;

use http::StatusCode;
use tidelog_proto::{Error, ErrorCode};

pub(crate) type Faulty<T> = Result<T, Fault>;

/// How much of a caller's own text an error repeats.
const SHOWN_BYTES: usize = 512;

macro_rules! codes {
    ($($code:ident $(as $query_name:literal)?: $status:literal,)*) => {
        /// Named as in the JSON protocol.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Code {
            $($code,)*
        }

        impl Code {
            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$code => stringify!($code),)* }
            }

            /// As in the query protocol, which is also what SDKs show.
            pub(crate) fn query_name(self) -> &'static str {
                match self { $(Self::$code => [$($query_name,)? stringify!($code)][0],)* }
            }

            pub(crate) fn status(self) -> StatusCode {
                StatusCode::from_u16(match self { $(Self::$code => $status,)* }).expect("each is a status")
            }
        }
    };
}

codes! {
    UnknownOperationException: 404,
    InvalidAction: 400,
    SerializationException as "MalformedInput": 400,
    MissingRequiredParameterException as "MissingParameter": 400,
    InvalidParameterValueException as "InvalidParameterValue": 400,
    InvalidAttributeName: 400,
    InvalidAttributeValue: 400,
    InvalidMessageContents: 400,
    UnsupportedOperation as "AWS.SimpleQueueService.UnsupportedOperation": 400,
    QueueDoesNotExist as "AWS.SimpleQueueService.NonExistentQueue": 400,
    QueueNameExists as "QueueAlreadyExists": 400,
    PurgeQueueInProgress as "AWS.SimpleQueueService.PurgeQueueInProgress": 403,
    ReceiptHandleIsInvalid: 404,
    ResourceNotFoundException: 404,
    EmptyBatchRequest as "AWS.SimpleQueueService.EmptyBatchRequest": 400,
    TooManyEntriesInBatchRequest as "AWS.SimpleQueueService.TooManyEntriesInBatchRequest": 400,
    BatchRequestTooLong as "AWS.SimpleQueueService.BatchRequestTooLong": 400,
    InvalidBatchEntryId as "AWS.SimpleQueueService.InvalidBatchEntryId": 400,
    BatchEntryIdsNotDistinct as "AWS.SimpleQueueService.BatchEntryIdsNotDistinct": 400,
    MissingAuthenticationToken: 403,
    IncompleteSignature: 400,
    InvalidClientTokenId: 403,
    SignatureDoesNotMatch: 403,
    AccessDeniedException as "AccessDenied": 403,
    OverLimit: 403,
    RequestThrottled: 403,
    InternalFailure: 500,
    ServiceUnavailable: 503,
}

impl Code {
    pub(crate) fn saying(self, message: impl Into<String>) -> Fault {
        Fault { code: self, message: message.into() }
    }

    /// Whether the request itself is wrong, so that sending it again is of no use.
    pub(crate) fn is_senders(self) -> bool {
        self.status().is_client_error() && !matches!(self, Self::OverLimit | Self::RequestThrottled)
    }
}

/// A request, or one entry of a batch, that has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    pub(crate) code: Code,
    pub(crate) message: String,
}

impl Fault {
    pub(crate) fn missing(parameter: &str) -> Self {
        Code::MissingRequiredParameterException.saying(format!("The request must contain the parameter {parameter}."))
    }

    pub(crate) fn invalid_action(action: &str) -> Self {
        Code::InvalidAction.saying(format!("The action {} is not valid for this endpoint.", shown(action)))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Code::InvalidParameterValueException.saying(message)
    }

    pub(crate) fn invalid_value(parameter: &str, value: impl Display, reason: impl Display) -> Self {
        let value = value.to_string();
        Self::invalid(format!("Value {} for parameter {parameter} is invalid. Reason: {reason}.", shown(&value)))
    }
}

/// A parameter that must be there, and not be empty.
pub(crate) fn required(parameter: &str, value: Option<String>) -> Faulty<String> {
    value.filter(|value| !value.is_empty()).ok_or_else(|| Fault::missing(parameter))
}

pub(crate) fn shown(text: &str) -> &str {
    &text[..text.floor_char_boundary(SHOWN_BYTES)]
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let code = match error.code {
            ErrorCode::TopicNotFound | ErrorCode::SubscriptionNotFound => {
                return Code::QueueDoesNotExist.saying("The specified queue does not exist.");
            }
            ErrorCode::InvalidArgument | ErrorCode::InvalidTimestamp | ErrorCode::TooLarge => {
                Code::InvalidParameterValueException
            }
            ErrorCode::Conflict | ErrorCode::NotEnoughBookies => Code::UnsupportedOperation,
            ErrorCode::Unauthenticated => Code::InvalidClientTokenId,
            ErrorCode::PermissionDenied => Code::AccessDeniedException,
            ErrorCode::SubscriptionFull => Code::OverLimit,
            ErrorCode::Overloaded => Code::RequestThrottled,
            ErrorCode::NotOwner | ErrorCode::Unavailable => Code::ServiceUnavailable,
            _ => Code::InternalFailure,
        };
        code.saying(error.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_passes_by_itself_is_tried_again_by_every_sdk() {
        for code in ErrorCode::ALL.iter().filter(|code| code.is_transient()) {
            let told = Fault::from(Error::new(*code, "")).code;
            assert!(told.status().is_server_error() || told == Code::RequestThrottled, "{code:?}");
            assert!(!told.is_senders(), "{code:?}");
        }
    }
}
