//! What a worker is given: one message, or a run of them.

use crc_fast::{CrcAlgorithm, Digest};

use crate::wire::v1;
use crate::{Error, Result, StoredMessage};

impl v1::Delivery {
    /// How many messages it has.
    pub fn count(&self) -> u32 {
        self.run.as_ref().map_or(1, |run| run.count)
    }

    /// Puts one message in, under a checksum.
    pub fn carry(&mut self, message: StoredMessage) {
        self.checksum = Some(checksum(self.message.insert(message.into())));
    }

    /// Checks its one message. A run is checked as it is read.
    pub fn verify(&self) -> Result<()> {
        match self.message.as_ref().zip(self.checksum) {
            Some((message, sum)) if checksum(message) != sum => Err(Error::unavailable(format!(
                "a message of partition {} arrived damaged: its checksum is wrong",
                message.partition
            ))),
            _ => Ok(()),
        }
    }
}

fn checksum(message: &v1::StoredMessage) -> u32 {
    let own = [message.key.as_deref(), message.body.as_deref(), message.id.as_deref().map(str::as_bytes)];
    let headers = message.headers.iter().flat_map(|header| [Some(header.name.as_bytes()), header.value.as_deref()]);
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    own.into_iter().chain(headers).flatten().for_each(|part| digest.update(part));
    digest.finalize() as u32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Message, Offset};

    #[test]
    fn the_checksum_is_the_documented_one_and_covers_every_part() {
        let message = Message::new("34").with_key("12").with_id("56").with_header("78", "9");
        let mut delivery = v1::Delivery::default();
        delivery.carry(StoredMessage { partition: 0, offset: Offset(0), message });
        // CRC-32C's check value, which is that of "123456789".
        assert_eq!((delivery.checksum, delivery.verify()), (Some(0xe306_9283), Ok(())));
        let flips: [fn(&mut v1::StoredMessage); 5] = [
            |it| it.key = Some("13".into()),
            |it| it.body = Some("35".into()),
            |it| it.id = Some("57".into()),
            |it| it.headers[0].name = "79".into(),
            |it| it.headers[0].value = Some("8".into()),
        ];
        for flip in flips {
            let mut damaged = delivery.clone();
            flip(damaged.message.as_mut().unwrap());
            assert!(damaged.verify().unwrap_err().code.is_transient());
        }
    }
}
