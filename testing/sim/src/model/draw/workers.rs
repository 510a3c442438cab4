//! What workers do, by single calls and on streams.

use std::time::Duration;

use anyhow::Result;
use tidelog_proto::batch::Records;
use tidelog_proto::subscription::Mode;
use tidelog_proto::wire::v1::work_request::Request;
use tidelog_proto::wire::v1::work_response::Event;
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{Receipt, StoredMessage, duration_to_wire};
use tokio::time::timeout;

use super::Conversation;
use super::topics::KEYS;
use crate::door::next;
use crate::model::spec::{Queue, Shift, Stage};
use crate::model::{Answer, Model, Sequence};

const WORK: &str = "Subscriptions/Work";

pub(super) const RECEIVE_IDS: [&str; 2] = ["r-1", "r-2"];

/// A stream that has been silent for this long has got all that there is.
const QUIET: Duration = Duration::from_millis(300);

impl Sequence {
    pub(super) async fn receive(&mut self) -> Result<()> {
        let has_work = |queue: &Queue| !queue.settings.needs_stream() && !queue.jobs.is_empty();
        let Some((topic, subscription)) = self.any_queue(has_work) else { return Ok(()) };
        let wait = self.maybe(3, &[duration_to_wire(Duration::from_millis(5))]);
        let request = v1::ReceiveRequest {
            topic,
            subscription,
            max_messages: self.dice.pick(&[1, 2, 4, 20]),
            wait,
            visibility_timeout: self
                .maybe(3, &[0, 20, 1_000, 600_000])
                .map(Duration::from_millis)
                .map(duration_to_wire),
            several_per_key: self.dice.one_in(3),
            id: self.maybe(3, &RECEIVE_IDS).unwrap_or_default().to_owned(),
        };
        let received = self.call("Subscriptions/Receive", request, Model::receive).await;
        self.memory.receipts.extend(received.into_iter().flat_map(|it| it.deliveries).map(|it| it.receipt));
        Ok(())
    }

    /// Some keys get several messages each. One worker then takes a few at a time, and acks them at once.
    pub(super) async fn work_off_a_burst(&mut self) -> Result<()> {
        let cares_for_keys = |queue: &Queue| queue.settings.looks_at_keys() && !queue.settings.needs_stream();
        let Some((topic, subscription)) = self.any_queue(cares_for_keys) else { return Ok(()) };
        let (several_per_key, mut messages) = (self.dice.one_in(2), Vec::new());
        for key in self.some_of(KEYS).into_iter().flat_map(|key| [key; 3]) {
            let priority = self.maybe(2, &[3, 9]).filter(|_| several_per_key);
            let body = self.any_message(true).body;
            messages.push(v1::Message { key: Some(key.into()), body, priority, ..Default::default() });
        }
        if !messages.is_empty() {
            let request = v1::PublishRequest { topic: topic.clone(), messages, ..Default::default() };
            drop(self.call("Messages/Publish", request, Model::publish).await);
        }
        let max_messages = if several_per_key { 20 } else { 1 };
        let request = v1::ReceiveRequest { topic, subscription, max_messages, several_per_key, ..Default::default() };
        for _ in 0..if several_per_key { 1 } else { 6 } {
            self.come_to_rest().await?;
            let Ok(received) = self.call("Subscriptions/Receive", request.clone(), Model::receive).await else { break };
            let receipts = Vec::from_iter(received.deliveries.into_iter().map(|it| it.receipt));
            if receipts.is_empty() {
                break;
            }
            let settlement = Some(v1::Settlement { action: Action::Ack.into(), receipts, ..Default::default() });
            let v1::ReceiveRequest { topic, subscription, .. } = request.clone();
            let ack = v1::SettleRequest { topic, subscription, settlement };
            drop(self.call("Subscriptions/Settle", ack, Model::settle).await);
        }
        Ok(())
    }

