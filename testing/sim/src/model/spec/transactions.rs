//! Transactions: who may go on with one, what it holds while it is open, and what its end does.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidelog_proto::access::Right;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Timestamp, duration_to_wire};

use super::{Answer, Model, Stage, accepted, refuse_if, same};
use crate::model::snapshot::Snapshot;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(86_400);
const NAME_WINDOW: Duration = Duration::from_secs(7 * 86_400);

/// All that has been given out under one transactional id.
#[derive(Clone, Default)]
pub(crate) struct Producer {
    /// The token that a made-up name belongs to.
    pub(super) owner: Option<String>,
    timeout: Duration,
    /// The transaction that may take steps, if its client has been told of it.
    pub(crate) current: Option<v1::Transaction>,
    /// Oldest first, each with when it was given out.
    pub(crate) given: Vec<(v1::Transaction, Timestamp)>,
    /// How many of those were given to a client that has been fenced since.
    fenced: usize,
    /// The last that has ended, and how.
    last: Option<(v1::Transaction, Ending)>,
}

/// A transaction between its first step and its end. It goes by its transactional id.
#[derive(Clone, Debug, Default)]
pub(crate) struct Open {
    /// As the list has shown it.
    pub(crate) id: String,
    pub(crate) timeout: Duration,
    began_at: Timestamp,
    began_at_uptime: Duration,
    /// What its steps have named, even those that failed: a topic, a partition, and a subscription if it acks there.
    pub(crate) parts: BTreeSet<(String, u32, String)>,
    pub(super) commits_offsets: bool,
    /// By group, and then by topic and partition.
    pub(crate) offsets: BTreeMap<String, BTreeMap<(String, u32), u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ending {
    Committed,
    /// By its client, or by the next that took its name.
    Aborted,
    Forced,
    Expired,
}

impl Open {
    /// The most that any broker can take its age for. The wall clock moves only while no time passes.
    pub(crate) fn longest_age(&self, now: Timestamp, uptime: Duration) -> Duration {
        now.since(self.began_at) + uptime.saturating_sub(self.began_at_uptime)
    }

    /// The topics that it publishes to.
    pub(crate) fn topics(&self) -> impl Iterator<Item = &String> {
        self.parts.iter().filter(|(.., subscription)| subscription.is_empty()).map(|(topic, ..)| topic)
    }
}

impl Producer {
    fn give(&mut self, transaction: v1::Transaction, now: Timestamp) -> Result<()> {
        ensure!(self.given.iter().all(|(it, _)| *it != transaction), "{transaction:?} has been given out before");
        self.given.push((transaction.clone(), now));
        self.current = Some(transaction);
        Ok(())
    }

    pub(super) fn is_fenced(&self, transaction: &v1::Transaction) -> bool {
        self.given[..self.fenced].iter().any(|(it, _)| it == transaction)
    }

    fn ending_of(&self, transaction: &v1::Transaction) -> Option<Ending> {
        self.last.as_ref().filter(|(last, _)| last == transaction).map(|(_, ending)| *ending)
    }

    /// Whether a transaction is the last to have ended, and has done so as `wanted`. Fails if its client has had it otherwise.
    pub(super) fn is_repeat(&self, transaction: &v1::Transaction, wanted: Ending) -> Result<bool> {
        match self.ending_of(transaction) {
            Some(ending) if (ending == Ending::Committed) == (wanted == Ending::Committed) => Ok(true),
            _ if self.is_fenced(transaction) => Ok(false),
            Some(Ending::Committed) => Err(Error::new(ErrorCode::Conflict, "").into()),
            Some(Ending::Aborted) => Err(Error::new(ErrorCode::TransactionAborted, "").into()),
            _ => Ok(false),
        }
    }

    /// Fails unless a transaction may take steps.
    pub(super) fn check_current(&self, transaction: &v1::Transaction) -> Result<()> {
        let code = match self.ending_of(transaction) {
            _ if self.is_fenced(transaction) => ErrorCode::ProducerFenced,
            Some(Ending::Expired) => ErrorCode::TransactionExpired,
            Some(Ending::Forced) => ErrorCode::TransactionAborted,
            _ => ErrorCode::TransactionEnded,
        };
        refuse_if(self.current.as_ref() != Some(transaction), code)
    }
}

impl Model {
    pub(crate) fn begin(&mut self, request: &v1::BeginRequest, answer: &Answer<v1::BeginResponse>) -> Result<()> {
        if !request.name.is_empty() {
            self.require_transactional_id(&request.name)?;
        }
        let timeout = request.timeout.map_or(Ok(DEFAULT_TIMEOUT), Duration::try_from)?;
        let is_invalid = timeout.is_zero() || timeout > LONGEST_TIMEOUT || request.name.contains(char::is_control);
        refuse_if(is_invalid, ErrorCode::InvalidArgument)?;
        let given = accepted(answer)?.transaction.clone().context("it gives no transaction")?;
        match request.name.is_empty() {
            true => ensure!(given.name.starts_with('~') && !self.producers.contains_key(&given.name), "it is not new"),
            false => same("its name", &given.name, &request.name)?,
        }
        if self.transactions.contains_key(&given.name) {
            self.conclude(&given.name, Ending::Aborted);
        }
        let owner = self.caller.as_ref().map(|secret| self.tokens[secret].name.clone());
        let producer = self.producers.entry(given.name.clone()).or_default();
        (producer.owner, producer.timeout, producer.fenced) = (owner, timeout, producer.given.len());
        self.has_coordinators = true;
        producer.give(given, self.now)
    }

