//! The stored form of a partition's log state. Brokers write it, and bookies copy it into objects.
//!
//! ```text
//! 0  format version  u8  1
//! 1  tidelog.state.v1.Checkpoint, in protobuf
//! ```

use bytes::{Buf, BufMut, Bytes};
use prost::Message;

use crate::wire::state::v1::Checkpoint;
use crate::{Error, ErrorCode, Offset, Result, Timestamp};

const VERSION: u8 = 1;

/// A message id that a partition remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecentId {
    /// The id's hash.
    pub hash: [u8; 16],
    /// Its message's offset.
    pub offset: Offset,
    /// When it was accepted.
    pub at: Timestamp,
}

impl RecentId {
    /// What one takes in [`Checkpoint::ids`].
    pub const BYTES: usize = 32;

    /// Adds it to a checkpoint's ids.
    pub fn put(self, ids: &mut Vec<u8>) {
        ids.put_slice(&self.hash);
        ids.put_u64_le(self.offset.0);
        ids.put_i64_le(self.at.0);
    }
}

impl Checkpoint {
    /// The payload of its entry.
    pub fn to_stored(&self) -> Bytes {
        let mut bytes = vec![VERSION];
        self.encode(&mut bytes).expect("a vector grows");
        bytes.into()
    }

    /// Reads the payload of its entry.
    pub fn from_stored(stored: &Bytes) -> Result<Self> {
        let unreadable = |why: String| Error::new(ErrorCode::DataDamaged, format!("a checkpoint is unreadable: {why}"));
        match stored.first() {
            Some(&VERSION) => Self::decode(stored.slice(1..)).map_err(|error| unreadable(error.to_string())),
            Some(other) => Err(unreadable(format!("it has format version {other}, and this release reads {VERSION}"))),
            None => Err(unreadable("it is empty".to_owned())),
        }
    }

    /// Its own ids, oldest first.
    pub fn recent_ids(&self) -> impl Iterator<Item = RecentId> {
        self.ids.chunks_exact(RecentId::BYTES).map(|mut fields| RecentId {
            hash: fields.get_u128_le().to_le_bytes(),
            offset: Offset(fields.get_u64_le()),
            at: Timestamp(fields.get_i64_le()),
        })
    }
}
