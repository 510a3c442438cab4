//! How much of the disk is left, and who may use it.
//!
//! As free space falls, writers are refused in this order, so that the last ones can always win space back:
//!
//! | free space, in extents | refused |
//! |---|---|
//! | under 4, and until it is back at 4.5 | messages and repair: the bookie is read-only |
//! | under 2 | dead letters and carriers, which let the segments that they come from go |
//! | under 1 | state logs, queue logs and recovery's copies |
//! | under 0.125 | moves of live entries |
//! | none | fences |
//!
//! However large an entry is, it takes nothing of what is kept for the rows below its own.

/// How far into the reserve a write may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Claim {
    Ordinary,
    Freeing,
    State,
    Move,
}

#[derive(Debug)]
pub(super) struct Space {
    extent_bytes: u64,
    /// Spare extents count as free.
    free_bytes: u64,
    /// The part of that which an object store under the same disk limit leaves to ordinary writes.
    unshared_bytes: u64,
    /// What the move that is under way still has to write. Only a move that ends wins anything.
    pledged_bytes: u64,
    writable: bool,
}

impl Space {
    pub(super) fn new(extent_bytes: u64) -> Self {
        Self { extent_bytes, free_bytes: 0, unshared_bytes: 0, pledged_bytes: 0, writable: true }
    }

    pub(super) fn set_free(&mut self, free_bytes: u64, unshared_bytes: u64) {
        let margin = if self.writable { 0 } else { self.extent_bytes / 2 };
        (self.free_bytes, self.unshared_bytes) = (free_bytes, unshared_bytes.min(free_bytes));
        self.writable = self.unshared_bytes > self.floor(Claim::Ordinary) + margin;
    }

    /// Counts a write, of which an object store under the same limit will need `shared_bytes` again.
    pub(super) fn consume(&mut self, size_bytes: u64, shared_bytes: u64) {
        let unshared_bytes = self.unshared_bytes.saturating_sub(size_bytes + shared_bytes);
        self.set_free(self.free_bytes.saturating_sub(size_bytes), unshared_bytes);
    }

    pub(super) fn is_writable(&self) -> bool {
        self.writable
    }

    /// What ordinary writes can still use.
    pub(super) fn usable_bytes(&self) -> u64 {
        self.unshared_bytes.saturating_sub(self.floor(Claim::Ordinary))
    }

    /// What is kept for state logs and queue logs alone.
    pub(super) fn reserve_bytes(&self) -> u64 {
        self.floor(Claim::Freeing) - self.floor(Claim::State)
    }

    /// Whether it is worth moving a good deal to win a little.
    pub(super) fn is_tight(&self) -> bool {
        self.usable_bytes() < 2 * self.extent_bytes
    }

    /// Whether one more spare extent leaves room enough.
    pub(super) fn affords_spare(&self, spares: usize) -> bool {
        self.usable_bytes() > (spares as u64 + 2) * self.extent_bytes
    }

    /// Whether a move of `size_bytes` could be finished.
    pub(super) fn affords_move(&self, size_bytes: u64) -> bool {
        self.free_bytes > self.floor(Claim::Move) + size_bytes
    }

    /// Keeps so much for a move, whatever else is written meanwhile.
    pub(super) fn pledge(&mut self, size_bytes: u64) {
        self.pledged_bytes = size_bytes;
    }

    /// Whether `size_bytes` may be written after `staged_bytes`.
    pub(super) fn admits(&self, claim: Claim, staged_bytes: u64, size_bytes: u64) -> bool {
        let leaves = |kept_bytes: u64| self.free_bytes > kept_bytes + staged_bytes + size_bytes;
        match claim {
            // The last entry may reach an extent past the line. Otherwise the bookie would never turn read-only.
            Claim::Ordinary => {
                let left_bytes = self.usable_bytes().saturating_sub(staged_bytes);
                self.writable && left_bytes > 0 && size_bytes <= left_bytes + self.extent_bytes
            }
            Claim::Freeing | Claim::State => {
                leaves(self.floor(claim).max(self.floor(Claim::Move) + self.pledged_bytes))
            }
            Claim::Move => leaves(0),
        }
    }

    fn floor(&self, claim: Claim) -> u64 {
        match claim {
            Claim::Ordinary => self.extent_bytes * 4,
            Claim::Freeing => self.extent_bytes * 2,
            Claim::State => self.extent_bytes,
            Claim::Move => self.extent_bytes / 8,
        }
    }
}
