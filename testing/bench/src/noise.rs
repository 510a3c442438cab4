//! Bodies that no compression shrinks, and that cost nothing to make.

use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};
use tidelog_client::Bytes;

/// A prime, so that a body repeats only long after any batch is full.
const POOL_BYTES: usize = 2_097_169;

#[derive(Clone)]
pub(crate) struct Noise {
    pool: Bytes,
    body_bytes: usize,
    start: usize,
}

impl Noise {
    pub(crate) fn new(body_bytes: usize) -> Self {
        let mut pool = vec![0; POOL_BYTES + body_bytes];
        StdRng::seed_from_u64(1).fill_bytes(&mut pool);
        Self { pool: pool.into(), body_bytes, start: 0 }
    }

    pub(crate) fn next_body(&mut self) -> Bytes {
        self.start = (self.start + self.body_bytes) % POOL_BYTES;
        self.pool.slice(self.start..self.start + self.body_bytes)
    }
}
