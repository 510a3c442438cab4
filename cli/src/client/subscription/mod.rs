//! `tidelog subscription`.

mod clearing;
mod printing;
mod redrive;
mod settings;

use clap::{Args, Subcommand};
use serde_json::json;
use tidelog_client::{Client, Offset, Position, Queue, SubscriptionChange, SubscriptionSettings};
use tidelog_proto::wire::v1::PeekResponse;
use tidelog_proto::{check_name, json};

use self::printing::{print_list, print_peeked, print_subscription};
use self::redrive::Redriving;
use self::settings::{Alterable, Fixed};
use super::caution::Caution;
use super::deletions::{self, Erasing, Restoring, Which};
use super::{Actions, position, topic_name};
use crate::exit::Usage;
use crate::output::{counted, print, print_json};
use crate::schema_registry::RegistryArgs;

pub(super) const EXAMPLES: &str = "\
Examples:
  tidelog subscription create orders mail --mode fifo --max-attempts 10
  tidelog subscription describe orders mail
  tidelog subscription explain orders mail --partition 2 --offset 1500
  tidelog subscription seek orders mail --to 2026-01-31T12:00:00Z
  tidelog subscription peek orders mail --dead-letters
  tidelog subscription redrive orders mail --reason timeout --since -2h --rate 50";

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Create a subscription; succeeds too if it exists with the same settings
    Create {
        #[command(flatten)]
        names: Names,
        #[command(flatten)]
        fixed: Fixed,
        #[command(flatten)]
        settings: Alterable,
    },
    /// List a topic's subscriptions, with their backlogs
    List {
        /// The topic's name
        #[arg(value_parser = topic_name)]
        topic: String,
    },
    /// Show a subscription's settings, its counts, and its workers with what each holds
    Describe(Names),
    /// Change the settings that are given, and keep the others
    Alter {
        #[command(flatten)]
        names: Names,
        #[command(flatten)]
        settings: Alterable,
    },
    /// Settle all before a position, and deliver all from it on as new
    Seek {
        #[command(flatten)]
        names: Names,
        /// Where to go on; a time is RFC 3339, or before now as in -15m
        #[arg(long, value_name = "earliest|latest|OFFSET|TIME", value_parser = position, allow_hyphen_values = true)]
        to: Position,
        /// Only in this partition, to an offset
        #[arg(long, value_name = "N")]
        partition: Option<u32>,
        #[command(flatten)]
        caution: Caution,
    },
    /// Show the messages that are next, and change nothing
    Peek {
        #[command(flatten)]
        names: Names,
        /// The most messages to show
        #[arg(long, value_name = "N", default_value = "10", value_parser = clap::value_parser!(u32).range(1..))]
        count: u32,
        /// Only those that are out of attempts and block their key
        #[arg(long)]
        blocked: bool,
        /// The dead letters that wait, newest first, with their reasons
        #[arg(long, conflicts_with = "blocked")]
        dead_letters: bool,
        #[command(flatten)]
        registry: RegistryArgs,
    },
    /// Tell why a message is not being delivered
    Explain(Place),
    /// Settle a message that no worker holds, such as a delayed one, without delivering it
    Cancel {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        caution: Caution,
    },
    /// Give dead letters back to this subscription alone, and free blocked keys: all, or those that are chosen
    Redrive {
        #[command(flatten)]
        names: Names,
        #[command(flatten)]
        redrive: Redriving,
    },
    /// Drop the backlog
    Purge {
        #[command(flatten)]
        names: Names,
        /// Drop the dead letters, and keep the backlog
        #[arg(long)]
        dead_letters: bool,
        #[command(flatten)]
        caution: Caution,
    },
    /// Delete a subscription; its dead-letter topic stays, and it can be restored for a time, a day by default
    Delete {
        #[command(flatten)]
        names: Names,
        #[command(flatten)]
        erasing: Erasing,
    },
    /// Bring a deleted subscription back, with its messages and those that have been published since
    Restore {
        #[command(flatten)]
        names: Names,
        #[command(flatten)]
        restoring: Restoring,
    },
    /// Erase the deleted subscriptions of a name for good, so that they hold no messages back
    Erase {
        #[command(flatten)]
        names: Names,
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        caution: Caution,
    },
}

#[derive(Args)]
pub(crate) struct Names {
    /// The topic's name
    #[arg(value_parser = topic_name)]
    topic: String,
    /// The subscription's name
    #[arg(value_parser = |text: &str| check_name("subscription", text).map(|()| text.to_owned()))]
    subscription: String,
}

impl Names {
    pub(super) fn queue(&self, client: &Client) -> tidelog_client::Result<Queue> {
        client.queue(&self.topic, &self.subscription)
    }
}

#[derive(Args)]
pub(crate) struct Place {
    #[command(flatten)]
    names: Names,
    /// The message's partition
    #[arg(long, value_name = "N", default_value = "0")]
    partition: u32,
    /// Its offset
    #[arg(long, value_name = "N")]
    offset: u64,
}

