//! Reads a transaction that is one request, and writes the list of those that are not over.

use bytes::Bytes;
use serde::Serialize;
use utoipa::ToSchema;

use super::publish::read_messages;
use super::read::{Field, Json};
use super::write::{seconds, unless_empty};
use crate::transaction::Actions;
use crate::wire::v1;
use crate::{Error, Result, Timestamp, limits};

/// Reads and checks a request that arrived at `now`.
pub fn parse_actions(request: &Bytes, now: Timestamp) -> Result<Actions> {
    let wanted = r#"{"publish": [{"topic": "orders", "messages": [{"body": "hello"}]}]}"#;
    let document =
        Json::document(request)?.ok_or_else(|| Error::invalid(format!("the request is empty; send {wanted}")))?;
    let ([publish, ack, commit], mut actions) = (document.fields(["publish", "ack", "commit"])?, Actions::default());

    // Each list is checked as it grows, so that the next cannot take its limits again.
    each(publish, |it| {
        let [topic, messages] = it.fields(["topic", "messages"])?;
        actions.publish.push((text(topic)?, needed(messages, |all| read_messages(request, all, now))?));
        actions.check_size()
    })?;
    each(ack, |it| {
        let [topic, subscription, receipts] = it.fields(["topic", "subscription", "receipts"])?;
        let receipts = list(receipts, limits::DELIVERIES, |receipt| Ok(receipt.text()?.into_owned()))?;
        actions.ack.push(v1::Acknowledgement { topic: text(topic)?, subscription: text(subscription)?, receipts });
        actions.check_size()
    })?;
    each(commit, |it| {
        let [group, offsets] = it.fields(["group", "offsets"])?;
        let offsets = list(offsets, limits::COMMIT_OFFSETS, read_offset)?;
        actions.commit.push(v1::OffsetCommit { group: text(group)?, member_id: 0, offsets });
        actions.check_size()
    })?;
    Ok(actions)
}

fn read_offset(object: Json<'_>) -> Result<v1::PartitionOffset> {
    let [topic, partition, offset] = object.fields(["topic", "partition", "offset"])?;
    Ok(v1::PartitionOffset {
        topic: text(topic)?,
        partition: needed(partition, Json::count)?,
        offset: needed(offset, Json::count)?,
    })
}

fn each<'a>(field: Field<'a>, mut visit: impl FnMut(Json<'a>) -> Result<()>) -> Result<()> {
    let mut count = 0;
    let numbered = |item| {
        count += 1;
        visit(item).map_err(|error| error.within(format_args!("item {}", count - 1)))
    };
    field.read(|all| all.one_or_many(numbered)).map(drop)
}

fn list<'a, T>(field: Field<'a>, most: usize, read: impl Fn(Json<'a>) -> Result<T>) -> Result<Vec<T>> {
    let mut items = Vec::new();
    each(field, |item| {
        items.push(read(item)?);
        if items.len() > most { Err(Error::too_large(format!("there may be at most {most}"))) } else { Ok(()) }
    })?;
    Ok(items)
}

fn text(field: Field<'_>) -> Result<String> {
    Ok(needed(field, Json::text)?.into_owned())
}

fn needed<'a, T>(field: Field<'a>, read: impl FnOnce(Json<'a>) -> Result<T>) -> Result<T> {
    field.read(read)?.ok_or_else(|| Error::invalid(format!("`{}` is missing", field.name)))
}

/// Transactions that are not over.
pub fn transactions(listed: &v1::ListTransactionsResponse) -> impl Serialize + '_ {
    Transactions { transactions: listed.transactions.iter().map(transaction).collect(), total: listed.total }
}

fn transaction(status: &v1::TransactionStatus) -> Transaction<'_> {
    let v1::TransactionStatus { id, name, state, age, timeout, parts, commits_offsets } = status;
    let parts = parts.iter().map(|it| TransactionPart {
        topic: &it.topic,
        partition: it.partition,
        subscription: unless_empty(&it.subscription),
    });
    Transaction {
        id,
        name,
        state,
        age_seconds: *age,
        timeout_seconds: *timeout,
        parts: parts.collect(),
        commits_offsets: *commits_offsets,
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct Transactions<'a> {
    /// The oldest 1,000 at most.
    transactions: Vec<Transaction<'a>>,
    total: u32,
}

#[derive(Serialize, ToSchema)]
struct Transaction<'a> {
    id: &'a str,
    /// Its transactional id. It begins with `~` if a broker has made it up.
    name: &'a str,
    #[schema(pattern = "^(open|committing|aborting)$")]
    state: &'a str,
    #[serde(serialize_with = "seconds")]
    #[schema(value_type = f64)]
    age_seconds: Option<prost_types::Duration>,
    #[serde(serialize_with = "seconds")]
    #[schema(value_type = f64)]
    timeout_seconds: Option<prost_types::Duration>,
    /// The first 100 at most.
    parts: Vec<TransactionPart<'a>>,
    commits_offsets: bool,
}

#[derive(Serialize, ToSchema)]
struct TransactionPart<'a> {
    topic: &'a str,
    partition: u32,
    /// The one that it acks in. Null where it publishes.
    subscription: Option<&'a str>,
}
