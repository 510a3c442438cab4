//! Lookups by time, among messages whose timestamps are wrong.

use anyhow::{Result, ensure};
use tidelog_client::{Message, ProducerOptions, SettingsChange, Timestamp};
use tidelog_proto::wire::v1::fetch_request::From;
use tokio::time::sleep;

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};

fn dated(timestamp: Timestamp, size_bytes: usize) -> Message {
    let mut message = Message::new(vec![0; size_bytes]);
    message.timestamp = Some(timestamp);
    message
}

async fn offset_at(cluster: &Cluster, time: Timestamp) -> Result<u64> {
    let fetched = cluster.fetch(TOPIC, From::Time(time.into()), 1).await?;
    Ok(fetched.messages.first().map_or(fetched.next_offset, |first| first.offset))
}

pub(super) async fn message_dated_2099_spoils_no_lookup_in_any_tier(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange { segment_bytes: Some(1 << 20), ..SettingsChange::default() }).await?;
    let (producer, mut times) = (cluster.client.producer(TOPIC, ProducerOptions::default()).await?, Vec::new());
    for offset in 0..24 {
        let now = Timestamp::from(cluster.env.clock.now());
        let timestamp = match offset {
            2 | 15 => "2099-01-01T00:00:00Z".parse()?,
            9 => now.plus(600 * SECOND),
            _ => now,
        };
        // So large that a lookup has more than one read to pass.
        producer.send(dated(timestamp, 120_000)).await?.await?;
        times.push(now);
        sleep(2 * SECOND).await;
    }
    let now = Timestamp::from(cluster.env.clock.now());
    times.push(now);
    for is_tiered in [false, true] {
        for (offset, time) in (0..).zip(&times) {
            let found = offset_at(cluster, *time).await?;
            ensure!(found == offset, "the time of offset {offset} leads to {found}, tiered or not: {is_tiered}");
        }
        ensure!(offset_at(cluster, now.plus(3_600 * SECOND)).await? == 24);
        cluster.client.offload_topic(TOPIC).await?;
        let is_offloaded =
            async || cluster.partition().is_ok_and(|it| cluster.metadata.catalog().tiered_end(&it).0 == 24);
        until("the topic is tiered", is_offloaded).await?;
    }
    Ok(())
}

pub(super) async fn messages_that_are_all_dated_ahead_or_back_are_found_by_their_dates(
    cluster: &Cluster,
) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let producer = cluster.client.producer(TOPIC, ProducerOptions::default()).await?;
    let year = |year: u32| format!("{year}-01-01T00:00:00Z").parse::<Timestamp>();
    for dated_in in [2001, 2002, 2003, 2091, 2092, 2093] {
        producer.send(dated(year(dated_in)?, 1)).await?.await?;
    }
    for (sought, offset) in [(2000, 0), (2002, 1), (2004, 3), (2090, 3), (2092, 4), (2094, 6)] {
        ensure!(offset_at(cluster, year(sought)?).await? == offset, "in {sought}");
    }
    Ok(())
}