    pub(super) async fn settle(&mut self) -> Result<()> {
        let held = |queue: &Queue| {
            let receipt =
                |stage: &Stage| if let Stage::InFlight { receipt, .. } = stage { Some(receipt.clone()) } else { None };
            Vec::from_iter(queue.jobs.values().filter_map(|job| receipt(&job.stage)))
        };
        let Some((topic, subscription)) = self.any_queue(|queue| !held(queue).is_empty()) else { return Ok(()) };
        let queue = self.model.topics.get(&topic).and_then(|topic| topic.queues.get(&subscription));
        let mut receipts = queue.map(held).unwrap_or_default();
        // One that may be stale, or another subscription's. It must name a partition that this topic has.
        let is_usable = |receipt: &String| receipt.starts_with("0-") && !receipts.contains(receipt);
        receipts.extend(self.maybe(4, &self.memory.receipts).filter(is_usable));
        if let Some(settlement) = self.any_settlement(receipts) {
            let request = v1::SettleRequest { topic, subscription, settlement: Some(settlement) };
            drop(self.call("Subscriptions/Settle", request, Model::settle).await);
        }
        Ok(())
    }

    /// With receipts of any attempt. Rarely in a mode or with an action that does not allow it.
    pub(super) async fn settle_late(&mut self) -> Result<()> {
        let given = |queue: &Queue| Vec::from_iter(queue.jobs.values().flat_map(|job| job.receipts.clone()));
        let fits = |queue: &Queue| !given(queue).is_empty() && (!queue.settings.is_keyed() || self.dice.one_in(8));
        let Some((topic, subscription)) = self.any_queue(fits) else { return Ok(()) };
        let queue = self.model.topics.get(&topic).and_then(|topic| topic.queues.get(&subscription));
        let mut receipts = queue.map(given).unwrap_or_default();
        receipts.extend(self.maybe(3, &self.memory.receipts));
        let Some(mut settlement) = self.any_settlement(receipts) else { return Ok(()) };
        if !self.dice.one_in(8) {
            let action = self.dice.pick(&[Action::Ack, Action::Extend]);
            let duration = self.maybe_seconds(2, &[0, 1, 3_600]).filter(|_| action == Action::Extend);
            settlement = v1::Settlement { action: action.into(), duration, cumulative: false, ..settlement };
        }
        let settlement = Some(v1::Settlement { even_if_late: true, ..settlement });
        let request = v1::SettleRequest { topic, subscription, settlement };
        drop(self.call("Subscriptions/Settle", request, Model::settle).await);
        Ok(())
    }

    fn any_settlement(&self, receipts: Vec<String>) -> Option<v1::Settlement> {
        let one = self.maybe(1, &receipts)?;
        let receipts = receipts.into_iter().filter(|receipt| *receipt == one || !self.dice.one_in(3)).collect();
        let (usual, rare) = ([Action::Ack, Action::Nack, Action::Reject], [Action::Extend, Action::Release]);
        let action = self.maybe(5, &rare).unwrap_or(self.dice.pick(&usual));
        Some(v1::Settlement {
            action: action.into(),
            receipts,
            duration: match action {
                Action::Nack => self.maybe_seconds(2, &[0, 1, 3_600]),
                Action::Extend => self.maybe_seconds(2, &[1, 3_600]),
                _ => None,
            },
            reason: self.maybe(2, &["no such card"]).filter(|_| action != Action::Ack).unwrap_or_default().to_owned(),
            cumulative: action == Action::Ack && self.dice.one_in(3),
            counts: Vec::new(),
            even_if_late: false,
        })
    }

    pub(super) async fn work(&mut self) -> Result<()> {
        let has_work = |queue: &Queue| !queue.jobs.is_empty() && (queue.settings.needs_stream() || self.dice.one_in(3));
        let Some((topic, subscription)) = self.any_queue(has_work) else { return Ok(()) };
        // Where room is made while a worker receives, it would get letters that the model has yet to hear of.
        let makes_room = self.model.topics.get(&topic).is_some_and(|it| {
            it.is_fleeting() || it.queues.get(&subscription).is_some_and(|queue| queue.settings.at_most_once)
        });
        if makes_room && self.model.queues().any(|(.., queue)| queue.counts(self.model.now).moving > 0) {
            return Ok(());
        }
        let credit = Some(v1::Credit { messages: self.dice.pick(&[1, 3, 20]), bytes: self.dice.pick(&[0, 1 << 20]) });
        let open = v1::Open {
            topic,
            subscription,
            credit,
            temporary: None,
            takes_runs: self.dice.one_in(2),
            label: "worker".into(),
        };
        let shift = self.shift(open.clone()).await;
        let deliveries = shift.as_ref().map(|shift| shift.deliveries.clone()).map_err(Clone::clone);
        self.record(WORK, open.clone(), deliveries, Model::work);
        if let Ok(shift) = shift {
            self.expect(format!("the stream ends, after {:?}", shift.settled), move |it| it.end_shift(&open, &shift));
        }
        Ok(())
    }

