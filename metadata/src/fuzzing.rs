//! The way from the fuzz targets to this crate's parsers.

use std::path::Path;

use futures::FutureExt;
use object_store::ObjectStoreExt;
use prost::Message;
use tidelog_env::disk::{BLOCK_BYTES, Disk, replace_file};
use tidelog_node::bucket::{Bucket, MemoryBucket};
use tidelog_proto::{ClaimId, Epoch, LogKind, Offset, PartitionId, SegmentId};
use tidelog_test_disk::MemoryDisk;

use crate::store::{self, frame};
use crate::wire::pb;
use crate::{Command, Manifest, Marker, Object, ObjectName, Seal, Segment, Snapshot};

/// The Raft log, vote and snapshot, the bucket's marker, snapshots and manifests, the names of objects, and commands.
pub fn stored(bytes: &[u8]) {
    for content in [bytes.to_vec(), sealed(bytes)] {
        for name in ["log", "vote", "snapshot"] {
            let (disk, dir) = (MemoryDisk::new(0), Path::new("/metadata"));
            let written = disk.create_dir(dir).and_then(|()| replace_file(&disk, dir, name, &content));
            written.expect("a disk in memory does not fail unasked");
            drop(store::open(&disk, dir, true));
        }
        read_from_bucket(content).now_or_never().expect("a bucket in memory answers at once");
    }
    drop(pb::Command::decode(bytes).map(Command::try_from));
    _ = str::from_utf8(bytes).map(|path| ObjectName::parse(&path.into()));
}

async fn read_from_bucket(content: Vec<u8>) {
    let bucket = MemoryBucket::default();
    for path in ["cluster", "snapshots/0000-0000000000000001"] {
        bucket.objects().put(&path.into(), content.clone().into()).await.expect("a bucket in memory does not fail");
    }
    drop((Marker::read(&bucket).await, Snapshot::newest(&bucket).await));

    // The record of the fixture.
    let id = SegmentId { partition: PartitionId(4), log: LogKind::Messages, number: 130 };
    let seal = Some(Seal { next_offset: Offset(1_310), ..Seal::default() });
    let object = Some(Object { claim: ClaimId(3), manifest: Some(Manifest::default()), ..Object::default() });
    let manifest = Segment { id, epoch: Epoch(2), ensemble: Vec::new(), seal, sealed_at: None, object };
    drop(Manifest::decode(&bucket, &manifest, &content));
}

/// The same frames with their checksums made right. In the log, zeros fill each frame's last block.
fn sealed(bytes: &[u8]) -> Vec<u8> {
    let mut sealed = Vec::new();
    while let Some((header, rest)) = bytes.get(sealed.len()..).and_then(<[u8]>::split_first_chunk::<12>) {
        let [version, length, _] = std::array::from_fn(|field| u32::from_le_bytes(header.as_chunks().0[field]));
        match version {
            0 => sealed.resize((sealed.len() + 1).next_multiple_of(BLOCK_BYTES), 0),
            _ => frame::put_as(version, &mut sealed, rest.get(..length as usize).unwrap_or(rest)),
        }
    }
    sealed
}
