//! `tidelog topic`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use tidelog_client::{Client, ErrorCode, Holdup, SettingsChange, Topic, TopicSettings};
use tidelog_proto::json;
use tidelog_proto::units::{format_duration, format_size, parse_duration, parse_size, quoted};

use super::caution::Caution;
use super::deletions::{self, Erasing, Restoring, Which};
use super::{Actions, Common, describe_each, topic_name};
use crate::exit::{Usage, note};
use crate::output::{
    cell, counted, duration_cell, facts, print, print_json, progress, rate_cell, text_cell, titled_table,
};
use tidelog_proto::wire::v1::Partition;

pub(super) const EXAMPLES: &str = "\
Examples:
  tidelog topic create orders --partitions 12 --retention 30d
  tidelog topic describe orders
  tidelog topic alter orders --segment-bytes 64MiB
  tidelog topic grow orders --partitions 24";

const OFFLOAD_PATIENCE: Duration = Duration::from_secs(15);
const OFFLOAD_POLL: Duration = Duration::from_secs(1);

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Create a topic; succeeds too if it exists with the same settings
    Create {
        #[command(flatten)]
        name: Name,
        /// The number of partitions, 1 to 10000 [default: 1]
        #[arg(long, value_name = "N")]
        partitions: Option<u32>,
        #[command(flatten)]
        settings: Settings,
    },
    /// List the topics, with their sizes
    List,
    /// Show a topic's settings, each partition's owner and offsets, and its hottest keys
    Describe(Name),
    /// Change the settings that are given, and keep the others
    Alter {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        caution: Caution,
    },
    /// Add partitions; keys move, and groups go on seeing each key's messages in order
    Grow {
        #[command(flatten)]
        name: Name,
        /// The number of partitions that the topic is to have
        #[arg(long, value_name = "N")]
        partitions: u32,
    },
    /// Seal the open segments, and wait until all that the topic holds now is in the object store
    Offload(Name),
    /// Delete a topic with its messages and subscriptions; it can be restored for a time, a day by default
    Delete {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        erasing: Erasing,
    },
    /// List the deleted topics and subscriptions that can be restored
    Deleted {
        /// Only topics of this name, and its subscriptions
        #[arg(value_parser = topic_name)]
        topic: Option<String>,
    },
    /// Bring a deleted topic back, with its messages, subscriptions and groups' offsets
    Restore {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        restoring: Restoring,
    },
    /// Erase the deleted topics of a name for good; one that is in use is not touched
    Erase {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        caution: Caution,
    },
}

#[derive(Args)]
pub(crate) struct Name {
    /// The topic's name
    #[arg(value_parser = topic_name)]
    topic: String,
}

#[derive(Args, Default)]
pub(crate) struct Settings {
    /// How many bookies hold each message: 1, 3 or 5. A new topic has 3, or 1 under `tidelog dev`
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// How long messages are kept at least. A new topic has 7d
    #[arg(long, value_name = "DURATION|forever", value_parser = super::retention)]
    retention: Option<Duration>,
    /// The most that one partition keeps; 0, as in a new topic, sets no limit
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    retention_bytes: Option<u64>,
    /// Make the topic a table of the last value of each key
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    compact: Option<bool>,
    /// The size at which a segment is sealed. A new topic has 256MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    segment_bytes: Option<u64>,
    /// The age at which a segment is sealed. A new topic has 1h
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    segment_age: Option<Duration>,
    /// How long compaction keeps a tombstone. A new topic has 24h
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    tombstone_grace: Option<Duration>,
    /// Drop messages as soon as every subscription has settled them, whether or not groups have read them
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    drop_settled: Option<bool>,
    /// Apply retention under --compact too, so that it takes a key's last value in the end
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    expire_compacted: Option<bool>,
    /// How long a message is safe from compaction. A new topic has 0s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    compaction_delay: Option<Duration>,
    /// How soon a message is compacted however little is new; 0s, as in a new topic, means a day after its seal
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    compaction_deadline: Option<Duration>,
    /// How much of a large partition must be new for it to be compacted before that. A new topic has 50
    #[arg(long, value_name = "N")]
    dirty_percent: Option<u32>,
    /// Date each message with the time at which it is stored, whatever its producer says
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    append_time: Option<bool>,
    /// How far a producer's timestamp may lie in the past; 0s, as in a new topic, sets no limit
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_timestamp_age: Option<Duration>,
    /// How far it may lie in the future; 0s, as in a new topic, sets no limit
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_timestamp_lead: Option<Duration>,
    /// The largest message. A new topic has 8MiB, which is the most
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_message_bytes: Option<u64>,
}

