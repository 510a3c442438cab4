//! Bodies that no compression shrinks, and that a reader can check without having seen them.
//!
//! A body is its number, then the microsecond at which it was due, then the bytes that its number picks from a pool.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};

const HEADER_BYTES: usize = 16;

/// A prime, so that bodies of any size go through all of it before one repeats. It is more than any batch holds.
const POOL_BYTES: usize = 2_097_169;

#[derive(Clone)]
pub(crate) struct Bodies {
    body_bytes: usize,
    pool: Arc<[u8]>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) number: u64,
    pub(crate) due: Duration,
}

impl Bodies {
    pub(crate) fn new(body_bytes: usize) -> Self {
        let mut pool = vec![0; POOL_BYTES + body_bytes];
        StdRng::seed_from_u64(0).fill_bytes(&mut pool);
        Self { body_bytes, pool: pool.into() }
    }

    pub(crate) fn make(&self, numbers: Range<u64>, due: Duration) -> Vec<Bytes> {
        let mut bodies = BytesMut::with_capacity((numbers.end - numbers.start) as usize * self.body_bytes);
        let make = |number| {
            bodies.put_u64(number);
            bodies.put_u64(due.as_micros() as u64);
            bodies.put_slice(self.filling(number));
            bodies.split().freeze()
        };
        numbers.map(make).collect()
    }

    /// Fails unless `body` is one that [`Bodies::make`] makes.
    pub(crate) fn check(&self, mut body: &[u8]) -> anyhow::Result<Header> {
        ensure!(body.len() == self.body_bytes, "a body has {} bytes in place of {}", body.len(), self.body_bytes);
        let (number, due) = (body.get_u64(), Duration::from_micros(body.get_u64()));
        ensure!(body == self.filling(number), "the body of message {number} has changed");
        Ok(Header { number, due })
    }

    fn filling(&self, number: u64) -> &[u8] {
        let start = (number as usize).wrapping_mul(self.body_bytes) % POOL_BYTES;
        &self.pool[start..start + self.body_bytes - HEADER_BYTES]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_tells_its_number_and_any_change_is_noticed() {
        let (bodies, due) = (Bodies::new(100), Duration::from_millis(3));
        let mut body = bodies.make(7..9, due)[1].to_vec();
        assert_eq!(bodies.check(&body).unwrap(), Header { number: 8, due });
        assert!(bodies.check(&body[..99]).is_err());
        body[99] ^= 1;
        assert!(bodies.check(&body).is_err());
    }
}
