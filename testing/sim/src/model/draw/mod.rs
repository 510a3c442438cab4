//! Draws the steps of a sequence. Names, keys and ids come from small pools, so that operations meet each other. Most
//! requests make sense for the model as it stands, and some do not.

mod cluster;
mod deletions;
mod groups;
mod kafka;
mod shares;
mod sqs;
mod subscriptions;
mod topics;
mod transactions;
mod workers;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures::channel::mpsc;
use futures::future::LocalBoxFuture;
use tidelog_proto::wire::v1;
use tidelog_proto::{Offset, Position, Timestamp, duration_to_wire};

use super::{Answer, LOOK_GAP, Sequence};
use crate::dice::Dice;
use crate::door::Wire;

type Operation = for<'a> fn(&'a mut Sequence) -> LocalBoxFuture<'a, Result<()>>;

/// An operation whose weight is at least this is in every sequence.
const ESSENTIAL: usize = 12;

macro_rules! weighted {
    ($($weight:literal $operation:ident,)*) => {
        [$(($weight, (|sequence| Box::pin(sequence.$operation())) as Operation),)*]
    };
}

/// The operations of one sequence, each as often as its weight. Any of the lesser ones is left out of some sequences and
/// frequent in others, since one that is always there, such as a purge, hides what builds up without it.
pub(super) fn operations(dice: &Dice) -> Vec<Operation> {
    #[rustfmt::skip]
    let all = weighted![
        50 publish, 30 receive, 40 settle, 14 work, 24 wait, 12 create_subscription,
        4 create_topic, 7 update_topic, 4 grow_topic, 1 delete_topic, 4 offload_topic, 3 delete_records, 5 fetch,
        1 pile_up, 1 lull, 10 settle_late, 5 work_off_a_burst, 11 work_in_share_group,
        9 update_subscription, 2 delete_subscription, 4 seek_subscription, 5 purge, 8 redrive, 6 confirm_preview,
        4 cancel, 3 explain, 2 peek, 2 open_temporary, 1 close_temporaries,
        3 delete_and_restore_topic, 3 delete_and_restore_subscription, 1 erase_topic, 1 list_deleted,
        4 join, 2 commit_offsets, 3 seek_group, 3 redrive_group, 1 delete_group,
        3 create_token, 2 rotate_token, 2 revoke_token, 6 look,
        3 restart, 1 drain, 1 decommission, 12 replace_metadata_node, 1 lose_bookies, 1 lose_everything,
    ];
    #[rustfmt::skip]
    let transactional = weighted![
        3 begin, 30 step_in_transaction, 14 end_transaction, 8 transact, 2 force_abort, 2 list_transactions,
        24 transact_through_kafka, 5 fetch_committed,
    ];
    #[rustfmt::skip]
    let through_sqs = weighted![
        20 send_through_sqs, 20 receive_through_sqs, 20 settle_through_sqs, 4 count_through_sqs,
        5 create_queue, 3 purge_queue, 2 delete_queue,
    ];
    let has_sqs = !dice.one_in(3);
    let all = all.into_iter().chain(through_sqs.into_iter().filter(|_| has_sqs));
    // A log that has never had a transaction is read and counted in other ways.
    let has_transactions = !dice.one_in(4);
    let all = all.chain(transactional.into_iter().filter(|_| has_transactions));
    let times = |weight| if weight >= ESSENTIAL { weight } else { weight * dice.pick(&[0, 1, 1, 2]) };
    all.flat_map(|(weight, operation)| std::iter::repeat_n(operation, times(weight))).collect()
}

/// What the clients keep between steps, and the model has no use for.
#[derive(Default)]
pub(super) struct Memory {
    /// Also those that have been revoked.
    secrets: Vec<String>,
    /// Also those that are stale.
    receipts: Vec<String>,
    /// The streams that keep temporary subscriptions alive.
    temporaries: Vec<Conversation<v1::WorkRequest, v1::WorkResponse>>,
    messages: u64,
    /// A producer starts anew after a disaster.
    disasters: u64,
    /// The next of each of Kafka's producers, by its id and epoch, a topic's id and a partition.
    sequences: BTreeMap<(u64, u32, u64, u32), i32>,
}

/// A call with a stream in each direction.
struct Conversation<Request, Response> {
    requests: mpsc::UnboundedSender<Request>,
    answers: tonic::Streaming<Response>,
}

impl Sequence {
    pub(super) async fn step(&mut self, operations: &[Operation]) -> Result<()> {
        self.tend_transactions().await?;
        self.model.uptime = turmoil::elapsed();
        let has_token = !self.memory.secrets.is_empty() && self.dice.one_in(7);
        self.caller = has_token.then(|| self.dice.pick(&self.memory.secrets));
        if self.model.topics.is_empty() {
            self.create_topic().await
        } else if self.model.queues().next().is_none() && self.dice.one_in(2) {
            self.create_subscription().await
        } else {
            self.dice.pick(operations)(self).await
        }
    }

