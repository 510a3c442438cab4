//! Reads the whole body of an HTTP request, in bounded memory.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, EXPECT};
use tidelog_proto::{Error, Result};

use crate::{Pace, Room, Uploads, read_chunk};

/// How long the rest of a refused body is read and thrown away.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

/// The whole body if it is within `limit_bytes`, and the room that it takes. It gives up with the error of `stop`.
pub async fn read_body(
    uploads: &Uploads,
    (headers, body): (&HeaderMap, Body),
    limit_bytes: usize,
    stop: impl Future<Output = Error>,
) -> Result<(Bytes, Room)> {
    let announced_bytes = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    let room = match admit(uploads, headers, announced_bytes, limit_bytes).await {
        Ok(room) => room,
        Err(error) => {
            leave_unread(headers, body);
            return Err(error);
        }
    };
    let mut body = body.into_data_stream();
    let collected = tokio::select! {
        biased;
        error = stop => Err(error),
        collected = collect(uploads, &mut body, room, announced_bytes, limit_bytes) => collected,
    };
    collected.inspect_err(|_| discard(body))
}

/// Gives up on a request before any of its body has been read.
pub fn leave_unread(headers: &HeaderMap, body: Body) {
    // A client that expects to be asked for the body has none on its way.
    if !headers.contains_key(EXPECT) {
        discard(body.into_data_stream());
    }
}

async fn admit(uploads: &Uploads, headers: &HeaderMap, announced_bytes: usize, limit_bytes: usize) -> Result<Room> {
    if headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(Error::invalid("a request must not be compressed; send it without Content-Encoding"));
    }
    if announced_bytes > limit_bytes {
        return Err(Error::request_too_large(limit_bytes));
    }
    uploads.room(announced_bytes).await
}

async fn collect(
    uploads: &Uploads,
    body: &mut BodyDataStream,
    mut room: Room,
    announced_bytes: usize,
    limit_bytes: usize,
) -> Result<(Bytes, Room)> {
    let (mut collected, mut pace) = (BytesMut::with_capacity(announced_bytes), Pace::start());
    while let Some(chunk) = pace.read(body).await? {
        let size_bytes = collected.len() + chunk.len();
        if size_bytes > limit_bytes {
            return Err(Error::request_too_large(limit_bytes));
        }
        uploads.grow(&mut room, size_bytes).await?;
        collected.extend_from_slice(&chunk);
    }
    Ok((collected.freeze(), room))
}

/// Most clients read no answer before they have sent everything. Closing on them would turn an error into a broken pipe.
fn discard(mut body: BodyDataStream) {
    // The task ends with the connection, since the body does.
    let discarding = async move { while let Ok(Some(_)) = read_chunk(&mut body).await {} };
    tokio::spawn(tokio::time::timeout(DISCARD_TIMEOUT, discarding));
}