    /// The producer that a transaction was given to. One that has been idle for long may have been forgotten.
    pub(super) fn producer<T>(&self, transaction: &v1::Transaction, answer: &Answer<T>) -> Result<&Producer> {
        let found = self.producers.get(&transaction.name).and_then(|producer| {
            let (_, given_at) = producer.given.iter().find(|(it, _)| it == transaction)?;
            let is_open = self.transactions.contains_key(&transaction.name) && !producer.is_fenced(transaction);
            let may_be_forgotten = !is_open && given_at.plus(NAME_WINDOW) <= self.now;
            let is_denied = answer.as_ref().is_err_and(|error| error.code == ErrorCode::TransactionNotFound);
            (!(may_be_forgotten && is_denied)).then_some(producer)
        });
        Ok(found.ok_or_else(|| Error::new(ErrorCode::TransactionNotFound, ""))?)
    }

    /// The transaction that is open under a name, if need be from now on.
    pub(super) fn open(&mut self, name: &str) -> &mut Open {
        let timeout = self.producers.get(name).map_or(DEFAULT_TIMEOUT, |producer| producer.timeout);
        let new = Open { timeout, began_at: self.now, began_at_uptime: self.uptime, ..Open::default() };
        self.has_coordinators = true;
        self.transactions.entry(name.to_owned()).or_insert(new)
    }

    pub(crate) fn commit_transaction(
        &mut self,
        request: &v1::CommitTransactionRequest,
        answer: &Answer<v1::CommitTransactionResponse>,
    ) -> Result<()> {
        self.end(&request.transaction, Ending::Committed, &answer.clone().map(|it| it.next))
    }

    pub(crate) fn abort_transaction(
        &mut self,
        request: &v1::AbortTransactionRequest,
        answer: &Answer<v1::AbortTransactionResponse>,
    ) -> Result<()> {
        self.end(&request.transaction, Ending::Aborted, &answer.clone().map(|it| it.next))
    }

    /// A request to end a transaction can be repeated until the next has ended, and then changes nothing.
    pub(super) fn end(
        &mut self,
        transaction: &Option<v1::Transaction>,
        wanted: Ending,
        answer: &Answer<Option<v1::Transaction>>,
    ) -> Result<()> {
        let transaction = transaction.as_ref().ok_or_else(|| Error::invalid(""))?;
        self.require_transactional_id(&transaction.name)?;
        let producer = self.producer(transaction, answer)?;
        let is_fenced = producer.is_fenced(transaction);
        if producer.current.as_ref() == Some(transaction) || !producer.is_repeat(transaction, wanted)? {
            producer.check_current(transaction)?;
            self.conclude(&transaction.name, wanted);
        }
        let (next, producer) = (accepted(answer)?, self.producers.get_mut(&transaction.name).expect("it was found"));
        match &producer.current {
            _ if is_fenced => same("the next transaction", next, &None),
            Some(_) => same("the next transaction", next, &producer.current),
            None => producer.give(next.clone().context("it gives no next transaction")?, self.now),
        }
    }

    pub(crate) fn force_abort(
        &mut self,
        request: &v1::ForceAbortRequest,
        answer: &Answer<v1::ForceAbortResponse>,
    ) -> Result<()> {
        refuse_if(!request.id.contains('-'), ErrorCode::InvalidArgument)?;
        let name = self.transactions.iter().find(|(_, open)| open.id == request.id).map(|(name, _)| name.clone());
        self.require_transactional_id(name.as_deref().unwrap_or_default())?;
        self.conclude(&name.ok_or_else(|| Error::new(ErrorCode::TransactionNotFound, ""))?, Ending::Forced);
        accepted(answer).map(drop)
    }

