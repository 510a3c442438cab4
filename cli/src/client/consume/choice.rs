//! Which of the messages that are read are shown, and what a schema registry makes of them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::{Arc, Once};

use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use tidelog_client::subscription::Filter;
use tidelog_client::{Client, ConsumerOptions, Message, Offset, Position, Timestamp};
use tidelog_proto::json::{Decoded, DecodedPart, parse_filter};
use tidelog_schemas::Registry;

use crate::client::CALLS_AT_ONCE;
use crate::exit::note;

#[derive(Args)]
pub(super) struct Choice {
    /// Only messages with this key, as it is stored or as it is decoded
    #[arg(long, value_name = "K", conflicts_with = "group")]
    key: Option<String>,
    /// Only messages that pass, as for a subscription: '{"headers": {"type": ["paid", "refunded"]}}'
    #[arg(long, value_name = "JSON", value_parser = parse_filter, conflicts_with = "group")]
    filter: Option<Filter>,
    /// Start with the newest N messages of all partitions together
    #[arg(long, value_name = "N", conflicts_with_all = ["group", "from"])]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=10_000_000))]
    last: Option<u64>,
    #[arg(skip)]
    pub(super) registry: Option<Arc<Registry>>,
    #[arg(skip = Once::new())]
    doubt: Once,
}

impl Choice {
    pub(super) fn takes_all(&self) -> bool {
        self.key.is_none() && self.filter.is_none()
    }

    /// `None` if the message is not to be shown. Without a registry, nothing of it is decoded.
    pub(super) async fn pick(&self, message: &Message) -> Option<Decoded> {
        if self.filter.as_ref().is_some_and(|filter| !filter.passes(message)) {
            return None;
        }
        let mut decoded = Decoded::default();
        if let Some(registry) = &self.registry {
            decoded = registry.prepare(message).await.decode();
            if message.body.is_some() && decoded.body.is_none() {
                decoded.body = Some(DecodedPart::Failure { error: "it names no schema".to_owned() });
            }
        }
        let is_its_key = |key: &String| {
            let is_it = |text: &str| text == key || serde_json::from_str(text).is_ok_and(|it: String| it == *key);
            message.key.as_deref() == Some(key.as_bytes())
                || decoded.key.as_ref().is_some_and(|it| it.text().is_ok_and(is_it))
        };
        if self.key.as_ref().is_none_or(is_its_key) {
            return Some(decoded);
        }
        if let Some(DecodedPart::Failure { error }) = &decoded.key {
            self.doubt.call_once(|| {
                note(format_args!("warning: --key passes over messages whose keys are not decoded: {error}"))
            });
        }
        None
    }

    /// Where `--last` begins in each of these partitions, or in all. It reads the candidates once, and keeps only their places.
    pub(super) async fn starts(
        &self,
        client: &Client,
        topic: &str,
        only: &[u32],
        options: ConsumerOptions,
    ) -> anyhow::Result<BTreeMap<u32, Offset>> {
        let Some(last) = self.last else { return Ok(BTreeMap::new()) };
        let mut starts = BTreeMap::new();
        if self.takes_all() {
            let all = client.topic(topic).await?.partitions.into_iter().map(|it| it.partition);
            let chosen = stream::iter(all.filter(|it| only.is_empty() || only.contains(it)));
            let start = async |partition| anyhow::Ok((partition, client.offset_of_last(topic, partition, last).await?));
            starts = chosen.map(start).buffered(CALLS_AT_ONCE).try_collect().await?;
        }
        let options = options.from(Position::Earliest).resume(starts.clone()).until_end(true);
        let (mut consumer, mut newest, mut times) =
            (client.consumer(topic, options).await?, BinaryHeap::new(), BTreeMap::new());
        while let Some(stored) = consumer.next().await? {
            starts.insert(stored.partition, stored.offset + 1);
            // A partition's log has the last word where its timestamps go back.
            let time: &mut Option<Timestamp> = times.entry(stored.partition).or_default();
            *time = stored.message.timestamp.max(*time);
            if self.takes_all() || self.pick(&stored.message).await.is_some() {
                newest.push(Reverse((*time, stored.partition, stored.offset)));
            }
            if newest.len() as u64 > last {
                newest.pop();
            }
        }
        for Reverse((_, partition, offset)) in newest {
            starts.entry(partition).and_modify(|start| *start = offset.min(*start));
        }
        Ok(starts)
    }
}
