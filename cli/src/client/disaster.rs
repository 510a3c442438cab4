//! `tidelog cluster recover` and `reopen`: the two commands for data that is gone for good. Each says what is lost.

use std::ops::Range;
use std::time::Duration;

use anyhow::{bail, ensure};
use bookkeeper_lite::{Restored, RestoredPartition};
use clap::Subcommand;
use futures::future::join_all;
use serde_json::json;
use tidelog_client::{Client, ClientOptions, Loss};
use tidelog_env::Env;
use tidelog_node::bucket::Buckets;
use tidelog_proto::Offset;
use tidelog_stores::{Stores, canonical_url};

use super::{Common, topic_name};
use crate::exit::note;
use crate::output::{cell, counted, print, print_json, progress, titled_table};

/// How long a broker of the lost cluster gets to show that it is not lost.
const SIGN_OF_LIFE: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub(crate) enum Disaster {
    /// After the loss of every metadata node and bookie, prepare the bucket for a new cluster to start from
    Recover {
        /// The lost cluster's object store
        #[arg(long, value_name = "URL", value_parser = canonical_url)]
        store: String,
        /// Say what would come back, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// State what a topic has lost with bookies that are gone for good, and reopen its partitions without it
    Reopen {
        /// The topic's name, or `$transactions` for the coordinators
        #[arg(value_parser = reopenable_name)]
        topic: String,
        /// An object that an error has named as damaged or missing; all its messages are lost if it still is
        #[arg(long, value_name = "PATH")]
        object: Vec<String>,
        /// Go on after the statement. Bookies that are down are given up on, even if they come back
        #[arg(long)]
        accept_loss: bool,
    },
}

impl Disaster {
    pub(super) async fn run(self, common: &Common) -> anyhow::Result<()> {
        match self {
            Self::Recover { store, dry_run } => recover(common, &store, dry_run).await,
            Self::Reopen { topic, object, accept_loss } => reopen(common, &topic, &object, accept_loss).await,
        }
    }
}

async fn recover(common: &Common, url: &str, dry_run: bool) -> anyhow::Result<()> {
    let (env, bucket) = (Env::real(), Stores::new().open(url).await?);
    bucket.check().await?;
    let bar = progress(None, "reading the bucket");
    let restored = bookkeeper_lite::restore(&env, &*bucket).await?;
    drop(bar);
    if !dry_run {
        if let Some(address) = living_broker(&restored, &common.server, &common.credentials.options()?).await {
            bail!("cluster {} is not lost: its broker at {address} answers; stop it first", restored.lost_cluster);
        }
        restored.commit(&env, &*bucket).await?;
    }
    if common.json { print_json(&as_json(&restored, dry_run)) } else { print(as_text(&restored, url, dry_run)) }
}

/// One that refuses the token may belong to any cluster, and counts as this one's.
async fn living_broker<'a>(restored: &'a Restored, named: &'a [String], options: &ClientOptions) -> Option<&'a String> {
    let id = &restored.lost_cluster.to_string();
    let asked = restored.lost_brokers.iter().chain(named).map(|address| async move {
        let status = tokio::time::timeout(SIGN_OF_LIFE, async {
            Client::connect_with([address], options.clone()).await?.cluster().await
        });
        let refusal = |error: tidelog_client::Error| error.code == tidelog_client::ErrorCode::Unauthenticated;
        status.await.ok()?.map_or_else(refusal, |cluster| cluster.id == *id).then_some(address)
    });
    join_all(asked).await.into_iter().flatten().next()
}

fn as_json(restored: &Restored, dry_run: bool) -> serde_json::Value {
    let partitions = restored.partitions.iter().map(|partition| {
        let known = partition.lost.iter().map(|hole| json!({ "start": hole.start.0, "end": hole.end.0 }));
        let open = partition.was_open.then(|| json!({ "start": partition.unknown_from.0, "end": null }));
        json!({
            "topic": partition.topic,
            "partition": partition.number,
            "start": partition.offsets.start.0,
            "tiered_end": partition.offsets.end.0,
            "lost": known.chain(open).collect::<Vec<_>>(),
            "unknown_from": partition.unknown_from.0,
            "resumes_at": partition.resumes_at.0,
        })
    });
    json!({
        "recovered": !dry_run,
        "snapshot_at": restored.snapshot_at.map(|time| time.to_string()),
        "partitions": partitions.collect::<Vec<_>>(),
        "problems": restored.problems,
    })
}

fn as_text(restored: &Restored, url: &str, dry_run: bool) -> String {
    let span =
        |offsets: &Range<Offset>| (!offsets.is_empty()).then(|| format!("{}-{}", offsets.start, offsets.end.0 - 1));
    let rows = restored.partitions.iter().map(|partition| {
        let RestoredPartition { topic, number, offsets, lost, unknown_from, was_open, resumes_at } = partition;
        let rest = format!("{} from {unknown_from} on", if *was_open { "all" } else { "any" });
        let lost: Vec<_> = lost.iter().filter_map(span).chain([rest]).collect();
        [topic.clone(), number.to_string(), cell(span(offsets)), lost.join(", "), resumes_at.to_string()]
    });
    let mut lines = vec![titled_table(["TOPIC", "PARTITION", "OFFSETS", "LOST", "RESUMES AT"], rows)];
    lines.push(
        "\nThe bucket cannot tell how many messages came after the last that it knows of. \"all\" marks a partition \
         that had an open segment there, and \"any\" one that may have been written since the snapshot."
            .into(),
    );
    lines.push(match restored.snapshot_at {
        Some(time) => {
            format!("Topics and settings are as of {time}, or of their last tiered segment if that is later.")
        }
        None => "There is no snapshot, so only topics with a tiered segment are back.".to_owned(),
    });
    lines.extend(
        restored.problems.iter().map(|problem| format!("Left out, and deleted by the new cluster: {problem}.")),
    );
    lines.push(match dry_run {
        true => "\nNothing has been changed.".to_owned(),
        false => format!("\nNow start a cluster with empty data directories and --store {url}"),
    });
    lines.join("\n")
}

async fn reopen(common: &Common, topic: &str, objects: &[String], accept_loss: bool) -> anyhow::Result<()> {
    let client = common.connect().await?;
    let mut answer = client.reopen_topic(topic, objects, None).await?;
    answer.losses.iter().for_each(|loss| note(format_args!("partition {}: {}", loss.partition, describe(loss))));
    if accept_loss && !answer.losses.is_empty() {
        answer = client.reopen_topic(topic, objects, Some(&answer.statement)).await?;
    }
    let is_sound = answer.reopened || answer.losses.is_empty();
    let mut partitions: Vec<_> = answer.losses.iter().map(|loss| loss.partition).collect();
    partitions.dedup();
    let partitions = counted(partitions.len() as u64, "partition");
    let printed = match (common.json, answer.reopened) {
        (true, _) => print_json(&answer),
        (false, true) => print(format_args!("reopened {partitions} of topic {topic}")),
        (false, false) if is_sound => print(format_args!("topic {topic} has lost nothing that needs reopening")),
        (false, false) => Ok(()),
    };
    ensure!(is_sound, "nothing has been changed; bring the bookies back, or reopen {partitions} with --accept-loss");
    printed
}

fn describe(&Loss { start, end, .. }: &Loss) -> String {
    match end {
        None => format!("whatever was confirmed from offset {start} on is lost, and new messages come after a jump"),
        Some(end) if end > start => format!("offsets {start} to {} are lost", end - 1),
        Some(_) => "no message is lost, but one that is sent again may be stored twice".to_owned(),
    }
}

fn reopenable_name(text: &str) -> tidelog_proto::Result<String> {
    if text == tidelog_metadata::COORDINATORS { Ok(text.to_owned()) } else { topic_name(text) }
}