    async fn shift(&mut self, open: v1::Open) -> Answer<Shift> {
        let (credit, mut shift) = (open.credit.unwrap_or_default().messages as usize, Shift::default());
        let mut stream = self.open(open).await?;
        while shift.deliveries.len() < credit
            && let Ok(answer) = timeout(QUIET, next(&mut stream.answers)).await
            && let Some(Event::Received(received)) = answer?.and_then(|answer| answer.event)
        {
            shift.deliveries.extend(one_by_one(received.deliveries)?);
        }
        self.say(WORK, &stream, v1::WorkRequest { request: Some(Request::Credit(v1::Credit::default())) });
        let settlement = self.any_settlement(shift.deliveries.iter().map(|it| it.receipt.clone()).collect());
        if let Some(settlement) = settlement.filter(|_| !self.dice.one_in(6)) {
            let said = if self.dice.one_in(2) { in_runs(settlement.clone())? } else { settlement.clone() };
            self.say(WORK, &stream, v1::WorkRequest { request: Some(Request::Settle(said)) });
            shift.settled = Some((settlement, Vec::new()));
        }
        stream.requests.close_channel();
        while let Some(answer) = next(&mut stream.answers).await? {
            match (answer.event, &mut shift.settled) {
                (Some(Event::Received(received)), _) => shift.deliveries.extend(one_by_one(received.deliveries)?),
                (Some(Event::Settled(settled)), Some((_, stale))) => *stale = settled.stale,
                (event, _) => panic!("a worker is told {event:?}"),
            }
        }
        Ok(shift)
    }

    async fn open(&mut self, open: v1::Open) -> Answer<Conversation<v1::WorkRequest, v1::WorkResponse>> {
        let mut stream = self.converse(WORK, v1::WorkRequest { request: Some(Request::Open(open)) }).await?;
        next(&mut stream.answers).await.map(|_opened| stream)
    }

    /// Its stream takes no messages, so it has a mode in which that keeps none from others.
    pub(super) async fn open_temporary(&mut self) -> Result<()> {
        // The stream would end with a token that expires.
        self.caller.take_if(|secret| self.model.tokens.get(secret).is_some_and(|token| token.expires_at.is_some()));
        if self.memory.temporaries.is_empty() {
            let topic = self.any_topic();
            let mode = self.maybe(2, &[Mode::Fifo.into()]);
            let temporary = Some(v1::SubscriptionSettings { mode, ..self.subscription_settings(&topic, 6, 3) });
            self.make_way_for(&temporary).await?;
            let open = v1::Open {
                topic,
                subscription: "passing".into(),
                credit: Some(v1::Credit::default()),
                temporary,
                ..Default::default()
            };
            let opened = self.open(open.clone()).await.map(|stream| self.memory.temporaries.push(stream));
            self.record(WORK, open, opened, Model::open_temporary);
        }
        Ok(())
    }

    pub(super) async fn close_temporaries(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.memory.temporaries).is_empty() {
            self.expect("the temporary subscription's stream closes".into(), |model| {
                model.close_temporaries();
                Ok(())
            });
            self.come_to_rest().await?;
        }
        Ok(())
    }
}

/// The same deliveries, as a worker gets them that takes no runs.
fn one_by_one(deliveries: Vec<v1::Delivery>) -> Answer<Vec<v1::Delivery>> {
    let mut singles = Vec::new();
    for mut delivery in deliveries {
        let Some(run) = delivery.run.take() else {
            singles.push(delivery);
            continue;
        };
        for (receipt, record) in delivery.receipt.parse::<Receipt>()?.onward(run.count).zip(Records::of_run(run)?) {
            let stored = StoredMessage { partition: receipt.partition, offset: receipt.offset, message: record?.1 };
            singles.push(v1::Delivery {
                message: Some(stored.into()),
                receipt: receipt.to_string(),
                ..delivery.clone()
            });
        }
    }
    Ok(singles)
}

fn in_runs(settlement: v1::Settlement) -> Answer<v1::Settlement> {
    let receipts: Vec<Receipt> = settlement.receipts.iter().map(|text| text.parse()).collect::<Answer<_>>()?;
    let runs = receipts.chunk_by(|one, next| one.after(1) == *next);
    let (receipts, counts) = runs.map(|run| (run[0].to_string(), run.len() as u32)).unzip();
    Ok(v1::Settlement { receipts, counts, ..settlement })
}
