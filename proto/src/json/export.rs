//! A message as a line of a file, from which it can be published again exactly.
//!
//! The line is the message as REST shows it, except that its headers come in their stored order. A JSON object cannot
//! say that a name returns after another, as in `a, b, a`, so such a message also lists the names in `header_order`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::publish::read_content;
use super::read::Json;
use super::write::{HeaderOrder, MessageJson};
use crate::{Error, Header, Message, Result, StoredMessage, limits};

/// The longest line: an escape such as `\u0000` takes six bytes, and a header's name may be written twice. A message that
/// comes with its decoded form is far smaller.
pub const EXPORTED_BYTES: usize = 12 * limits::MESSAGE_BYTES + (1 << 20);

/// The line for a message that was read.
pub fn exported(stored: &StoredMessage) -> impl Serialize + '_ {
    MessageJson(stored, HeaderOrder::AsStored)
}

/// The message on a line, and the partition that it was read from if the line tells.
pub fn parse_exported(line: &Bytes) -> Result<(Message, Option<u32>)> {
    #[rustfmt::skip]
    let [
        key, key_base64, body, body_base64, headers, id, priority, timestamp, header_order, deliver_at, expires_at,
        partition, _offset, _decoded,
    ] = Json::document(line)?.unwrap_or(Json("{}")).fields([
        "key", "key_base64", "body", "body_base64", "headers", "id", "priority", "timestamp", "header_order",
        "deliver_at", "expires_at", "partition", "offset", "decoded",
    ])?;
    let mut message = read_content(line, [key, key_base64, body, body_base64, headers, id, priority, timestamp])?;
    header_order.read(|names| reorder(&mut message.headers, &Vec::deserialize(names)?))?;
    message.deliver_at = deliver_at.read(|time| time.text()?.parse())?.or(message.deliver_at);
    message.expires_at = expires_at.read(|time| time.text()?.parse())?.or(message.expires_at);
    Ok((message, partition.read(Json::count)?))
}

/// The values of one name keep their order.
fn reorder(headers: &mut [Header], names: &[String]) -> Result<()> {
    let mismatch = || Error::invalid("it must have one name for each value in `headers`");
    if names.len() != headers.len() {
        return Err(mismatch());
    }
    for (place, name) in names.iter().enumerate() {
        let distance = headers[place..].iter().position(|header| header.name == *name).ok_or_else(mismatch)?;
        headers[place..=place + distance].rotate_right(1);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{Offset, Timestamp};

    fn any_bytes() -> impl Strategy<Value = Option<Bytes>> {
        prop::option::of(prop_oneof![any::<String>().prop_map(Bytes::from), any::<Vec<u8>>().prop_map(Bytes::from)])
    }

    #[test]
    fn an_order_that_does_not_fit_the_headers_is_refused() {
        for order in [r#"["a"]"#, r#"["a", "a"]"#, r#"["a", "b", "c"]"#] {
            let line = format!(r#"{{"body": "", "headers": {{"a": "1", "b": "2"}}, "header_order": {order}}}"#);
            assert!(parse_exported(&line.into()).unwrap_err().message.contains("`header_order`"), "{order}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_exported_message_reads_back_exactly(
            (key, body) in (any_bytes(), any_bytes()),
            headers in prop::collection::vec(("[a\"é]?", any_bytes()), 0..6),
            (id, priority) in (prop::option::of(".{1,9}"), prop::option::of(0..=limits::PRIORITY)),
            times in prop::array::uniform3(prop::option::of((0..=Timestamp::MAX.0).prop_map(Timestamp))),
        ) {
            let headers = headers.into_iter().map(|(name, value)| Header { name, value }).collect();
            let [timestamp, deliver_at, expires_at] = times;
            let message = Message { key, body, headers, timestamp, id, priority, deliver_at, expires_at };
            let stored = StoredMessage { partition: 3, offset: Offset(7), message };
            let line = serde_json::to_vec(&exported(&stored)).unwrap();
            prop_assert_eq!(parse_exported(&line.into()).unwrap(), (stored.message, Some(3)));
        }
    }
}
