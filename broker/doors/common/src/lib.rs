//! What the broker's doors share in reading requests.

mod body;
mod uploads;

use http::HeaderMap;
use tidelog_proto::Header;
use tidelog_proto::trace::{TRACEPARENT, TRACESTATE, TraceParent};

pub use self::body::{leave_unread, read_body};
pub use self::uploads::{Pace, Room, Uploads, read_chunk};

/// What the messages of an HTTP request inherit from it, unless they name a span of their own.
pub fn trace_headers(request: &HeaderMap) -> Vec<Header> {
    /// What the standard asks to be passed on.
    const STATE_BYTES: usize = 512;

    let parent = request.get(TRACEPARENT).filter(|parent| TraceParent::parse(parent.as_bytes()).is_some());
    let state = parent.and(request.get(TRACESTATE)).filter(|state| state.len() <= STATE_BYTES);
    let headers = [(TRACEPARENT, parent), (TRACESTATE, state)].into_iter().filter_map(|(name, value)| {
        Some(Header { name: name.to_owned(), value: Some(value?.as_bytes().to_vec().into()) })
    });
    headers.collect()
}