    /// Ends the current transaction of a name in all its parts.
    pub(super) fn conclude(&mut self, name: &str, ending: Ending) {
        if let Some(producer) = self.producers.get_mut(name) {
            producer.last = producer.current.take().map(|ended| (ended, ending));
        }
        let Some(open) = self.transactions.remove(name) else { return };
        let (is_commit, now) = (ending == Ending::Committed, self.now);
        for queue in self.queues_mut() {
            for place in queue.places(|job| matches!(&job.stage, Stage::Acked { by, .. } if by == name)) {
                match is_commit {
                    true => queue.ack(place),
                    false => queue.nack(place, None, "its transaction was aborted", now),
                }
            }
        }
        for (topic, partition, _) in open.parts.iter().filter(|(.., subscription)| subscription.is_empty()) {
            self.topics.get_mut(topic).expect("a part goes with its topic").mark(*partition, name, is_commit);
        }
        for (group, offsets) in open.offsets.into_iter().filter(|_| is_commit) {
            self.group_or_new(&group).offsets.extend(offsets);
        }
        self.keep_time();
    }

    /// An offset that a transaction commits cannot be set in any other way until that has ended.
    pub(super) fn check_not_pending(&self, group: &str, key: &(String, u32)) -> Result<()> {
        let mut pending = self.transactions.values().filter_map(|open| open.offsets.get(group));
        refuse_if(pending.any(|offsets| offsets.contains_key(key)), ErrorCode::Conflict)
    }

    /// Transactions go on without the topics and subscriptions that have been deleted.
    pub(super) fn drop_deleted_parts(&mut self) {
        for open in self.transactions.values_mut() {
            open.parts.retain(|(topic, _, subscription)| {
                self.topics.get(topic).is_some_and(|it| subscription.is_empty() || it.queues.contains_key(subscription))
            });
            open.offsets.values_mut().for_each(|it| it.retain(|(topic, _), _| self.topics.contains_key(topic)));
        }
    }

    /// Learns the ids of new transactions, and aborts those that have gone once their time may have been over.
    pub(super) fn follow_transactions(&mut self, seen: &Snapshot) {
        for name in Vec::from_iter(self.transactions.keys().cloned()) {
            let (now, open) = (self.now, self.open(&name));
            match seen.transactions.transactions.iter().find(|status| status.name == name) {
                Some(status) if open.id.is_empty() => open.id = status.id.clone(),
                None if open.longest_age(now, seen.uptime) >= open.timeout => self.conclude(&name, Ending::Expired),
                _ => {}
            }
        }
    }

    pub(crate) fn list_transactions(
        &mut self,
        v1::ListTransactionsRequest { topic }: &v1::ListTransactionsRequest,
        answer: &Answer<v1::ListTransactionsResponse>,
    ) -> Result<()> {
        if !topic.is_empty() {
            self.require(Right::Monitor, topic)?;
            self.topic(topic)?;
        }
        self.check_transactions(topic, accepted(answer)?)
    }

    /// Fails unless a list has the open transactions that the caller may see, in `only_topic` unless that is empty.
    pub(super) fn check_transactions(&self, only_topic: &str, seen: &v1::ListTransactionsResponse) -> Result<()> {
        let is_listed = |(name, open): &(&String, &Open)| {
            self.require_transactional_id(name).or_else(|_| self.require_for_cluster(Right::Monitor)).is_ok()
                && (only_topic.is_empty() || open.parts.iter().any(|(topic, ..)| topic == only_topic))
        };
        let due = self.transactions.iter().filter(is_listed).map(|(name, open)| {
            let parts = open.parts.iter().filter(|(topic, ..)| self.require(Right::Monitor, topic).is_ok()).cloned();
            let part = |(topic, partition, subscription)| v1::TransactionPart { topic, partition, subscription };
            v1::TransactionStatus {
                id: open.id.clone(),
                name: name.clone(),
                state: "open".to_owned(),
                age: Some(duration_to_wire(self.now.since(open.began_at))),
                timeout: Some(duration_to_wire(open.timeout)),
                parts: parts.map(part).collect(),
                commits_offsets: open.commits_offsets,
            }
        });
        let mut sorted = seen.transactions.clone();
        sorted.sort_by_key(|status| status.name.clone());
        for status in &mut sorted {
            status.parts.sort_by_key(|part| (part.topic.clone(), part.partition, part.subscription.clone()));
        }
        same("the transactions", sorted, due.collect())?;
        let is_in_order = seen.transactions.is_sorted_by_key(|status| self.transactions[&status.name].began_at);
        ensure!(is_in_order, "the oldest transaction is not the first");
        same("how many transactions there are", seen.total as usize, seen.transactions.len())
    }
}
