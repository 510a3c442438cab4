//! The requests behind `kafka-transactions.sh`.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_transactions_response::{self as described, TopicData};
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    DescribeTransactionsRequest, DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse,
    WriteTxnMarkersRequest, WriteTxnMarkersResponse, list_transactions_response as listed,
};
use tidelog_broker_engine::access::{Use, rules};
use tidelog_proto::wire::state::v1::{Outcome, Transaction, TransactionalId};
use tidelog_proto::{ErrorCode, PartitionId, ProducerId, Timestamp, TransactionId};

use super::{explain, require};

use crate::groups::consumer;
use crate::refusal::{self, Refusal, Refused};
use crate::{Door, text};

/// All that Kafka has, of which the last two never occur here.
const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareCommit",
    "PrepareAbort",
    "CompleteCommit",
    "CompleteAbort",
    "Dead",
    "PrepareEpochFence",
];

/// The transaction that Kafka would describe, and its name for the state.
fn latest(record: &TransactionalId) -> (Option<&Transaction>, &'static str) {
    let is_commit = |transaction: &Transaction| transaction.outcome() == Outcome::Committed;
    let is_present_clients = |last: &&Transaction| [record.holder, record.previous].contains(&last.by);
    match (&record.open, record.ending.last(), record.last.as_ref().filter(is_present_clients)) {
        (Some(open), ..) => (Some(open), "Ongoing"),
        (_, Some(ending), _) => (Some(ending), if is_commit(ending) { "PrepareCommit" } else { "PrepareAbort" }),
        (.., Some(last)) => (Some(last), if is_commit(last) { "CompleteCommit" } else { "CompleteAbort" }),
        _ => (None, "Empty"),
    }
}

fn producer_of(record: &TransactionalId) -> kafka_protocol::messages::ProducerId {
    (record.holder.unwrap_or_default().producer as i64).into()
}

/// A client asks every broker, so each lists what it coordinates.
pub(crate) async fn list(door: &Door, request: ListTransactionsRequest) -> ListTransactionsResponse {
    let (view, now) = (door.latest_view(Use::See).await, Timestamp::from(door.engine.env.clock.now()));
    let listing = async {
        let pattern = request
            .transactional_id_pattern
            .as_deref()
            .filter(|pattern| !pattern.is_empty())
            .map(crate::pattern::compile)
            .transpose()?;
        let records = door
            .services
            .transactions
            .list_ids(&door.caller, |coordinator| view.check_leader(coordinator).is_ok())
            .await;
        let (states, producers) = (
            BTreeSet::from_iter(request.state_filters.iter().map(|it| it.as_str())),
            BTreeSet::from_iter(&request.producer_id_filters),
        );
        let is_wanted = |record: &TransactionalId| {
            let (transaction, state) = latest(record);
            (states.is_empty() || states.contains(state))
                && (producers.is_empty() || producers.contains(&producer_of(record)))
                && (request.duration_filter < 0
                    || now.0 - transaction.map_or(-1, |it| it.began_at) > request.duration_filter)
                && pattern.as_ref().is_none_or(|pattern| pattern.is_match(&record.name))
        };
        Ok(Vec::from_iter(records.map_err(|error| explain(error, true))?.into_iter().filter(is_wanted)))
    };
    let found: Refused<_> = listing.await;

    let states = found.iter().flatten().map(|record| {
        let state = listed::TransactionState::default().with_transactional_id(text(&record.name));
        state.with_producer_id(producer_of(record)).with_transaction_state(latest(record).1.into())
    });
    let unknown = request.state_filters.iter().filter(|state| !STATES.contains(&state.as_str())).cloned();
    ListTransactionsResponse::default()
        .with_error_code(refusal::code(&found))
        .with_unknown_state_filters(unknown.collect())
        .with_transaction_states(states.collect())
}

pub(crate) async fn describe(door: &Door, request: DescribeTransactionsRequest) -> DescribeTransactionsResponse {
    let mut states = Vec::new();
    for name in BTreeSet::from_iter(request.transactional_ids) {
        let state = describe_one(door, &name).await;
        let state = state
            .unwrap_or_else(|refusal| described::TransactionState::default().with_error_code(refusal.error.code()));
        states.push(state.with_transactional_id(name));
    }
    DescribeTransactionsResponse::default().with_transaction_states(states)
}

async fn describe_one(door: &Door, name: &str) -> Refused<described::TransactionState> {
    require(door, Use::See, name)?;
    let record = door.services.transactions.describe(&door.caller, name).await.map_err(|error| explain(error, true))?;
    let record =
        record.ok_or_else(|| Refusal::new(ResponseError::TransactionalIdNotFound, "nobody has used it lately"))?;
    let ((transaction, state), catalog) = (latest(&record), door.services.catalogs.current());

    let partitions = transaction.into_iter().flat_map(|it| &it.parts).flat_map(|parts| &parts.partitions);
    let topics = consumer::by_topic(&catalog, partitions.map(|id| PartitionId(*id)));
    let topics = topics.filter(|(topic, _)| door.caller.may(rules::SEE_TOPIC.on(&topic.name)));
    Ok(described::TransactionState::default()
        .with_transaction_state(state.into())
        .with_transaction_timeout_ms(record.timeout_ms as i32)
        .with_transaction_start_time_ms(transaction.map_or(-1, |it| it.began_at))
        .with_producer_id(producer_of(&record))
        .with_producer_epoch(record.holder.unwrap_or_default().epoch as i16)
        .with_topics(
            topics
                .map(|(topic, numbers)| TopicData::default().with_topic(text(&topic.name)).with_partitions(numbers))
                .collect(),
        ))
}

/// A marker in one partition would tear its transaction, so the whole of that is aborted.
pub(crate) async fn write_markers(door: &Door, request: WriteTxnMarkersRequest) -> WriteTxnMarkersResponse {
    let mut results = Vec::new();
    for marker in request.markers {
        let code = refusal::code(&abort(door, &marker).await);
        let topics = marker.topics.into_iter().map(|topic| {
            let partition =
                |number| WritableTxnMarkerPartitionResult::default().with_partition_index(number).with_error_code(code);
            WritableTxnMarkerTopicResult::default()
                .with_name(topic.name)
                .with_partitions(topic.partition_indexes.into_iter().map(partition).collect())
        });
        results.push(
            WritableTxnMarkerResult::default().with_producer_id(marker.producer_id).with_topics(topics.collect()),
        );
    }
    WriteTxnMarkersResponse::default().with_markers(results)
}

async fn abort(door: &Door, marker: &WritableTxnMarker) -> Refused<()> {
    if marker.transaction_result {
        return Err(Refusal::new(ResponseError::ClusterAuthorizationFailed, "only its producer commits a transaction"));
    }
    let whichever = TransactionId { producer: ProducerId(marker.producer_id.0 as u64), number: 0 };
    match door.services.transactions.force_abort(&door.caller, whichever).await {
        // It is over, or an orphan that its partition is about to abort.
        Err(error) if error.code == ErrorCode::TransactionNotFound => Ok(()),
        aborted => aborted.map_err(|error| match error.code {
            ErrorCode::PermissionDenied => Refusal::new(ResponseError::ClusterAuthorizationFailed, error),
            _ => error.into(),
        }),
    }
}
