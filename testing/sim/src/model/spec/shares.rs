//! Kafka's share groups. A group is the subscription of its name, and a session is one of that's workers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kafka_protocol::ResponseError;
use tidelog_proto::subscription::OnExhausted;
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{ErrorCode, Offset, Position, Receipt, StoredMessage, SubscriptionSettings, duration_to_wire};

use super::workers::Terms;
use super::{Answer, Model, Names, Place, accepted, refuse_if, same};
use crate::kafka::share::{Acquired, Verdict, Verdicts};

#[derive(Clone, Debug)]
pub(crate) struct ShareSession {
    pub(crate) names: Names,
    /// A member is told no receipts, so the model makes some up with this.
    pub(crate) token: u64,
}

impl ShareSession {
    fn receipt(&self, (partition, offset): Place) -> String {
        Receipt { partition, offset: Offset(offset), token: self.token }.to_string()
    }
}

impl Model {
    /// The first member creates the subscription, with Kafka's defaults. Every member has every partition.
    pub(crate) fn join_share_group(&mut self, (topic, name): &Names, answer: &Answer<BTreeSet<u32>>) -> Result<()> {
        if !self.topic(topic)?.queues.contains_key(name) {
            let mut settings = SubscriptionSettings::new(topic, name);
            (settings.from, settings.on_exhausted, settings.holds_retention) =
                (Position::Latest, OnExhausted::Drop, false);
            self.add_queue(topic, name, settings, false)?;
        }
        refuse_if(self.queue(topic, name)?.settings.needs_stream(), ErrorCode::Conflict)?;
        same("its partitions", accepted(answer)?, &(0..self.topic(topic)?.settings.partitions).collect())
    }

    pub(crate) fn share_fetch(
        &mut self,
        (session, most): &(ShareSession, usize),
        answer: &Answer<Vec<Acquired>>,
    ) -> Result<()> {
        // An answer is in order of offset, and does not tell in which order keys were served.
        self.forget_turns();
        let (now, queue) = (self.now, self.queue_mut(&session.names.0, &session.names.1)?);
        let mut deliveries = Vec::new();
        for Acquired { place, count, record } in accepted(answer)? {
            let job = queue.jobs.get(place).with_context(|| format!("{place:?} came, and is not in the backlog"))?;
            let message = job.entry.message.clone();
            let seen = (&record.key, &record.value, Some(record.timestamp));
            same("a record", seen, (&message.key, &message.body, message.timestamp.map(|time| time.0)))?;
            let message = Some(StoredMessage { partition: place.0, offset: Offset(place.1), message }.into());
            deliveries.push(v1::Delivery {
                message,
                receipt: session.receipt(*place),
                attempt: *count,
                ..Default::default()
            });
        }
        let ready = queue.surely_ready(now);
        let least = ready.len().min(if queue.has_last_chances() { 1 } else { *most });
        ensure!((least..=*most).contains(&deliveries.len()), "{deliveries:?} came, and {ready:?} are ready");
        let until = now.plus(queue.settings.visibility_timeout);
        queue.deliver(&deliveries, Terms { stream: Some(session.token), until, several_per_key: false }, now)
    }

    /// The answer has an error code for each partition. What the session holds after its verdicts comes again at once.
    pub(crate) fn end_share_session(
        &mut self,
        (session, verdicts): &(ShareSession, Verdicts),
        answer: &Answer<BTreeMap<u32, i16>>,
    ) -> Result<()> {
        let (now, queue) = (self.now, self.queue_mut(&session.names.0, &session.names.1)?);
        let (codes, not_held) = (accepted(answer)?, ResponseError::InvalidRecordState.code());
        let mut due = BTreeMap::new();
        for (place, verdict) in verdicts {
            let (action, duration) = match verdict {
                Verdict::Accept => (Action::Ack, None),
                Verdict::Release => (Action::Nack, Some(duration_to_wire(Duration::ZERO))),
                Verdict::Reject => (Action::Reject, None),
                Verdict::Renew => (Action::Extend, None),
            };
            let receipts = vec![session.receipt(*place)];
            let settlement = v1::Settlement { action: action.into(), receipts, duration, ..Default::default() };
            let is_stale = !queue.settle(&settlement, now)?.is_empty();
            // An accept may be repeated, and for a while only is it known which one has counted.
            let may_pass =
                *verdict == Verdict::Accept && !queue.jobs.contains_key(place) && codes.get(&place.0) == Some(&0);
            let code = due.entry(place.0).or_insert(0);
            *code = if is_stale && !may_pass { not_held } else { *code };
        }
        same("the error codes", codes, &due)?;
        queue.held_by(session.token).into_iter().for_each(|place| queue.fail(place, now));
        Ok(())
    }
}
