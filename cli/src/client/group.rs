//! `tidelog group`.

use clap::{Args, Subcommand};
use serde_json::json;
use tidelog_client::{Client, Group, GroupPartition, Move, Position, Seek};
use tidelog_proto::json;

use super::caution::Caution;
use super::{Actions, describe_each, group_name, position, topic_name};
use crate::exit::note;
use crate::output::{cell, counted, duration_cell, facts, print, print_json, text_cell, titled_table};

pub(super) const EXAMPLES: &str = "\
Examples:
  tidelog group describe billing
  tidelog group seek billing --to 2026-01-31T12:00:00Z --dry-run
  tidelog group seek billing --to 1500 --topic orders --partition 2
  tidelog group redrive billing";

#[derive(Subcommand)]
pub(crate) enum Action {
    /// List the groups, with their lag
    List,
    /// Show a group's members, and its offset and lag in each partition
    Describe(Name),
    /// Move a group's offsets; its members must be stopped
    Seek {
        #[command(flatten)]
        name: Name,
        /// Where to go on; a time is RFC 3339, or before now as in -15m
        #[arg(long, value_name = "earliest|latest|OFFSET|TIME", value_parser = position, allow_hyphen_values = true)]
        to: Position,
        /// Only in this topic, also if the group has never read it [default: all that it has offsets in]
        #[arg(long, value_parser = topic_name)]
        topic: Option<String>,
        /// Only in these partitions of the topic
        #[arg(long, value_name = "N,...", value_delimiter = ',', requires = "topic")]
        partition: Vec<u32>,
        #[command(flatten)]
        caution: Caution,
    },
    /// Give a group its dead letters once more; no other reader sees them
    Redrive(Name),
    /// Forget a group and its offsets; its members must be stopped
    Delete {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        caution: Caution,
    },
}

#[derive(Args)]
pub(crate) struct Name {
    /// The group's name
    #[arg(value_parser = group_name)]
    group: String,
}

impl Actions<Action> {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let (client, as_json) = (self.common.connect().await?, self.common.json);
        match self.action {
            Action::List if as_json => print_json(&json::groups(&client.groups().await?)),
            Action::List => print_list(&client).await,
            Action::Describe(name) if as_json => print_json(&json::group(&client.group(&name.group).await?)),
            Action::Describe(name) => print_group(&client.group(&name.group).await?),
            Action::Seek { name, to, topic, partition, caution } => {
                let seek = Seek::to(to).topic(topic.unwrap_or_default()).partitions(partition);
                let effect = async {
                    print_moves(&client.seek_group(&name.group, seek.clone().dry_run(true)).await?)?;
                    Ok(format!("move group {:?} as shown", name.group))
                };
                if !caution.dry_run {
                    caution.allows(&self.common, effect).await?;
                }
                let moves = client.seek_group(&name.group, seek.clone().dry_run(caution.dry_run)).await?;
                if caution.dry_run {
                    note("this is a dry run: nothing was changed");
                }
                if as_json { print_json(&json::moves(&moves)) } else { print_moves(&moves) }
            }
            Action::Redrive(name) => match client.redrive_group(&name.group).await? {
                redriven if as_json => print_json(&json!({ "redriven": redriven })),
                redriven => print(format_args!("returned {} to the group", counted(redriven, "dead letter"))),
            },
            Action::Delete { name: Name { group }, caution } => {
                let effect = async {
                    Ok(format!(
                        "forget for good the offsets of group {group:?} in {}",
                        text_cell(&client.group(&group).await?.topics.join(", "))
                    ))
                };
                if !caution.allows(&self.common, effect).await? {
                    return Ok(());
                }
                client.delete_group(&group).await?;
                if as_json {
                    return print_json(&json!({ "name": group, "deleted": true }));
                }
                print(format_args!("group {group} was deleted"))
            }
        }
    }
}

fn state(group: &Group) -> String {
    match group.member_count {
        0 => "empty",
        _ if group.rebalancing => "rebalancing",
        _ => "stable",
    }
    .to_owned()
}

fn lag(group: &Group) -> Option<u64> {
    group.partitions.iter().map(|partition| partition.lag).sum()
}

async fn print_list(client: &Client) -> anyhow::Result<()> {
    let groups = client.groups().await?;
    let lags = describe_each(&groups, |group| async { Ok(lag(&client.group(&group.name).await?)) }).await;
    let rows = groups.iter().zip(lags).map(|(group, lag)| {
        [group.name.clone(), state(group), group.member_count.to_string(), group.topics.join(", "), cell(lag.flatten())]
    });
    print(titled_table(["GROUP", "STATE", "MEMBERS", "TOPICS", "LAG"], rows))
}

fn print_group(group: &Group) -> anyhow::Result<()> {
    let summary = [
        ("group", group.name.clone()),
        ("state", state(group)),
        ("lag", cell(lag(group).map(|lag| counted(lag, "message")))),
        ("dead letters", cell((!group.dead_letters_unknown).then_some(group.dead_letters))),
    ];
    print(facts(summary))?;
    if !group.members.is_empty() {
        let members = group.members.iter().map(|member| {
            [
                member.id.clone(),
                text_cell(&member.instance),
                text_cell(&member.label),
                text_cell(&member.coordinator),
                member.partitions.to_string(),
            ]
        });
        print(format_args!(
            "\n{}",
            titled_table(["MEMBER", "INSTANCE", "LABEL", "COORDINATOR", "PARTITIONS"], members)
        ))?;
    }

    let partitions = group.partitions.iter().map(|it| {
        [
            it.topic.clone(),
            it.partition.to_string(),
            cell((!it.uncommitted).then_some(it.committed)),
            cell(it.end),
            cell(it.lag),
            duration_cell(it.lag_time),
            duration_cell(it.time_left),
            text_cell(&it.member),
            remark(it),
        ]
    });
    let titles = ["TOPIC", "PARTITION", "COMMITTED", "END", "LAG", "BEHIND", "KEPT FOR", "MEMBER", ""];
    print(format_args!("\n{}", titled_table(titles, partitions)))
}

fn remark(partition: &GroupPartition) -> String {
    let missed = (partition.missed > 0)
        .then(|| format!("missed {}, which retention removed", counted(partition.missed, "message")));
    let waits = partition.waits_for_growth.then(|| "waits for other partitions, because the topic grew".to_owned());
    missed.into_iter().chain(waits).collect::<Vec<_>>().join("; ")
}

fn print_moves(moves: &[Move]) -> anyhow::Result<()> {
    let rows = moves.iter().map(|Move { topic, partition, from, to, skipped, repeated }| {
        [topic.clone(), partition.to_string(), cell(*from), to.to_string(), cell(*skipped), cell(*repeated)]
    });
    print(titled_table(["TOPIC", "PARTITION", "FROM", "TO", "SKIPS", "REPEATS"], rows))
}
