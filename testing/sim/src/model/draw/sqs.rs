//! Steps through the SQS door, on the subscriptions that the other steps use too.

use std::fmt::Debug;

use anyhow::Result;
use serde_json::{Value, json};
use tidelog_proto::wire::v1;

use super::subscriptions::MOST;
use super::topics::KEYS;
use super::workers::RECEIVE_IDS;
use crate::model::spec::{Created, Names, Queue, Sent, SqsSettlement, meaning};
use crate::model::{Answer, Model, Rule, Sequence};
use crate::sqs::wire::{self, present};

/// The first two may be topics already.
const NAMES: [&str; 4] = ["a", "b", "own", "a.fifo"];

const COUNTS: [&str; 3] =
    ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible", "ApproximateNumberOfMessagesDelayed"];

impl Sequence {
    pub(super) async fn send_through_sqs(&mut self) -> Result<()> {
        let Some(names) = self.any_queue(|_| true) else { return Ok(()) };
        let (name, is_fifo) = self.model.as_sqs_queue(&names);
        let partitions = self.model.topics.get(&names.0).map_or(1, |topic| topic.settings.partitions);
        let mut all = Vec::new();
        for _ in 0..self.dice.pick(&[1, 1, 2, 5]) {
            self.memory.messages += 1;
            let (group, body) = (self.dice.pick(&KEYS), self.memory.messages.to_string());
            // An id always comes with the same group, and so to the same partition.
            let id = if self.dice.one_in(3) { format!("{group}/{partitions}") } else { body.clone() };
            // The answer does not tell which of several partitions has got a message without a group.
            let needs_group = is_fifo || partitions > 1 || names.0.contains(".group");
            all.push(Sent {
                body,
                group: (needs_group || !self.dice.one_in(4)).then_some(group),
                deduplication_id: is_fifo.then_some(id),
                delay_seconds: self.maybe(6, &[1, 3, 900]).filter(|_| !is_fifo),
                kind: self.maybe(2, &["paid", "sent"]),
            });
        }
        let entry = |sent: &Sent| {
            let attributes = sent.kind.map(|kind| json!({ "type": { "DataType": "String", "StringValue": kind } }));
            present(json!({
                "MessageBody": sent.body,
                "MessageGroupId": sent.group,
                "MessageDeduplicationId": sent.deduplication_id,
                "DelaySeconds": sent.delay_seconds,
                "MessageAttributes": attributes,
            }))
        };
        let entries = Vec::from_iter(all.iter().map(entry));
        self.call_with_entries(("SendMessage", &name), &entries, (names, all), Model::send_through_sqs).await
    }

    pub(super) async fn receive_through_sqs(&mut self) -> Result<()> {
        let has_work = |queue: &Queue| !queue.settings.needs_stream() && !queue.jobs.is_empty();
        let Some(names) = self.any_queue(has_work) else { return Ok(()) };
        let ((name, is_fifo), (topic, subscription)) = (self.model.as_sqs_queue(&names), names);
        let (most, id) = (self.maybe(1, &[1, 2, 10]).filter(|_| !self.dice.one_in(6)), self.maybe(3, &RECEIVE_IDS));
        let visibility_timeout = self.maybe_seconds(3, &[0, 1, 600]);
        let parameters = present(json!({
            "QueueUrl": wire::url(&name),
            "MaxNumberOfMessages": most,
            "VisibilityTimeout": visibility_timeout.map(|it| it.seconds),
            "ReceiveRequestAttemptId": id,
            "MessageSystemAttributeNames": ["All"],
            "MessageAttributeNames": ["type"],
        }));
        let request = v1::ReceiveRequest {
            topic,
            subscription,
            max_messages: most.unwrap_or(1),
            wait: None,
            visibility_timeout,
            several_per_key: true,
            id: id.filter(|_| is_fifo).unwrap_or_default().to_owned(),
        };
        self.call_sqs("ReceiveMessage", parameters, request, Model::receive_through_sqs).await
    }

    /// With handles of any age, and rarely with one of another queue.
    pub(super) async fn settle_through_sqs(&mut self) -> Result<()> {
        let Some(names) = self.any_queue(|queue| !queue.sqs.handles.is_empty()) else { return Ok(()) };
        let queue = self.model.topics.get(&names.0).and_then(|topic| topic.queues.get(&names.1));
        let own = queue.map_or(&[][..], |queue| &queue.sqs.handles);
        let any = Vec::from_iter(self.model.queues().flat_map(|(.., queue)| queue.sqs.handles.clone()));
        let latest = own.iter().rev().take(self.dice.pick(&[1, 1, 3, 8])).filter(|_| !self.dice.one_in(4));
        let handles = Vec::from_iter(latest.cloned().chain(self.maybe(4, own)).chain(self.maybe(8, &any)));
        if handles.is_empty() {
            return Ok(());
        }
        let seconds = self.maybe(2, &[0, 0, 1, 3_600]);
        let entry = |handle| present(json!({ "ReceiptHandle": handle, "VisibilityTimeout": seconds }));
        let (entries, name) = (Vec::from_iter(handles.iter().map(entry)), self.model.as_sqs_queue(&names).0);
        let action = if seconds.is_some() { "ChangeMessageVisibility" } else { "DeleteMessage" };
        // A change comes again for each handle alone, as from a worker that extends its time.
        let repeats = (0..handles.len()).filter(|_| seconds.is_some()).map(|at| at..at + 1);
        for part in std::iter::once(0..handles.len()).chain(repeats) {
            let settlement = SqsSettlement { names: names.clone(), handles: handles[part.clone()].to_vec(), seconds };
            self.call_with_entries((action, &name), &entries[part], settlement, Model::settle_through_sqs).await?;
            self.come_to_rest().await?;
        }
        Ok(())
    }

