//! Buffers that direct I/O accepts.

use std::ops::{Deref, DerefMut};

/// The alignment of direct I/O, and the most that a torn write may disturb around itself.
pub const BLOCK_BYTES: usize = 4096;

/// A buffer whose address and length are multiples of [`BLOCK_BYTES`].
pub struct AlignedBuf {
    storage: Vec<u8>,
    start: usize,
    len: usize,
}

impl AlignedBuf {
    /// At least `size_bytes` of zeros.
    pub fn zeroed(size_bytes: usize) -> Self {
        let len = size_bytes.next_multiple_of(BLOCK_BYTES);
        let storage = vec![0; len + BLOCK_BYTES];
        let start = storage.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
        Self { storage, start, len }
    }
}

impl Deref for AlignedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.start..self.start + self.len]
    }
}

impl DerefMut for AlignedBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..self.start + self.len]
    }
}

impl AsRef<[u8]> for AlignedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