impl Settings {
    fn change(self, partitions: Option<u32>) -> Result<SettingsChange, Usage> {
        checked(SettingsChange {
            partitions,
            replicas: self.replicas,
            retention: self.retention,
            retention_bytes: self.retention_bytes,
            compact: self.compact,
            segment_bytes: self.segment_bytes,
            segment_age: self.segment_age,
            tombstone_grace: self.tombstone_grace,
            drop_settled: self.drop_settled,
            expire_compacted: self.expire_compacted,
            compaction_delay: self.compaction_delay,
            compaction_deadline: self.compaction_deadline,
            dirty_percent: self.dirty_percent,
            append_time: self.append_time,
            max_timestamp_age: self.max_timestamp_age,
            max_timestamp_lead: self.max_timestamp_lead,
            max_message_bytes: self.max_message_bytes,
        })
    }
}

/// A value that no topic could have is wrong usage, and needs no broker to say so.
pub(super) fn checked(change: SettingsChange) -> Result<SettingsChange, Usage> {
    TopicSettings::default().with(change).map(|_| change).map_err(|error| Usage(error.message))
}

impl Actions<Action> {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let common = &self.common;
        match self.action {
            Action::Create { name, partitions, settings } => {
                let change = settings.change(partitions)?;
                let client = common.connect().await?;
                let answer = client.create_topic(&name.topic, change).await?;
                if change.compact == Some(true) && client.cluster().await.is_ok_and(|cluster| cluster.store.is_none()) {
                    note("warning: the cluster has no object store, so the topic keeps every message until it has one");
                }
                print_change(common, &answer.topic, if answer.created { "was created with" } else { "exists with" })
            }
            Action::List => print_list(common, &common.connect().await?).await,
            Action::Describe(name) => {
                let client = common.connect().await?;
                let topic = match client.topic_with_hot_keys(&name.topic).await {
                    // Keys are part of messages, which not every token that sees the topic may read.
                    Err(error) if error.code == ErrorCode::PermissionDenied => client.topic(&name.topic).await,
                    described => described,
                };
                print_topic(common, &topic?)
            }
            Action::Alter { name, settings, caution } => {
                alter(common, &name.topic, settings.change(None)?, &caution).await
            }
            Action::Grow { name, partitions } => {
                update(common, &name.topic, Settings::default().change(Some(partitions))?).await
            }
            Action::Offload(name) => offload(common, &name.topic).await,
            Action::Delete { name: Name { topic }, erasing } => {
                let client = common.connect().await?;
                let effect = async {
                    Ok(format!("{} topic {topic} with {}", erasing.verb(), belongings(&client, &topic).await?))
                };
                if !erasing.caution.allows(common, effect).await? {
                    return Ok(());
                }
                let kept = client.remove_topic(&topic, erasing.erase).await?;
                deletions::print_deleted(common, ("topic", &topic), kept)
            }
            Action::Deleted { topic } => {
                deletions::print_list(common, &common.connect().await?.deleted(topic.as_deref()).await?)
            }
            Action::Restore { name, restoring } => {
                let topic = common.connect().await?.restore_topic(&name.topic, restoring.options()).await?;
                print_change(common, &topic, "is back with")
            }
            Action::Erase { name: Name { topic }, which, caution } => {
                let client = common.connect().await?;
                if !caution.allows(common, deletions::erasure(&client, (&topic, ""), which.id)).await? {
                    return Ok(());
                }
                let erased = client.erase_topic(&topic, which.id).await?;
                deletions::print_erased(common, ("topic", &topic), &erased)
            }
        }
    }
}

async fn belongings(client: &Client, topic: &str) -> anyhow::Result<String> {
    let messages = json::message_count(&client.topic(topic).await?);
    let subscriptions = client.subscriptions(topic).await?.into_iter().map(|it| format!("subscription {}", it.name));
    let groups = client.groups().await?.into_iter().filter(|group| group.topics.iter().any(|it| it == topic));
    let messages = messages.map_or("its messages".to_owned(), |count| counted(count, "message"));
    let all = [messages]
        .into_iter()
        .chain(subscriptions)
        .chain(groups.map(|it| format!("the offsets of group {:?}", it.name)));
    Ok(Vec::from_iter(all).join(", "))
}