    pub(super) async fn count_through_sqs(&mut self) -> Result<()> {
        let Some(names) = self.any_queue(|_| true) else { return Ok(()) };
        let parameters = json!({ "QueueUrl": self.url_of(&names), "AttributeNames": COUNTS });
        let Some(answer) = self.ask_sqs("GetQueueAttributes", &parameters).await? else { return Ok(()) };
        let counts = answer.map(|it| COUNTS.map(|name| wire::text(&it["Attributes"][name])));
        self.record("SQS/GetQueueAttributes", names, counts, Model::count_through_sqs);
        Ok(())
    }

    pub(super) async fn create_queue(&mut self) -> Result<()> {
        if self.model.queues().count() >= MOST {
            return Ok(());
        }
        let (name, seconds) = (self.dice.pick(&NAMES), self.maybe(2, &[1, 3, 600]));
        let attributes = present(json!({
            "FifoQueue": name.ends_with(".fifo").then_some("true"),
            "VisibilityTimeout": seconds.map(|it| it.to_string()),
        }));
        let parameters = json!({ "QueueName": name, "Attributes": attributes });
        let Some(answer) = self.ask_sqs("CreateQueue", &parameters).await? else { return Ok(()) };
        let created = match answer {
            Ok(result) => {
                let (door, (topic, own)) = (self.machine.door(), (name.to_owned(), Created::SUBSCRIPTION.to_owned()));
                let asking = v1::GetTopicRequest { name: topic.clone(), ..Default::default() };
                let described: v1::GetTopicResponse = door.call("Topics/GetTopic", asking).await?;
                let asking = v1::GetSubscriptionRequest { topic, name: own, with_workers: true };
                let found: v1::GetSubscriptionResponse = door.call("Subscriptions/GetSubscription", asking).await?;
                let settings = found.subscription.and_then(|it| it.settings).unwrap_or_default();
                let (topic_id, from) = (described.topic.unwrap_or_default().id, settings.from.unwrap_or_default());
                Ok(Created { url: wire::text(&result["QueueUrl"]), topic_id, from: from.try_into()? })
            }
            Err(refusal) => Err(refusal),
        };
        self.record("SQS/CreateQueue", (name, seconds), created, Model::create_queue);
        Ok(())
    }

    pub(super) async fn purge_queue(&mut self) -> Result<()> {
        let Some(names) = self.any_queue(|_| true) else { return Ok(()) };
        self.call_sqs("PurgeQueue", json!({ "QueueUrl": self.url_of(&names) }), names, Model::purge_queue).await
    }

    pub(super) async fn delete_queue(&mut self) -> Result<()> {
        let is_wanted = |queue: &Queue| queue.sqs.owns_topic || self.dice.one_in(2);
        let Some(names) = self.any_queue(is_wanted) else { return Ok(()) };
        self.subject.take();
        self.call_sqs("DeleteQueue", json!({ "QueueUrl": self.url_of(&names) }), names.clone(), Model::delete_queue)
            .await?;
        self.erase_subscription(names, 0).await
    }

    fn url_of(&self, names: &Names) -> String {
        wire::url(&self.model.as_sqs_queue(names).0)
    }

    /// `None` if the caller's token was revoked before it had learned its access key.
    async fn ask_sqs(&mut self, action: &str, parameters: &Value) -> Result<Option<Answer<Value>>> {
        let key = match self.model.access_keys.get(&self.caller) {
            Some(known) => Ok(known.clone()),
            None => self.call("Tokens/GetAccessKey", Default::default(), Model::get_access_key).await,
        };
        let Ok(key) = key else { return Ok(None) };
        Ok(Some(self.machine.door().call_sqs(&key, action, parameters).await?.map_err(meaning)))
    }

    async fn call_sqs<Asked: Debug + 'static>(
        &mut self,
        action: &str,
        parameters: Value,
        asked: Asked,
        rule: Rule<Asked, Value>,
    ) -> Result<()> {
        if let Some(answer) = self.ask_sqs(action, &parameters).await? {
            self.record(&format!("SQS/{action}"), asked, answer, rule);
        }
        Ok(())
    }

    /// As a batch, or else a single entry by itself.
    async fn call_with_entries<Asked: Debug + 'static>(
        &mut self,
        (action, queue): (&str, &str),
        entries: &[Value],
        asked: Asked,
        rule: Rule<Asked, Vec<Answer<Value>>>,
    ) -> Result<()> {
        let (action, parameters) = wire::request(action, queue, entries, !self.dice.one_in(4));
        let outcomes = match self.ask_sqs(&action, &parameters).await? {
            None => return Ok(()),
            Some(Ok(result)) => Ok(wire::outcomes(&action, result, entries.len())?),
            Some(Err(refusal)) => Err(refusal),
        };
        let answer = outcomes.map(|all| all.into_iter().map(|it| it.map_err(meaning)).collect());
        self.record(&format!("SQS/{action}"), asked, answer, rule);
        Ok(())
    }
}
