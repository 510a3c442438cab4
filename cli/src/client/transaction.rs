//! `tidelog transaction`.

use clap::Subcommand;
use tidelog_client::{TransactionPart, TransactionStatus};
use tidelog_proto::wire::v1::ListTransactionsResponse;
use tidelog_proto::{TransactionId, json};

use super::{Actions, topic_name};
use crate::exit::note;
use crate::output::{duration_cell, print, print_json, text_cell, titled_table};

pub(super) const EXAMPLES: &str = "\
Examples:
  tidelog transaction list
  tidelog transaction list --topic orders
  tidelog transaction abort 2894501176328341507-12";

/// A row names so many of a transaction's parts.
const SHOWN_PARTS: usize = 4;

#[derive(Subcommand)]
pub(crate) enum Action {
    /// List the transactions that are not over, oldest first; `topic describe` names those that hold a partition back
    List {
        /// Only those that publish or ack in this topic
        #[arg(long, value_parser = topic_name)]
        topic: Option<String>,
    },
    /// Abort an open transaction; its producer is told so, and can begin another
    Abort {
        /// As in the list
        id: TransactionId,
    },
}

impl Actions<Action> {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let (client, json) = (self.common.connect().await?, self.common.json);
        match self.action {
            Action::List { topic } => {
                let listed = client.transactions(topic.as_deref()).await?;
                if json {
                    return print_json(&json::transactions(&listed));
                }
                let ListTransactionsResponse { transactions, total } = listed;
                if total as usize > transactions.len() {
                    note(format_args!("These are the oldest {} of {total}.", transactions.len()));
                }
                print(titled_table(
                    ["ID", "NAME", "STATE", "AGE", "TIMEOUT", "PARTS"],
                    transactions.into_iter().map(row),
                ))
            }
            Action::Abort { id } => {
                client.abort_transaction(&id.to_string()).await?;
                note(format_args!("Transaction {id} is aborted."));
                if json { print_json(&serde_json::json!({ "aborted": id.to_string() })) } else { Ok(()) }
            }
        }
    }
}

fn row(TransactionStatus { id, name, state, age, timeout, parts, commits_offsets }: TransactionStatus) -> [String; 6] {
    let part = |TransactionPart { topic, partition, subscription }: &TransactionPart| match subscription.as_str() {
        "" => format!("{topic}/{partition}"),
        _ => format!("acks {topic}/{partition} of {subscription}"),
    };
    let mut shown = Vec::from_iter(parts.iter().take(SHOWN_PARTS).map(part));
    shown.extend((parts.len() > SHOWN_PARTS).then(|| "...".to_owned()));
    shown.extend(commits_offsets.then(|| "offsets".to_owned()));
    let [age, timeout] = [age, timeout].map(duration_cell);
    [id, text_cell(&name), state, age, timeout, text_cell(&shown.join(", "))]
}