impl Actions<Action> {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let (common, as_json) = (&self.common, self.common.json);
        let queue = async |names: &Names| anyhow::Ok(names.queue(&common.connect().await?)?);
        let tell = |json: serde_json::Value, text: String| if as_json { print_json(&json) } else { print(text) };
        match self.action {
            Action::Create { names, fixed, settings } => {
                let change = settings.change(fixed);
                let defaults = SubscriptionSettings::new(&names.topic, &names.subscription);
                defaults.with(&names.topic, change.clone()).map_err(|error| Usage(error.message))?;
                print_subscription(common, &queue(&names).await?.create(change).await?.0)
            }
            Action::List { topic } => print_list(common, &common.connect().await?, &topic).await,
            Action::Describe(names) => print_subscription(common, &queue(&names).await?.describe_with_workers().await?),
            Action::Alter { names, settings } => match settings.change(Fixed::default()) {
                change if change == SubscriptionChange::default() => {
                    Err(Usage("name a setting to change, such as --max-attempts 10".to_owned()).into())
                }
                change => print_subscription(common, &queue(&names).await?.alter(change).await?),
            },
            Action::Seek { names, to, partition, caution } => {
                let only = match (partition, to) {
                    (None, _) => None,
                    (Some(partition), Position::Offset(offset)) => Some((partition, offset)),
                    (Some(_), _) => return Err(Usage("with --partition, --to must be an offset".to_owned()).into()),
                };
                let queue = queue(&names).await?;
                if !clearing::seek(common, &caution, &queue, to, only).await? {
                    return Ok(());
                }
                print_subscription(common, &queue.describe().await?)
            }
            Action::Peek { names, count, blocked, dead_letters, registry } => {
                let (registry, queue) = (registry.open()?, queue(&names).await?);
                let answer = if dead_letters {
                    queue.peek_dead_letters(count, "").await?
                } else {
                    let messages = if blocked { queue.peek_blocked(count).await? } else { queue.peek(count).await? };
                    PeekResponse { messages, ..PeekResponse::default() }
                };
                print_peeked(common, answer, dead_letters, registry.as_deref()).await
            }
            Action::Explain(Place { names, partition, offset }) => {
                let explanation = queue(&names).await?.explain(partition, Offset(offset)).await?;
                tell(json!(json::explanation(&explanation)), explanation.text.clone())
            }
            Action::Cancel { place: Place { names, partition, offset }, caution } => {
                let queue = queue(&names).await?;
                let effect = async {
                    let stands = queue.explain(partition, Offset(offset)).await?;
                    let is_idle = ["ready", "delayed", "behind", "waits_for_growth", "blocked", "scanning"]
                        .contains(&&*stands.state);
                    anyhow::ensure!(is_idle, "nothing would be cancelled: {}", stands.text);
                    Ok(format!("cancel the message at offset {offset}, of which the broker says: {}", stands.text))
                };
                if !caution.allows(common, effect).await? {
                    return Ok(());
                }
                if queue.cancel(partition, [Offset(offset)]).await? == 0 {
                    anyhow::bail!("nothing was cancelled: {}", queue.explain(partition, Offset(offset)).await?.text);
                }
                tell(json!({ "cancelled": 1 }), "the message was cancelled".to_owned())
            }
            Action::Redrive { names, redrive } => redrive.run(common, &queue(&names).await?).await,
            Action::Purge { names, dead_letters, caution } => {
                clearing::purge(common, &caution, &queue(&names).await?, dead_letters).await
            }
            Action::Delete { names: Names { topic, subscription }, erasing } => {
                let client = common.connect().await?;
                let effect = async {
                    let counts = client.queue(&topic, &subscription)?.describe().await?.counts.unwrap_or_default();
                    Ok(format!(
                        "{} subscription {subscription} with a backlog of {}",
                        erasing.verb(),
                        counted(counts.backlog, "message")
                    ))
                };
                if !erasing.caution.allows(common, effect).await? {
                    return Ok(());
                }
                let kept = client.remove_subscription(&topic, &subscription, erasing.erase).await?;
                deletions::print_deleted(common, ("subscription", &subscription), kept)
            }
            Action::Restore { names: Names { topic, subscription }, restoring } => {
                let back =
                    common.connect().await?.restore_subscription(&topic, &subscription, restoring.options()).await?;
                if common.json {
                    return print_json(&json::subscription(&back));
                }
                print(format_args!("subscription {} is back", back.name))
            }
            Action::Erase { names: Names { topic, subscription }, which, caution } => {
                let client = common.connect().await?;
                if !caution.allows(common, deletions::erasure(&client, (&topic, &subscription), which.id)).await? {
                    return Ok(());
                }
                let erased = client.erase_subscription(&topic, &subscription, which.id).await?;
                deletions::print_erased(common, ("subscription", &subscription), &erased)
            }
        }
    }
}