    async fn converse<Request: Wire, Response: Wire>(
        &mut self,
        method: &str,
        first: Request,
    ) -> Answer<Conversation<Request, Response>> {
        self.api.note(method, &first, &mut self.drawn);
        let (requests, sent) = mpsc::unbounded();
        requests.unbounded_send(first).expect("its receiver is here");
        Ok(Conversation { requests, answers: self.door().stream(method, sent).await? })
    }

    /// If the stream has ended, its next answer says why.
    fn say<Request: Wire, Response>(&mut self, method: &str, on: &Conversation<Request, Response>, request: Request) {
        self.api.note(method, &request, &mut self.drawn);
        drop(on.requests.unbounded_send(request));
    }

    /// One of `choices` once in `odds` times.
    fn maybe<T: Clone>(&self, odds: u64, choices: &[T]) -> Option<T> {
        (!choices.is_empty() && self.dice.one_in(odds)).then(|| self.dice.pick(choices))
    }

    fn maybe_seconds(&self, odds: u64, choices: &[u64]) -> Option<prost_types::Duration> {
        self.maybe(odds, choices).map(|seconds| duration_to_wire(Duration::from_secs(seconds)))
    }

    fn any_zone(&self) -> String {
        self.maybe(3, &["zone0", "zone1", "nowhere"]).unwrap_or_default().to_owned()
    }

    fn some_of<T>(&self, all: impl IntoIterator<Item = T>) -> Vec<T> {
        all.into_iter().filter(|_| self.dice.one_in(2)).collect()
    }

    /// Nearly always one that exists, and most often one with a subscription.
    fn any_topic(&self) -> String {
        let subscribed = self.model.queues().flat_map(|(topic, ..)| [topic; 2]);
        let names = Vec::from_iter(self.model.topics.keys().chain(subscribed).cloned());
        let existing = self.maybe(1, &names).filter(|_| !self.dice.one_in(40));
        self.subject.set(existing.clone());
        existing.unwrap_or_else(|| self.dice.pick(&topics::NAMES).into())
    }

    /// A partition of the topic, and an offset at most one beyond what it has. Rarely a partition that it lacks.
    fn any_place(&self, topic: &str) -> (u32, u64) {
        let logs = self.model.topics.get(topic).map_or(&[][..], |topic| &topic.logs);
        let Some(partition) = self.maybe(1, &Vec::from_iter(0..logs.len())).filter(|_| !self.dice.one_in(40)) else {
            return (logs.len() as u32, 0);
        };
        let (start, end) = (logs[partition].start, logs[partition].end);
        let near = self.dice.pick(&[start + self.dice.between(0..=6), end.saturating_sub(self.dice.between(0..=6))]);
        (partition as u32, self.maybe(10, &[start.saturating_sub(1), end + 1]).unwrap_or(near.clamp(start, end)))
    }

    fn any_position(&self, topic: &str) -> Position {
        let time = Timestamp(self.model.now.0 - self.dice.pick(&[0, 20, 1_000, 5_000, 3_600_000]));
        let offset = Offset(self.any_place(topic).1);
        self.dice.pick(&[Position::Earliest, Position::Latest, Position::Time(time), Position::Offset(offset)])
    }

    /// Moves the wall clock, or lets the cluster run, or both. Times are multiples of 20 ms, since a timer may fire up
    /// to 10 ms late for the sake of its neighbour.
    async fn wait(&mut self) -> Result<()> {
        let jump = Duration::from_millis(match self.dice.one_in(12) {
            true => self.dice.pick(&[30_000, 299_000, 600_000, 30 * 86_400_000]),
            false => self.dice.pick(&[20, 20, 100, 500, 1_000, 1_000, 2_000, 5_000]),
        });
        // No partition forgets a producer before its coordinator has stored that it has written the marker.
        let least = if jump > Duration::from_hours(24) { 1_200 } else { 20 };
        let pause = Duration::from_millis(self.maybe(8, &[1_200, 2_500]).unwrap_or(least));
        self.pass(pause).await?;
        if pause > LOOK_GAP {
            // What the cluster has done since the last look bears the time from before the move.
            self.come_to_rest().await?;
        }
        self.machine.advance_clock(jump);
        self.expect(format!("{pause:?} pass, and the wall clock moves by {jump:?}"), move |model| {
            model.wait(jump);
            Ok(())
        });
        Ok(())
    }
}
