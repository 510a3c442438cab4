//! Buffers that direct I/O accepts.

use std::ops::{Deref, DerefMut, RangeInclusive};

use memmap2::MmapMut;
use parking_lot::Mutex;

/// The alignment of direct I/O, and the most that a torn write may disturb around itself.
pub const BLOCK_BYTES: usize = 4096;

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Buffers of these sizes lie on huge pages. The disk takes a buffer in its physical pieces, and hundreds of small ones
/// cost a third of its throughput. A whole heap of huge pages would treble an idle bookie's memory.
const LARGE_BYTES: RangeInclusive<usize> = (768 << 10)..=(4 << 20);

/// The mappings of large buffers that were dropped, for the next ones.
static SPARES: Mutex<Spares> = Mutex::new(Spares { mappings: Vec::new(), unused: 0 });
const MAX_SPARES: usize = 16;

struct Spares {
    /// The last is taken first.
    mappings: Vec<MmapMut>,
    /// How many of them have not been taken since [`AlignedBuf::release_unused`].
    unused: usize,
}

impl Spares {
    fn take(&mut self) -> Option<MmapMut> {
        let spare = self.mappings.pop();
        self.unused = self.unused.min(self.mappings.len());
        spare
    }

    fn take_unused(&mut self) -> Vec<MmapMut> {
        let unused = self.mappings.drain(..self.unused).collect();
        self.unused = self.mappings.len();
        unused
    }
}

/// A buffer whose address and length are multiples of [`BLOCK_BYTES`].
pub struct AlignedBuf {
    storage: Storage,
    start: usize,
    len: usize,
}

enum Storage {
    Heap(Vec<u8>),
    Mapped(MmapMut),
}

impl AlignedBuf {
    /// At least `size_bytes` of zeros.
    pub fn zeroed(size_bytes: usize) -> Self {
        let mut buffer = Self::to_overwrite(size_bytes);
        if let Storage::Mapped(_) = buffer.storage {
            buffer.fill(0);
        }
        buffer
    }

    /// At least `size_bytes`, which may hold what an earlier buffer did.
    pub fn to_overwrite(size_bytes: usize) -> Self {
        let len = size_bytes.next_multiple_of(BLOCK_BYTES);
        Self::on_huge_pages(len).unwrap_or_else(|| {
            let heap = vec![0; len + BLOCK_BYTES];
            Self { start: first_aligned(&heap, BLOCK_BYTES), storage: Storage::Heap(heap), len }
        })
    }

    /// Gives back the memory that is kept for large buffers, as far as none has needed it since the last call.
    pub fn release_unused() {
        let _unmapped_outside_the_lock = SPARES.lock().take_unused();
    }

    fn on_huge_pages(len: usize) -> Option<Self> {
        if !LARGE_BYTES.contains(&len) {
            return None;
        }
        let spare = SPARES.lock().take();
        let mapping = spare.or_else(map_huge_pages)?;
        Some(Self { start: first_aligned(&mapping, HUGE_PAGE_BYTES), storage: Storage::Mapped(mapping), len })
    }
}

/// Room for the largest buffer. Only the pages that are touched take memory.
fn map_huge_pages() -> Option<MmapMut> {
    let mapping = MmapMut::map_anon(LARGE_BYTES.end() + HUGE_PAGE_BYTES).ok()?;
    // A kernel without huge pages refuses, and gives small ones.
    #[cfg(target_os = "linux")]
    drop(mapping.advise(memmap2::Advice::HugePage));
    Some(mapping)
}

fn first_aligned(bytes: &[u8], alignment: usize) -> usize {
    bytes.as_ptr().addr().wrapping_neg() % alignment
}

impl Drop for AlignedBuf {
    fn drop(&mut self) {
        if let Storage::Mapped(mapping) = std::mem::replace(&mut self.storage, Storage::Heap(Vec::new())) {
            let spares = &mut SPARES.lock().mappings;
            if spares.len() < MAX_SPARES {
                spares.push(mapping);
            }
        }
    }
}

impl Deref for AlignedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all: &[u8] = match &self.storage {
            Storage::Heap(heap) => heap,
            Storage::Mapped(mapping) => mapping,
        };
        &all[self.start..self.start + self.len]
    }
}

impl DerefMut for AlignedBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        let all: &mut [u8] = match &mut self.storage {
            Storage::Heap(heap) => heap,
            Storage::Mapped(mapping) => mapping,
        };
        &mut all[self.start..self.start + self.len]
    }
}

impl AsRef<[u8]> for AlignedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_spares_that_nobody_has_taken_for_a_whole_period_are_released() {
        let mut spares = Spares { mappings: (0..3).map(|_| map_huge_pages().unwrap()).collect(), unused: 0 };
        assert_eq!(spares.take_unused().len(), 0);
        let used = spares.take().unwrap();
        spares.mappings.push(used);
        assert_eq!([(); 3].map(|()| spares.take_unused().len()), [2, 1, 0]);
    }

    #[test]
    fn a_buffer_of_any_size_is_aligned_and_holds_nothing_of_an_earlier_one() {
        let (least, most) = LARGE_BYTES.into_inner();
        for size_bytes in [0, 1, least - BLOCK_BYTES, least, most, least + 1, most, most + 1] {
            let mut buffer = AlignedBuf::zeroed(size_bytes);
            assert_eq!(buffer.len(), size_bytes.next_multiple_of(BLOCK_BYTES));
            assert_eq!(buffer.as_ptr().addr() % BLOCK_BYTES, 0);
            assert!(*buffer == vec![0; buffer.len()], "{size_bytes} bytes");
            buffer.fill(7);
        }
    }
}
