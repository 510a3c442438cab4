//! Which partition a message goes to.

use crate::Message;

/// The partition that a message's key, or else its id, calls for. `None` means that any will do.
pub fn partition_for(message: &Message, partitions: u32) -> Option<u32> {
    let key = message.key.as_deref().or(message.id.as_ref().map(String::as_bytes))?;
    Some((murmur2(key) & 0x7fff_ffff) % partitions)
}

/// MurmurHash2 with Kafka's seed, so that a key lands where a Kafka client would put it.
fn murmur2(bytes: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const MIX: u32 = 0x5bd1_e995;

    let (words, rest) = bytes.as_chunks::<4>();
    let mut hash = words.iter().fold(SEED ^ bytes.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(MIX);
        hash.wrapping_mul(MIX) ^ (word ^ (word >> 24)).wrapping_mul(MIX)
    });
    if !rest.is_empty() {
        let last_word = rest.iter().rev().fold(0, |word, byte| (word << 8) | u32::from(*byte));
        hash = (hash ^ last_word).wrapping_mul(MIX);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(MIX);
    hash ^ (hash >> 15)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_land_where_kafka_puts_them() {
        assert_eq!(partition_for(&Message::new("").with_key("kafka"), 12), Some(4));
        assert_eq!(partition_for(&Message::new("").with_key("1234"), 12), Some(0));
    }

    #[test]
    fn the_id_routes_only_when_there_is_no_key() {
        assert_eq!(partition_for(&Message::new("").with_id("kafka"), 12), Some(4));
        assert_eq!(partition_for(&Message::new("").with_id("kafka").with_key("1234"), 12), Some(0));
        assert_eq!(partition_for(&Message::new(""), 12), None);
    }
}
