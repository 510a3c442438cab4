//! The room that a publish has been given under subscriptions' length limits.
//!
//! Room is found before a batch reaches its partition, because that may take asking other brokers. Whether the batch fits
//! is decided in the partition, because only that knows which of its messages are duplicates and need none.

use std::sync::Arc;

use tidelog_metadata::Subscription;
use tidelog_proto::{Error, ErrorCode, Published, Result};
use tokio::sync::watch;

/// A batch's room in each subscription that refuses publishes when it is full.
#[derive(Default)]
pub(crate) struct Admission(pub(crate) Vec<Grant>);

pub(crate) struct Grant {
    pub(crate) subscription: Arc<Subscription>,
    /// The indexes of the batch's messages that are meant for the subscription.
    pub(crate) meant: Vec<u32>,
    pub(crate) claim: Claim,
}

impl Admission {
    /// Fails unless there is room for all that would be stored of the batch.
    pub(super) fn check(&self, published: &Published) -> Result<()> {
        for Grant { subscription, meant, claim } in &self.0 {
            let (wanted, room) =
                (meant.iter().filter(|index| !published.place(**index).duplicate).count(), claim.count);
            if wanted as u64 > room {
                let (name, most) = (&subscription.name, subscription.settings.max_length);
                let why = match room {
                    0 => {
                        format!("subscription {name:?} has no room for these messages under its `max_length` of {most}")
                    }
                    _ => format!(
                        "subscription {name:?} has no room for a batch of {wanted} messages under its `max_length` of \
                         {most}, only for {room}; send fewer at once"
                    ),
                };
                return Err(Error::new(ErrorCode::SubscriptionFull, why));
            }
        }
        Ok(())
    }
}

/// Room for messages that no queue counts yet. It is part of a sum until it is dropped.
pub(crate) struct Claim {
    pub(crate) count: u64,
    sum: watch::Sender<u64>,
}

impl Claim {
    pub(crate) fn new(count: u64, sum: &watch::Sender<u64>) -> Self {
        sum.send_modify(|sum| *sum += count);
        Self { count, sum: sum.clone() }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.sum.send_modify(|sum| *sum -= self.count);
    }
}
