//! Decodes the messages of one answer with the broker's schema registry, in bounded time and space.

use std::time::Duration;

use tidelog_proto::StoredMessage;
use tidelog_proto::json::{Decoded, DecodedPart};
use tokio::time::{Instant, timeout_at};

use super::Rest;

const PATIENCE: Duration = Duration::from_secs(10);

/// No further message is decoded once an answer has this much.
const TEXT_BYTES: usize = 16 << 20;

impl Rest {
    /// One for each message. Without a registry they are empty.
    pub(super) async fn decode(&self, messages: &[StoredMessage]) -> Vec<Decoded> {
        let Some(registry) = &self.registry else { return vec![Decoded::default(); messages.len()] };
        let (deadline, mut prepared) = (Instant::now() + PATIENCE, Vec::new());
        for stored in messages {
            let Ok(next) = timeout_at(deadline, registry.prepare(&stored.message)).await else { break };
            prepared.push(next);
        }
        let decode = move || {
            let (mut all, mut size_bytes) = (Vec::new(), 0);
            for decoded in prepared.into_iter().map(|it| it.decode()) {
                size_bytes += decoded.size_bytes();
                all.push(decoded);
                if size_bytes >= TEXT_BYTES || Instant::now() >= deadline + PATIENCE {
                    break;
                }
            }
            all
        };
        let mut all = self.engine.env.compute(decode).await;
        let error = "those before it have taken all the time or room of one answer; ask for fewer messages".to_owned();
        all.resize(messages.len(), Decoded { key: None, body: Some(DecodedPart::Failure { error }) });
        all
    }
}