async fn alter(common: &Common, name: &str, change: SettingsChange, caution: &Caution) -> anyhow::Result<()> {
    if change == SettingsChange::default() {
        return Err(Usage("name a setting to change, such as --retention 30d".to_owned()).into());
    }
    if caution.dry_run || caution.asks(common) {
        let before = settings_of(&common.connect().await?.topic(name).await?)?;
        let after = before.changed(change)?;
        let changes =
            after.differences(&before).into_iter().map(|(setting, new, old)| format!("{setting} from {old} to {new}"));
        let changes = Vec::from_iter(changes);
        let effect = match &changes[..] {
            [] => "change nothing".to_owned(),
            _ if keeps_less(&after, &before) => {
                format!("change {}, which may remove messages for good", changes.join(", "))
            }
            _ => format!("change {}", changes.join(", ")),
        };
        if (caution.dry_run || keeps_less(&after, &before)) && !caution.allows(common, async { Ok(effect) }).await? {
            return Ok(());
        }
    }
    update(common, name, change).await
}

fn keeps_less(after: &TopicSettings, before: &TopicSettings) -> bool {
    let limits = |it: &TopicSettings| {
        let (age, size) =
            (it.age_limit().map(|age| age.as_millis()), (it.retention_bytes > 0).then_some(it.retention_bytes.into()));
        [age, size, it.compact.then_some(0), it.drop_settled.then_some(0)].map(|limit| limit.unwrap_or(u128::MAX))
    };
    limits(after).into_iter().zip(limits(before)).any(|(after, before)| after < before)
}

async fn update(common: &Common, name: &str, change: SettingsChange) -> anyhow::Result<()> {
    print_change(common, &common.connect().await?.update_topic(name, change).await?, "has")
}

async fn offload(common: &Common, name: &str) -> anyhow::Result<()> {
    let client = common.connect().await?;
    let asked = client.offload_topic(name).await?;
    let (bar, started) = (progress(None, "{msg}"), tokio::time::Instant::now());
    loop {
        let topic = client.topic(name).await?;
        ensure!(topic.id == asked.id, "topic {name} has been deleted and created again");
        let mut left = 0;
        for (then, now) in asked.partitions.iter().zip(&topic.partitions) {
            let end = then.end.with_context(|| format!("the owner of partition {} did not answer", then.partition))?;
            left += u64::from(now.tiered_end < end);
        }
        if left == 0 {
            return if common.json {
                print_json(&json::topic(&topic))
            } else {
                print(format_args!("topic {name} is tiered"))
            };
        }
        // A failure from before the request may be over by now.
        if started.elapsed() > OFFLOAD_PATIENCE {
            let problem = client.cluster().await?.store.unwrap_or_default().problem;
            ensure!(problem.is_empty(), "tiering fails, and goes on being tried: {problem}");
        }
        bar.set_message(format!("{} left", counted(left, "partition")));
        tokio::time::sleep((started.elapsed() / 4).clamp(OFFLOAD_POLL / 20, OFFLOAD_POLL)).await;
    }
}

fn settings_of(topic: &Topic) -> anyhow::Result<TopicSettings> {
    Ok(topic.settings.unwrap_or_default().try_into()?)
}

