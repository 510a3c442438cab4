//! Settles messages at their partitions' owners.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidelog_metadata::Subscription;
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Receipt, Result, limits};

use super::Lookup::Known;
use super::Subscriptions;
use crate::access::{Caller, rules};
use crate::queue::{Verdict, verdict_of};

/// A settlement that is valid.
pub(crate) struct Checked {
    pub(crate) verdict: Verdict,
    pub(crate) receipts: Vec<Receipt>,
    /// How many of them the worker has named.
    named: usize,
    /// Whether the worker may have sent it before, so that an ack which has counted then is not stale.
    pub(crate) is_repeat: bool,
    settlement: v1::Settlement,
}

impl Checked {
    pub(crate) fn new(mut settlement: v1::Settlement) -> Result<Self> {
        let (receipts, counts) = (std::mem::take(&mut settlement.receipts), std::mem::take(&mut settlement.counts));
        if !counts.is_empty() && (counts.len() != receipts.len() || counts.contains(&0)) {
            return Err(Error::invalid("`counts` must be empty, or have a number from 1 for each receipt"));
        }
        if receipts.len().max(counts.iter().map(|count| *count as usize).sum()) > limits::DELIVERIES {
            return Err(Error::too_large(format!("a settlement may have at most {} receipts", limits::DELIVERIES)));
        }
        let verdict = verdict_of(&settlement)?;
        if let Verdict::Nack { note, .. } | Verdict::Reject { note } = &verdict {
            settlement.reason = note.as_deref().unwrap_or_default().to_owned();
        } else {
            settlement.reason.clear();
        }
        let firsts: Vec<Receipt> = receipts.iter().map(|text| text.parse()).collect::<Result<_>>()?;
        let runs = firsts.into_iter().zip(counts.into_iter().chain(std::iter::repeat(1)));
        let receipts: Vec<_> = runs.flat_map(|(first, count)| first.onward(count)).collect();
        Ok(Self { verdict, named: receipts.len(), receipts, settlement, is_repeat: false })
    }

    /// Turns a cumulative ack into a plain one, of its own receipts and the `covered` ones.
    pub(crate) fn spell_out(&mut self, covered: Vec<Receipt>) {
        (self.verdict, self.settlement.cumulative) = (Verdict::Ack { is_cumulative: false }, false);
        self.receipts.extend(covered);
    }
}

impl Subscriptions {
    /// Returns the receipts that were stale, once the others are durable.
    pub async fn settle(
        &self,
        caller: &Caller,
        names: (&str, &str),
        settlement: v1::Settlement,
    ) -> Result<Vec<String>> {
        let settle = async |it: Arc<_>| self.settle_checked(&it, Checked::new(settlement)?).await;
        self.on((caller, rules::SETTLE), names, Known, settle).await
    }

    pub(crate) async fn settle_checked(&self, subscription: &Subscription, checked: Checked) -> Result<Vec<String>> {
        let Checked { receipts, named, settlement, is_repeat, .. } = checked;
        if settlement.even_if_late {
            self.router.require_format_2("`even_if_late`")?;
            if subscription.settings.is_keyed() {
                return Err(Error::invalid("`even_if_late` would break the order of keys, and is for shared mode"));
            }
        }
        let count = |catalog: &tidelog_metadata::Catalog| {
            catalog.topic(subscription.key.0).map_or(0, |topic| topic.settings.partitions)
        };
        let mut partitions = count(&self.router.catalog());
        if receipts.iter().any(|receipt| receipt.partition >= partitions) {
            partitions = count(&*self.router.metadata().sync().await?);
        }
        let (mut by_partition, mut stale) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (place, receipt) in receipts.iter().enumerate() {
            if receipt.partition < partitions {
                by_partition.entry(receipt.partition).or_default()
            } else {
                &mut stale
            }
            .push(place);
        }
        let questions = by_partition.iter().map(|(partition, places)| {
            let (offsets, tokens) =
                places.iter().map(|place| (receipts[*place].offset.0, receipts[*place].token)).unzip();
            (
                *partition,
                Question::Settle(wire::Settle { settlement: Some(settlement.clone()), offsets, tokens, is_repeat }),
            )
        });
        for (partition, answer) in self.queues.ask(subscription, questions.collect::<Vec<_>>()).await? {
            stale
                .extend(answer.stale.into_iter().filter_map(|index| by_partition.get(&partition)?.get(index as usize)));
        }
        stale.sort_unstable();
        Ok(stale.into_iter().filter(|place| *place < named).map(|place| receipts[place].to_string()).collect())
    }

    /// Drops single messages, and tells how many were still unsettled.
    pub async fn cancel(&self, caller: &Caller, request: v1::CancelRequest) -> Result<u64> {
        let v1::CancelRequest { topic, subscription, partition, offsets } = request;
        let cancel = async |it: Arc<_>| {
            if offsets.len() > limits::DELIVERIES {
                return Err(Error::too_large(format!("at most {} messages are cancelled at once", limits::DELIVERIES)));
            }
            self.router.topic_with(&topic, [partition]).await?;
            self.queues.ask(&it, [(partition, Question::Cancel(wire::Offsets { offsets }))]).await
        };
        let answers = self.on((caller, rules::CANCEL_MESSAGES), (&topic, &subscription), Known, cancel).await?;
        Ok(answers.values().map(|answer| answer.affected).sum())
    }
}
