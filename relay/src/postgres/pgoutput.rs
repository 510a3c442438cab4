//! What the relay needs from the stream of `pgoutput`, in version 1 of its protocol.
//!
//! That version sends committed transactions only, each whole and in order of commit. The publication has one column,
//! so an insert is just a stamp, or in version 1 of the relay's tables an id. Numbers are big-endian:
//!
//! ```text
//! 'k' position:8 time:8 wants_reply:1                    a keep-alive
//! 'w' start:8 end:8 time:8, and then one of
//!     'B' commit:8 time:8 xid:4                          begin
//!     'I' table:4 'N' columns:2 't' length:4 text:length insert
//!     'C' flags:1 commit:8 end:8 time:8                  commit
//! ```

use bytes::Buf;
use tokio_postgres::types::PgLsn;

use crate::{Error, Result};

/// How the stream names a row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RowName {
    Stamp(String),
    Id(i64),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// Between transactions, it means that all which committed before `position` have been sent.
    KeepAlive {
        position: PgLsn,
        wants_reply: bool,
    },
    Begin {
        xid: u32,
        commit: PgLsn,
    },
    Insert(RowName),
    Commit {
        end: PgLsn,
    },
    /// Descriptions of tables and types, and whatever is about another table.
    Other,
}

/// Reads one piece of the stream, for the table with this `oid`.
pub(crate) fn decode(data: &[u8], oid: u32) -> Result<Change> {
    change(data, oid).ok_or_else(|| Error::Outage("the replication stream has a malformed message".into()))
}

fn change(data: &[u8], oid: u32) -> Option<Change> {
    let position = |bytes: &[u8], at: usize| Some(PgLsn::from(bytes.get(at..)?.try_get_u64().ok()?));
    let (tag, mut body) = match data.split_first()? {
        (b'k', body) => {
            return Some(Change::KeepAlive { position: position(body, 0)?, wants_reply: *body.get(16)? == 1 });
        }
        (b'w', body) => body.get(24..)?.split_first()?,
        _ => return None,
    };
    Some(match tag {
        b'B' => Change::Begin { commit: position(body, 0)?, xid: body.get(16..)?.try_get_u32().ok()? },
        b'C' => Change::Commit { end: position(body, 9)? },
        b'I' if body.try_get_u32().ok()? == oid => {
            let mut value = body.strip_prefix(b"N\0\x01t")?;
            let length = value.try_get_u32().ok()?;
            let text = str::from_utf8(value.get(..length as usize)?).ok()?;
            Change::Insert(text.parse().map_or_else(|_| RowName::Stamp(text.to_owned()), RowName::Id))
        }
        _ => Change::Other,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_read_whole_or_refused() {
        let logged = |parts: &[&[u8]]| [b"w", &[0; 24][..], &parts.concat()].concat();
        let [five, six] = [5u64, 6].map(u64::to_be_bytes);
        let insert = logged(&[b"I\0\0\0\x09N\0\x01t\0\0\0\x02-7"]);
        assert_eq!(decode(&insert, 10).unwrap(), Change::Other);
        for (data, expected) in [
            (insert, Change::Insert(RowName::Id(-7))),
            (logged(&[b"I\0\0\0\x09N\0\x01t\0\0\0\x031-f"]), Change::Insert(RowName::Stamp("1-f".into()))),
            (logged(&[b"B", &five, &six, &[0, 0, 1, 0]]), Change::Begin { xid: 256, commit: 5.into() }),
            (logged(&[b"C\0", &five, &six]), Change::Commit { end: 6.into() }),
            ([b"k", &five[..], &six, &[1]].concat(), Change::KeepAlive { position: 5.into(), wants_reply: true }),
        ] {
            assert_eq!(decode(&data, 9).unwrap(), expected);
            assert!((0..data.len()).all(|length| decode(&data[..length], 9).is_err()));
        }
    }
}
