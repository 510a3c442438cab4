//! How a call is made that any broker answers: one about topics, groups, subscriptions, transactions, tokens or nodes.

use std::time::Duration;

use tidelog_proto::{Error, ErrorCode, Result};

/// These answers may need a round trip inside the cluster, so a broker gets longer before another is asked.
pub(crate) const LONG_HEAD_START: Duration = Duration::from_millis(500);

/// Sends `$request` to `$method` of `$service`, and awaits the answer. The second argument says when the call may be
/// made again: a `read` always, a `write` only if it certainly did nothing, and a `repeatable_write` also in doubt.
macro_rules! call {
    ($client:expr, read, $($call:tt)*) => {
        call!(@send $client, read($crate::call::LONG_HEAD_START), $($call)*)
    };
    ($client:expr, write, $($call:tt)*) => {
        call!(@send $client, write(false), $($call)*)
    };
    ($client:expr, repeatable_write, $($call:tt)*) => {
        call!(@send $client, write(true), $($call)*)
    };
    (@send $client:expr, $kind:ident($how:expr), $service:ident.$method:ident($request:expr)) => {{
        let request = &$request;
        $client.brokers.$kind($how, |broker| async move { broker.$service().$method(request.clone()).await }).await
    }};
}

pub(crate) use call;

/// The part of an answer that it must have.
pub(crate) fn present<T>(part: Option<T>) -> Result<T> {
    part.ok_or_else(|| Error::new(ErrorCode::Internal, "the broker's answer is empty"))
}
