//! The manifest: which extents must exist, and all that has to outlive any one of them.
//!
//! It is replaced atomically at each start, when an extent is opened, and before one is removed. So a missing extent is
//! noticed, and only the fence records of the open extent are still needed.
//!
//! ```text
//! format version      u8   1
//! magic               "tlm"
//! generation          u64  of the flushes past the open extent's end
//! open extent's size  u64  zero if the last extent is closed
//! records are lost    u8   1 until epochs have been reloaded
//! extents             u32 count; number u64, salt u64, flushed end u64
//! fences              u32 count; partition u64, epoch u64
//! deleted partitions  u32 count; first u64, last u64
//! segments in doubt   u32 count; partition u64, log kind u8, number u64
//! checksum            u32  CRC-32C of all the above
//! ```

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use bytes::{Buf, BufMut};
use tidelog_env::disk::{self, Disk};
use tidelog_proto::{Epoch, PartitionId, SegmentId};

use super::StoreError;
use super::fences::Fences;
use super::files::{self, ExtentId};
use super::index::{get_segment, put_segment};

pub(super) const FILE: &str = "manifest";
const VERSION: u8 = 1;
const MAGIC: &[u8] = b"tlm";

/// What lost records may have covered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Doubt {
    /// Any segment and any fence, until metadata has been asked.
    pub everything: bool,
    pub segments: BTreeSet<SegmentId>,
}

impl Doubt {
    pub(super) fn covers(&self, segment: SegmentId) -> bool {
        self.everything || self.segments.contains(&segment)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Manifest {
    pub generation: u64,
    /// Oldest first, each with how far it is flushed.
    pub extents: Vec<(ExtentId, u64)>,
    /// The size of the last extent, if it is still written to.
    pub open_bytes: Option<u64>,
    pub fences: Fences,
    pub doubt: Doubt,
}

impl Manifest {
    /// `None` if it is missing or damaged.
    pub(super) fn load(disk: &dyn Disk, dir: &Path) -> Result<Option<Self>, StoreError> {
        let bytes = files::if_present(disk::read_file(disk, &dir.join(FILE)))?.unwrap_or_default();
        let Some([version, fields @ ..]) = files::verified(&[], &bytes) else { return Ok(None) };
        StoreError::check_version(FILE, *version, VERSION)?;
        Ok(fields.strip_prefix(MAGIC).and_then(|mut fields| Self::parse(&mut fields)))
    }

    fn parse(fields: &mut &[u8]) -> Option<Self> {
        let (generation, open_bytes, everything) = (number(fields)?, number(fields)?, fields.try_get_u8().ok()? != 0);
        let extents =
            list(fields, |item| Some((ExtentId { number: number(item)?, salt: number(item)? }, number(item)?)))?;
        let fences = Fences {
            epochs: list(fields, |item| Some((PartitionId(number(item)?), Epoch(number(item)?))))?,
            deleted: list(fields, |item| Some(PartitionId(number(item)?)..=PartitionId(number(item)?)))?,
        };
        let doubt = Doubt { everything, segments: list(fields, get_segment)? };
        Some(Self { generation, extents, open_bytes: Some(open_bytes).filter(|bytes| *bytes > 0), fences, doubt })
    }

    pub(super) fn save(&self, disk: &dyn Disk, dir: &Path) -> io::Result<()> {
        let mut bytes = vec![VERSION];
        bytes.put_slice(MAGIC);
        bytes.put_u64_le(self.generation);
        bytes.put_u64_le(self.open_bytes.unwrap_or(0));
        bytes.put_u8(self.doubt.everything.into());
        put_list(&mut bytes, self.extents.iter().map(|(id, end)| [id.number, id.salt, *end]));
        put_list(&mut bytes, self.fences.epochs.iter().map(|(partition, epoch)| [partition.0, epoch.0]));
        put_list(&mut bytes, self.fences.deleted.iter().map(|range| [range.start().0, range.end().0]));
        bytes.put_u32_le(self.doubt.segments.len() as u32);
        self.doubt.segments.iter().for_each(|segment| put_segment(&mut bytes, *segment));
        files::append_checksum(&[], &mut bytes, 0);
        disk::replace_file(disk, dir, FILE, &bytes)
    }
}

fn number(fields: &mut &[u8]) -> Option<u64> {
    fields.try_get_u64_le().ok()
}

fn list<T, C: FromIterator<T>>(fields: &mut &[u8], item: impl Fn(&mut &[u8]) -> Option<T>) -> Option<C> {
    (0..fields.try_get_u32_le().ok()?).map(|_| item(fields)).collect()
}

fn put_list<const N: usize>(bytes: &mut Vec<u8>, items: impl ExactSizeIterator<Item = [u64; N]>) {
    bytes.put_u32_le(items.len() as u32);
    items.flatten().for_each(|number| bytes.put_u64_le(number));
}
