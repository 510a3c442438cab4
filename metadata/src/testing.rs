//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// A property test that is the same on every run.
pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
