//! What each fuzz target does with its input. `scripts/fuzz` runs them.
//!
//! A target gives the same bytes to every parser of one layer, so the stored fixtures are seeds as they are. Random
//! changes never pass a checksum, so where a format has one, the input is tried again with its checksums made right.
//! No input may panic, hang or take unbounded memory. Parsers that are private to a crate are reached through that
//! crate's `fuzzing` module.

mod batch;
mod input;
mod text;

pub use bookkeeper_lite::fuzzing::stored as bookie;
pub use tidelog_broker_engine::fuzzing::stored as broker;
pub use tidelog_broker_kafka::fuzzing::kafka;
pub use tidelog_broker_sqs::fuzzing::parse as sqs;
pub use tidelog_metadata::fuzzing::stored as metadata;
pub use tidelog_relay::fuzzing::postgres as relay;
pub use tidelog_schemas::fuzzing::decode as schemas;

pub use crate::batch::batch;
pub use crate::input::input;
pub use crate::text::text;

/// Makes a program of a target. Without cargo-fuzz, it runs once on each file that it is given.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|bytes: &[u8]| $crate::$name(bytes));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            std::env::args_os().skip(1).try_for_each(|file| std::fs::read(file).map(|bytes| $crate::$name(&bytes)))
        }
    };
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    /// `seeds/TARGET` holds links to fixtures, samples, and each input that has once found a fault.
    #[test]
    fn no_seed_panics_whole_or_cut_short() {
        type Target = fn(&[u8]);
        let targets: [(&str, Target); 10] = [
            ("batch", super::batch),
            ("bookie", super::bookie),
            ("broker", super::broker),
            ("input", super::input),
            ("kafka", super::kafka),
            ("metadata", super::metadata),
            ("relay", super::relay),
            ("schemas", super::schemas),
            ("sqs", super::sqs),
            ("text", super::text),
        ];
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        assert_eq!(root.join("targets").read_dir().unwrap().count(), targets.len(), "list each target here");
        for (name, target) in targets {
            for seed in root.join("seeds").join(name).read_dir().unwrap() {
                let bytes = std::fs::read(seed.unwrap().path()).unwrap();
                (0..=8).for_each(|eighths| target(&bytes[..bytes.len() * eighths / 8]));
            }
        }
    }
}
