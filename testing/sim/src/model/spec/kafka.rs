//! Transactions through Kafka's door, as far as its requests differ from the native ones.

use anyhow::{Result, ensure};
use kafka_protocol::ResponseError;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode};

use super::transactions::Ending;
use super::{Answer, Model, accepted, refuse_if, same};

/// A part of a transaction, which a producer adds before it uses that under the first protocol.
#[derive(Clone, Debug)]
pub(crate) enum Part {
    Partition(String, u32),
    Offsets,
}

/// The answer to a fetch of what is committed.
#[derive(Clone, Debug, Default)]
pub(crate) struct CommittedPage {
    /// Those of the messages from the offset that was asked for.
    pub(crate) offsets: Vec<u64>,
    pub(crate) stable_offset: u64,
    pub(crate) high_watermark: u64,
}

/// The native refusals that one of Kafka's may stand for.
pub(crate) fn meanings(error: ResponseError) -> Vec<Error> {
    use ErrorCode::*;
    let codes: &[_] = match error {
        ResponseError::ProducerFenced => &[ProducerFenced, TransactionExpired, TransactionEnded],
        ResponseError::InvalidProducerEpoch => {
            &[ProducerFenced, TransactionExpired, TransactionEnded, TransactionAborted]
        }
        ResponseError::InvalidTxnState => &[Conflict, TransactionAborted],
        ResponseError::TransactionAbortable => &[Conflict],
        ResponseError::InvalidProducerIdMapping => &[TransactionNotFound],
        ResponseError::OffsetOutOfRange => &[OffsetOutOfRange],
        _ => &[OutcomeUnknown],
    };
    codes.iter().map(|code| Error::new(*code, error.to_string())).collect()
}

impl Model {
    pub(crate) fn add_part(
        &mut self,
        (transaction, part): &(v1::Transaction, Part),
        answer: &Answer<()>,
    ) -> Result<()> {
        self.producer(transaction, answer)?.check_current(transaction)?;
        let open = self.open(&transaction.name);
        match part {
            Part::Partition(topic, partition) => _ = open.parts.insert((topic.clone(), *partition, String::new())),
            Part::Offsets => open.commits_offsets = true,
        }
        accepted(answer).copied()
    }

    /// A step that adds no part by itself.
    pub(crate) fn step_in_added(&mut self, request: &v1::StepRequest, answer: &Answer<v1::StepResponse>) -> Result<()> {
        let (transaction, actions) = (request.transaction.clone().unwrap_or_default(), request.actions.clone());
        self.producer(&transaction, answer)?.check_current(&transaction)?;
        let actions = actions.unwrap_or_default();
        let (parts, open) = (self.vet_actions(&actions)?, self.transactions.get(&transaction.name));
        let is_added =
            open.is_some_and(|it| parts.is_subset(&it.parts) && (it.commits_offsets || actions.commit.is_empty()));
        refuse_if(!is_added, ErrorCode::Conflict)?;
        self.step(request, answer)
    }

    /// EndTxn under the second protocol. A producer that has been fenced is told so, whatever it asks.
    pub(crate) fn end_raising_epoch(
        &mut self,
        (transaction, is_commit): &(v1::Transaction, bool),
        answer: &Answer<Option<v1::Transaction>>,
    ) -> Result<()> {
        let producer = self.producer(transaction, answer)?;
        refuse_if(producer.is_fenced(transaction), ErrorCode::ProducerFenced)?;
        // As in Kafka, a transaction without a step can only be aborted.
        let is_empty =
            producer.current.as_ref() == Some(transaction) && !self.transactions.contains_key(&transaction.name);
        refuse_if(is_empty && *is_commit, ErrorCode::Conflict)?;
        self.end(&Some(transaction.clone()), if *is_commit { Ending::Committed } else { Ending::Aborted }, answer)
    }

    /// EndTxn under the first, after which the next transaction looks the same.
    pub(crate) fn end_keeping_epoch(
        &mut self,
        (transaction, is_commit): &(v1::Transaction, bool),
        answer: &Answer<()>,
    ) -> Result<()> {
        let (producer, name) = (self.producer(transaction, answer)?, &transaction.name);
        refuse_if(producer.is_fenced(transaction), ErrorCode::ProducerFenced)?;
        let wanted = if *is_commit { Ending::Committed } else { Ending::Aborted };
        if producer.current.as_ref() == Some(transaction) && self.transactions.contains_key(name) {
            self.conclude(name, wanted);
            self.producers.entry(name.clone()).or_default().current = Some(transaction.clone());
        } else if !producer.is_repeat(transaction, wanted)? {
            producer.check_current(transaction)?;
            refuse_if(true, ErrorCode::Conflict)?;
        }
        accepted(answer).copied()
    }

    pub(crate) fn fetch_committed(
        &mut self,
        (topic, partition, from): &(String, u32, u64),
        answer: &Answer<CommittedPage>,
    ) -> Result<()> {
        let log = self.topic(topic)?.log(*partition)?;
        refuse_if(!(log.start..=log.next_offset()).contains(from), ErrorCode::OffsetOutOfRange)?;
        let CommittedPage { offsets, stable_offset, high_watermark } = accepted(answer)?;
        same("the ends", (*stable_offset, *high_watermark), (log.end, log.next_offset()))?;
        let due = Vec::from_iter(log.read(from.., None).map(|(offset, _)| offset));
        ensure!(due.starts_with(offsets), "it has {offsets:?}, of {due:?}");
        Ok(())
    }
}
