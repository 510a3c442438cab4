//! How much of the disk is left, and who may use it.
//!
//! As free space falls, writers are refused in this order, so that the last ones can always win space back:
//!
//! | free space, in extents | refused |
//! |---|---|
//! | under 3, and until it is back at 3.5 | messages and repair: the bookie is read-only |
//! | under 1.5 | state logs and recovery's copies |
//! | under 0.25 | moves of live entries |
//! | none | fences |

/// How far into the reserve a write may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Claim {
    Ordinary,
    Reserve,
    Move,
}

#[derive(Debug)]
pub(super) struct Space {
    extent_bytes: u64,
    /// Spare extents count as free.
    free_bytes: u64,
    writable: bool,
}

impl Space {
    pub(super) fn new(extent_bytes: u64) -> Self {
        Self { extent_bytes, free_bytes: 0, writable: true }
    }

    pub(super) fn set_free(&mut self, free_bytes: u64) {
        let margin = if self.writable { 0 } else { self.extent_bytes / 2 };
        self.free_bytes = free_bytes;
        self.writable = free_bytes > self.floor(Claim::Ordinary) + margin;
    }

    pub(super) fn consume(&mut self, size_bytes: u64) {
        self.set_free(self.free_bytes.saturating_sub(size_bytes));
    }

    pub(super) fn is_writable(&self) -> bool {
        self.writable
    }

    /// What ordinary writes can still use.
    pub(super) fn usable_bytes(&self) -> u64 {
        self.free_bytes.saturating_sub(self.floor(Claim::Ordinary))
    }

    /// Whether it is worth moving a good deal to win a little.
    pub(super) fn is_tight(&self) -> bool {
        self.usable_bytes() < 2 * self.extent_bytes
    }

    /// Whether one more spare extent leaves room enough.
    pub(super) fn affords_spare(&self, spares: usize) -> bool {
        self.usable_bytes() > (spares as u64 + 2) * self.extent_bytes
    }

    /// Whether `size_bytes` may be written after `staged_bytes`.
    pub(super) fn admits(&self, claim: Claim, staged_bytes: u64, size_bytes: u64) -> bool {
        let left = self.free_bytes.saturating_sub(staged_bytes);
        (self.writable || claim != Claim::Ordinary) && left > self.floor(claim).max(size_bytes)
    }

    fn floor(&self, claim: Claim) -> u64 {
        match claim {
            Claim::Ordinary => self.extent_bytes * 3,
            Claim::Reserve => self.extent_bytes * 3 / 2,
            Claim::Move => self.extent_bytes / 4,
        }
    }
}