fn retention(settings: &TopicSettings) -> String {
    let compacted =
        settings.compact.then(|| format!("compacted, tombstones for {}", format_duration(settings.tombstone_grace)));
    let time = if settings.retention.is_zero() { "forever".to_owned() } else { format_duration(settings.retention) };
    let size = (settings.retention_bytes > 0).then(|| format!("up to {}", format_size(settings.retention_bytes)));
    let settled = settings.drop_settled.then(|| "until settled".to_owned());
    [settings.expires().then_some(time), size, settled, compacted].into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn print_change(common: &Common, topic: &Topic, verb: &str) -> anyhow::Result<()> {
    if common.json {
        return print_json(&json::topic(topic));
    }
    let settings = settings_of(topic)?;
    let (partitions, replicas) = (counted(settings.partitions, "partition"), counted(settings.replicas, "replica"));
    print(format_args!("topic {} {verb} {partitions}, {replicas} and retention {}", topic.name, retention(&settings)))
}

async fn print_list(common: &Common, client: &Client) -> anyhow::Result<()> {
    let topics = client.topics().await?;
    if common.json {
        // `json!` would sort the fields by name.
        return print_json(&BTreeMap::from([("topics", topics.iter().map(json::topic).collect::<Vec<_>>())]));
    }
    let totals = async |name: &str| {
        let topic = client.topic(name).await?;
        let sum = |pick: fn(&Partition) -> u64| format_size(topic.partitions.iter().map(pick).sum());
        let [rate, byte_rate] = rates(&topic);
        Ok([cell(json::message_count(&topic)), sum(|it| it.bookie_bytes), sum(|it| it.tiered_bytes), rate, byte_rate])
    };
    let rows = topics.iter().zip(describe_each(&topics, |topic| totals(&topic.name)).await).map(|(topic, totals)| {
        let (settings, [messages, on_bookies, tiered, rate, byte_rate]) =
            (settings_of(topic)?, totals.unwrap_or(["-"; 5].map(String::from)));
        let [partitions, replicas] = [settings.partitions.to_string(), settings.replicas.to_string()];
        Ok([
            topic.name.clone(),
            partitions,
            replicas,
            retention(&settings),
            messages,
            on_bookies,
            tiered,
            rate,
            byte_rate,
        ])
    });
    let titles =
        ["TOPIC", "PARTITIONS", "REPLICAS", "RETENTION", "MESSAGES", "ON BOOKIES", "TIERED", "MESSAGES/S", "BYTES/S"];
    print(titled_table(titles, rows.collect::<anyhow::Result<Vec<_>>>()?))
}

/// The messages and the bytes that are published a second.
fn rates(topic: &Topic) -> [String; 2] {
    let known = Some(topic).filter(|it| json::is_surveyed(it));
    [rate_cell(known.map(|it| it.messages_per_second)), cell(known.map(|it| format_size(it.bytes_per_second as u64)))]
}

fn print_topic(common: &Common, topic: &Topic) -> anyhow::Result<()> {
    if common.json {
        return print_json(&json::topic(topic));
    }
    let settings = settings_of(topic)?;
    let segments = format!("{} or {}", format_size(settings.segment_bytes), format_duration(settings.segment_age));
    let holders: BTreeSet<_> = topic.partitions.iter().flat_map(|partition| &partition.held_by).cloned().collect();
    let summary = [
        ("topic", topic.name.clone()),
        ("partitions", settings.partitions.to_string()),
        ("replicas", settings.replicas.to_string()),
        ("retention", retention(&settings)),
        ("retention waits for", text_cell(&Vec::from_iter(holders).join(", "))),
        ("segments", segments),
        ("messages", cell(json::message_count(topic))),
        ("published a second", rates(topic).join(" messages, ")),
        ("skew", cell(json::skew(topic).map(|skew| format!("the fullest partition has {skew:.2} times the mean")))),
    ];
    let partitions = topic.partitions.iter().map(|partition| {
        let [number, epoch, start] =
            [partition.partition.into(), partition.epoch, partition.start].map(|n| n.to_string());
        [
            number,
            text_cell(&partition.owner),
            epoch,
            start,
            partition.tiered_end.to_string(),
            cell(partition.end),
            cell(partition.messages),
        ]
    });
    let source = (!topic.mirror_of.is_empty()).then(|| ("mirror of", topic.mirror_of.clone()));
    // The rarer settings, where they are in use.
    let usual = TopicSettings::default().with(settings.in_format_1())?;
    print(facts(
        summary
            .into_iter()
            .chain(source)
            .chain(settings.differences(&usual).into_iter().map(|(name, value, _)| (name, value))),
    ))?;
    print(format_args!(
        "\n{}",
        titled_table(["PARTITION", "OWNER", "EPOCH", "START", "TIERED TO", "END", "MESSAGES"], partitions)
    ))?;
    let holdups = Vec::from_iter(topic.partitions.iter().filter_map(|it| {
        let Holdup { transaction, age, waiting } = it.holdup.clone()?;
        Some([it.partition.to_string(), transaction, duration_cell(age), waiting.to_string()])
    }));
    if !holdups.is_empty() {
        print(format_args!(
            "\n{}",
            titled_table(["PARTITION", "HELD BACK BY TRANSACTION", "FOR", "MESSAGES WAITING"], holdups)
        ))?;
    }
    if topic.hot_keys.is_empty() {
        return Ok(());
    }
    let keys = topic.hot_keys.iter().map(|hot| {
        [quoted(&String::from_utf8_lossy(&hot.key)), hot.partition.to_string(), format!("{:.1}%", hot.share * 100.0)]
    });
    print(format_args!("\n{}", titled_table(["HOT KEY", "PARTITION", "SHARE"], keys)))
}
