//! What `tidelog topic` and `tidelog subscription` share in deleting, restoring and erasing.

use clap::Args;
use serde_json::json;
use tidelog_client::{Deleted, Deletions, RestoreOptions, Timestamp};
use tidelog_proto::json;
use tidelog_proto::units::format_size;

use super::Common;
use super::caution::Caution;
use crate::exit::note;
use crate::output::{cell, print, print_json, text_cell, titled_table};
use tidelog_client::Client;

#[derive(Args)]
pub(crate) struct Erasing {
    /// Keep nothing to restore
    #[arg(long)]
    pub(super) erase: bool,
    #[command(flatten)]
    pub(super) caution: Caution,
}

impl Erasing {
    pub(super) fn verb(&self) -> &'static str {
        if self.erase { "erase for good" } else { "delete" }
    }
}

/// What `erase` would do to those with this id, or to all. The subscription is empty for a topic.
pub(super) async fn erasure(
    client: &Client,
    (topic, subscription): (&str, &str),
    id: Option<u64>,
) -> anyhow::Result<String> {
    let all = client.deleted(Some(topic)).await?.deleted;
    let ids = all.iter().filter(|it| it.subscription == subscription && id.is_none_or(|id| id == it.id));
    let ids = Vec::from_iter(ids.map(|it| it.id.to_string()));
    let what = if subscription.is_empty() { format!("topic {topic}") } else { format!("subscription {subscription}") };
    anyhow::ensure!(!ids.is_empty(), "there is no deleted {what} to erase");
    Ok(format!("erase for good the deleted {what} with the id {}", ids.join(", ")))
}

#[derive(Args)]
pub(crate) struct Which {
    /// Only the one with this id, which `tidelog topic deleted` shows
    #[arg(long, value_name = "ID", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) id: Option<u64>,
}

#[derive(Args)]
pub(crate) struct Restoring {
    #[command(flatten)]
    which: Which,
    /// Give it another name, as it needs if its own has been taken
    #[arg(long = "as", value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    new_name: Option<String>,
}

impl Restoring {
    pub(super) fn options(self) -> RestoreOptions {
        RestoreOptions::default().id(self.which.id.unwrap_or_default()).new_name(self.new_name.unwrap_or_default())
    }
}

fn time(wire: Option<prost_types::Timestamp>) -> String {
    cell(wire.map(Timestamp::from))
}

/// Says that the topic or subscription `name` has been deleted, and until when it is `kept`.
pub(super) fn print_deleted(common: &Common, (kind, name): (&str, &str), kept: Option<Deleted>) -> anyhow::Result<()> {
    let until = kept.map(|kept| time(kept.kept_until));
    if common.json {
        return print_json(&json!({ "name": name, "deleted": true, "kept_until": until }));
    }
    print(format_args!("{kind} {name} was deleted"))?;
    until.into_iter().for_each(|until| note(format_args!("`tidelog {kind} restore` brings it back until {until}")));
    Ok(())
}

pub(super) fn print_erased(common: &Common, (kind, name): (&str, &str), erased: &[Deleted]) -> anyhow::Result<()> {
    if common.json {
        return print_json(&json::deleted(erased, false));
    }
    erased.iter().try_for_each(|it| print(format_args!("{kind} {name} with the id {} was erased", it.id)))
}

pub(super) fn print_list(common: &Common, Deletions { deleted, has_more }: &Deletions) -> anyhow::Result<()> {
    if common.json {
        return print_json(&json::deleted(deleted, *has_more));
    }
    let rows = deleted.iter().map(|it| {
        let size = cell(it.subscription.is_empty().then(|| format_size(it.size_bytes)));
        [
            it.topic.clone(),
            text_cell(&it.subscription),
            it.id.to_string(),
            size,
            time(it.deleted_at),
            time(it.kept_until),
        ]
    });
    print(titled_table(["TOPIC", "SUBSCRIPTION", "ID", "SIZE", "DELETED AT", "KEPT UNTIL"], rows))?;
    if *has_more {
        note("earlier ones are left out; name a topic to see them");
    }
    Ok(())
}
