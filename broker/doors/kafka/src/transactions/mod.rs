//! Transactions, by both of Kafka's protocols. Any broker serves any request, and passes it on to the coordinator.
//!
//! Under the first protocol a producer adds each partition and group before it uses them, and keeps its epoch. Under the
//! second (KIP-890) a publish or a commit adds its own, and every end raises the epoch. A request's version tells which.

pub(super) mod admin;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest, AddPartitionsToTxnResponse,
    EndTxnRequest, EndTxnResponse, InitProducerIdRequest, InitProducerIdResponse, ProducerId,
};
use tidelog_broker_engine::access::{Need, Use};
use tidelog_broker_engine::services::transactions::Protocol;
use tidelog_proto::wire::state::v1::Holder;
use tidelog_proto::wire::v1::Transaction;
use tidelog_proto::{Error, ErrorCode, limits};

use super::refusal::{self, Refusal, Refused};
use super::{Door, groups, millis};

/// The transaction that a request names.
pub(super) fn named(door: &Door, name: &str, producer: ProducerId, epoch: i16) -> Refused<Transaction> {
    require(door, Use::Publish, name)?;
    Ok(Transaction { name: name.to_owned(), producer: producer.0 as u64, epoch: epoch as u32 })
}

pub(super) fn require(door: &Door, purpose: Use, name: &str) -> Refused<()> {
    let forbidden = |error| Refusal::new(ResponseError::TransactionalIdAuthorizationFailed, error);
    door.caller.require(Need::Transaction(purpose, name)).map_err(forbidden)
}

/// Kafka's name for a coordinator's refusal. Earlier versions of a request do not know the one for fencing.
pub(super) fn explain(error: Error, knows_fencing: bool) -> Refusal {
    let code = match error.code {
        ErrorCode::ProducerFenced | ErrorCode::TransactionExpired | ErrorCode::TransactionEnded if knows_fencing => {
            ResponseError::ProducerFenced
        }
        ErrorCode::Conflict | ErrorCode::TransactionAborted => ResponseError::InvalidTxnState,
        ErrorCode::TooLarge => ResponseError::PolicyViolation,
        code if code.is_transient() => ResponseError::CoordinatorLoadInProgress,
        _ => return error.into(),
    };
    Refusal::new(code, error)
}

pub(super) async fn init_producer(door: &Door, request: InitProducerIdRequest, version: i16) -> InitProducerIdResponse {
    let holder = match &request.transactional_id {
        Some(name) => take(door, name, &request, version).await,
        // An id is random, as a native producer's is, so it needs no record anywhere.
        None => match door.caller.require(Need::Somewhere(Use::Publish)) {
            Ok(()) => Ok(Holder { producer: door.engine.env.random.next_u64() >> 1, epoch: 0 }),
            Err(error) => Err(Refusal::new(ResponseError::ClusterAuthorizationFailed, error)),
        },
    };
    let (producer, epoch) = holder.as_ref().map_or((-1, -1), |it| (it.producer as i64, it.epoch as i16));
    InitProducerIdResponse::default()
        .with_error_code(refusal::code(&holder))
        .with_producer_id(producer.into())
        .with_producer_epoch(epoch)
}

async fn take(door: &Door, name: &str, request: &InitProducerIdRequest, version: i16) -> Refused<Holder> {
    let Transaction { name, producer, epoch } = named(door, name, request.producer_id, request.producer_epoch)?;
    let (timeout, has_earlier) = (millis(request.transaction_timeout_ms), request.producer_id.0 != -1);
    if has_earlier != (request.producer_epoch != -1) {
        return Err(Refusal::new(ResponseError::InvalidRequest, "a producer id and an epoch go together"));
    }
    if !name.is_empty() && !limits::TRANSACTION_TIMEOUT.contains(&timeout) {
        return Err(Refusal::new(ResponseError::InvalidTransactionTimeout, "the timeout must be 1 ms to 24 hours"));
    }
    let begun = door.services.transactions.begin(
        &door.caller,
        Some(name),
        timeout,
        has_earlier.then_some(Holder { producer, epoch }),
    );
    begun
        .await
        .map(|it| Holder { producer: it.producer, epoch: it.epoch })
        .map_err(|error| explain(error, version >= 4))
}

/// All are added, or none.
pub(super) async fn add_partitions(
    door: &Door,
    request: AddPartitionsToTxnRequest,
    version: i16,
) -> AddPartitionsToTxnResponse {
    let asked = || {
        request
            .v3_and_below_topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|number| (topic.name.as_str(), *number)))
    };
    let view = door.view_of(Use::Publish, asked().map(|(topic, number)| (topic.into(), number)).collect()).await;
    let find = |(topic, number)| Ok((&**view.topic(topic)?, view.partition(topic, number)?.number));
    let found = Vec::from_iter(asked().map(|it| find(it).map_err(groups::unless_undecided)));

    let transaction = named(
        door,
        &request.v3_and_below_transactional_id,
        request.v3_and_below_producer_id,
        request.v3_and_below_producer_epoch,
    );
    let adding = async {
        let not_attempted = |_| Refusal::new(ResponseError::OperationNotAttempted, "another partition was refused");
        let (transaction, partitions) =
            (transaction.clone()?, found.iter().cloned().collect::<Refused<Vec<_>>>().map_err(not_attempted)?);
        door.services
            .transactions
            .add(&door.caller, &transaction, &partitions, false)
            .await
            .map_err(|error| explain(error, version >= 2))
    };
    let added = adding.await;

    let mut codes = found
        .iter()
        .map(|it| if it.is_err() && transaction.is_ok() { refusal::code(it) } else { refusal::code(&added) });
    let topics = request.v3_and_below_topics.iter().map(|topic| {
        let results = topic.partitions.iter().zip(&mut codes).map(|(number, code)| {
            AddPartitionsToTxnPartitionResult::default().with_partition_index(*number).with_partition_error_code(code)
        });
        AddPartitionsToTxnTopicResult::default()
            .with_name(topic.name.clone())
            .with_results_by_partition(results.collect())
    });
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics.collect())
}

pub(super) async fn add_offsets(door: &Door, request: AddOffsetsToTxnRequest, version: i16) -> AddOffsetsToTxnResponse {
    let adding = async {
        let transaction = named(door, &request.transactional_id, request.producer_id, request.producer_epoch)?;
        groups::require(door, Use::Acknowledge, &request.group_id)?;
        door.services
            .transactions
            .add(&door.caller, &transaction, &[], true)
            .await
            .map_err(|error| explain(error, version >= 2))
    };
    AddOffsetsToTxnResponse::default().with_error_code(refusal::code(&adding.await))
}

pub(super) async fn end(door: &Door, request: EndTxnRequest, version: i16) -> EndTxnResponse {
    let ending = async {
        let transaction = named(door, &request.transactional_id, request.producer_id, request.producer_epoch)?;
        let protocol = if version >= 5 { Protocol::KafkaSecond } else { Protocol::KafkaFirst };
        let next = door.services.transactions.end(&door.caller, &transaction, request.committed, protocol).await;
        let fenced = || Error::new(ErrorCode::ProducerFenced, "another producer has taken the transactional id");
        next.and_then(|next| next.ok_or_else(fenced)).map_err(|error| explain(error, version >= 2))
    };
    match ending.await {
        Ok(next) if version >= 5 => EndTxnResponse::default()
            .with_producer_id((next.producer as i64).into())
            .with_producer_epoch(next.epoch as i16),
        ended => EndTxnResponse::default().with_error_code(refusal::code(&ended)),
    }
}
