//! The way from the fuzz targets to the readers of a store's files.

use std::path::Path;

use tidelog_env::disk::{Access, Disk};
use tidelog_test_disk::MemoryDisk;

use super::files::{self, ExtentId};
use super::flush::{BLOCK, FLUSH_HEADER_BYTES};
use super::index;
use super::manifest::{self, Manifest};
use super::scan::{self, Expected};

/// Checksums cover an extent's salt. These are those of the fixtures.
const EXTENTS: [ExtentId; 2] =
    [ExtentId { number: 1, salt: 0xc601_7c94_8e27_697b }, ExtentId { number: 2, salt: 0x958b_761d_abe5_f6d0 }];

const INDEX_HEADER_BYTES: usize = 20;
const INDEX_ROW_BYTES: usize = 49;

pub(crate) fn read_as_every_file(bytes: &[u8]) {
    let dir = Path::new("/bookie");
    let disk_with = |name: &str, content: &[u8]| {
        let disk = MemoryDisk::new(0);
        let file = disk.create_dir(dir).and_then(|()| disk.create(&dir.join(name), Access::Buffered));
        file.and_then(|file| file.write_at(content, 0)).expect("a disk in memory does not fail unasked");
        disk
    };

    let mut content = bytes.to_vec();
    seal(&mut content, &[], 0, bytes.len());
    drop(Manifest::load(&disk_with(manifest::FILE, &content), dir));

    let (mut content, salt) = (bytes.to_vec(), EXTENTS[0].salt.to_le_bytes());
    let rows = bytes.get(4..).and_then(<[u8]>::first_chunk).map_or(0, |rows| u32::from_le_bytes(*rows) as usize);
    seal(&mut content, &salt, 0, INDEX_HEADER_BYTES);
    seal(&mut content, &salt, INDEX_HEADER_BYTES, rows * INDEX_ROW_BYTES + 4);
    let disk = disk_with(&EXTENTS[0].index_name(), &content);
    if let Ok(Some(summary)) = index::load(&disk, dir, EXTENTS[0]) {
        drop(index::read_slots(&disk, dir, EXTENTS[0], summary.layout, 0..2));
    }

    for extent in EXTENTS {
        let mut content = bytes.to_vec();
        content.resize(bytes.len().next_multiple_of(BLOCK as usize), 0);
        seal(&mut content, &[extent.salt.to_le_bytes(), [0; 8]].concat(), 0, FLUSH_HEADER_BYTES as usize);
        let disk = disk_with(&extent.file_name(), &content);
        drop(scan::scan(&disk, dir, extent, Expected::closed_at(content.len() as u64)));
    }
}

/// Makes the checksum right that ends a part of `content`, if all of the part is there.
fn seal(content: &mut [u8], seed: &[u8], start: usize, size_bytes: usize) {
    if let Some((covered, sum)) = content.get_mut(start..start + size_bytes).and_then(<[u8]>::split_last_chunk_mut) {
        *sum = files::checksum(&[seed, covered]).to_le_bytes();
    }
}
