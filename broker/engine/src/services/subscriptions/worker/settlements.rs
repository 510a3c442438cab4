//! A stream's settlements while they are carried out. They run side by side, and are answered in order.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesOrdered;
use tidelog_metadata::Subscription;
use tidelog_proto::Result;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::stopping;
use crate::queue::Verdict;
use crate::services::subscriptions::Subscriptions;
use crate::services::subscriptions::settling::Checked;

/// No further request is read while so many wait for their answer.
const IN_FLIGHT: usize = 64;

#[derive(Default)]
pub(super) struct Settlements {
    running: FuturesOrdered<JoinHandle<Result<Vec<String>>>>,
    /// One for each that gives messages back, cancelled when that has ended. An ack waits for them: were it first, it
    /// could settle a later message of their key.
    giving_back: Vec<CancellationToken>,
}

impl Settlements {
    pub(super) fn start(&mut self, service: &Subscriptions, subscription: &Arc<Subscription>, checked: Checked) {
        self.giving_back.retain(|token| !token.is_cancelled());
        let (ended, mut awaited) = (CancellationToken::new(), Vec::new());
        match checked.verdict {
            Verdict::Ack { .. } if subscription.settings.needs_stream() => awaited.clone_from(&self.giving_back),
            Verdict::Ack { .. } | Verdict::Extend { .. } => {}
            Verdict::Nack { .. } | Verdict::Reject { .. } | Verdict::Release => self.giving_back.push(ended.clone()),
        }
        let (service, subscription, ending) = (service.clone(), subscription.clone(), ended.drop_guard());
        self.running.push_back(tokio::spawn(async move {
            let _ending = ending;
            for earlier in awaited {
                earlier.cancelled().await;
            }
            service.settle_checked(&subscription, checked).await
        }));
    }

    /// The stale receipts of the oldest. Safe to cancel.
    pub(super) async fn next(&mut self) -> Option<Result<Vec<String>>> {
        Some(self.running.next().await?.unwrap_or_else(|_| Err(stopping())))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.running.len() < IN_FLIGHT
    }
}
