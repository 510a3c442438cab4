//! A subscription's workers: who is connected, as their brokers tell it, and what each holds, as the queues do.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use futures::future::join;
use tidelog_metadata::{Attachment, Subscription};
use tidelog_proto::Result;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::queue::v1::{Holding, Nothing};
use tidelog_proto::wire::v1::{HeldRun, SubscriptionWorker};

use super::Subscriptions;
use crate::offset_set::{decode, runs};
use crate::queue::worker_from_wire;

const WORKERS: usize = 1_000;
const RUNS: usize = 100;

impl Subscriptions {
    /// Those that hold most come first.
    pub(super) async fn workers(&self, subscription: &Subscription) -> Result<Vec<SubscriptionWorker>> {
        let holdings = self.queues.ask_all(subscription, Question::Holdings(Nothing {}));
        let (present, answers) = join(self.queues.present(subscription), holdings).await;
        let mut workers = BTreeMap::from_iter(present.into_iter().map(|(worker, known)| (Some(worker), known)));
        for (partition, answer) in (0..).zip(answers?) {
            for Holding { worker, offsets } in answer.holdings {
                let (worker, held) = (workers.entry(worker.map(worker_from_wire)).or_default(), decode(&offsets)?);
                let shown = runs(&held).take(RUNS - worker.runs.len());
                worker.runs.extend(shown.map(|run| HeldRun {
                    partition,
                    offset: run.start,
                    count: run.end - run.start,
                }));
                worker.holds += held.len();
            }
        }
        let catalog = self.router.catalog();
        let name = |(worker, known): (Option<Attachment>, _)| SubscriptionWorker {
            id: worker.map(|it| format!("{:016x}", it.token)).unwrap_or_default(),
            broker: worker.and_then(|it| Some(catalog.node(it.broker)?.client_address.clone())).unwrap_or_default(),
            ..known
        };
        let mut workers = Vec::from_iter(workers.into_iter().map(name));
        workers.sort_by_key(|worker| Reverse(worker.holds));
        workers.truncate(WORKERS);
        Ok(workers)
    }
}
