//! The queues of the partitions that this broker owns: one for each subscription in each.
//!
//! A partition with subscriptions has a [`host`], unless its queues are [`sleeping`]. It restores the queues from the partition's queue log,
//! keeps that journal, and runs each queue's chores ([`live`]). The queues themselves are the state machine in
//! [`machine`]. A broker reaches them through [`owners`], and [`serving`] answers. A take looks only at
//! the queues on the subscription's [`agenda`].

mod agenda;
mod floors;
mod holdovers;
mod host;
mod hosts;
mod length;
mod letters;
mod live;
mod machine;
mod owners;
mod presence;
mod reader;
mod recent;
mod serving;
mod shared_run;
mod sleeping;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_metadata::Attachment;
use tidelog_proto::NodeId;
use tidelog_proto::wire::queue::v1::Worker;
use tokio::sync::Notify;

use self::agenda::Agenda;
use self::holdovers::Holdovers;
use self::hosts::Hosts;
use self::length::{Room, Trimming};
use self::letters::Slowest;
pub(crate) use self::letters::{check_no_endless_ring, past_eras};
pub(crate) use self::machine::Verdict;
pub(crate) use self::owners::{RETRY, current, owners, target};
pub(crate) use self::presence::Presence;
use self::presence::Roll;
use self::recent::RecentBatches;
pub(crate) use self::serving::verdict_of;
use self::shared_run::SharedRun;
use crate::routing::Router;

/// The queues of this broker, and the way to those of the others. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Queues {
    router: Router,
    local: Arc<Local>,
}

#[derive(Default)]
struct Local {
    hosts: Hosts,
    batches: RecentBatches,
}

/// What the queues of one subscription share on one broker.
#[derive(Default)]
struct Hub {
    /// Wakes those who wait for messages: one of them if any will do.
    offers: Notify,
    agenda: Mutex<Agenda>,
    holdovers: Holdovers,
    room: Room,
    trimming: Trimming,
    tidying: SharedRun,
    slowest: Slowest,
    roll: Roll,
}

impl Hub {
    /// The one who is woken may not come for the messages, so another is woken after this long.
    const SECOND_CALL: Duration = Duration::from_millis(10);

    fn call_again_soon(self: Arc<Self>) {
        tokio::spawn(async move {
            tokio::time::sleep(Self::SECOND_CALL).await;
            self.offers.notify_one();
        });
    }
}

impl Queues {
    pub(crate) fn new(router: Router) -> Self {
        Self { router, local: Arc::default() }
    }
}

pub(crate) fn worker_to_wire(Attachment { broker, token }: Attachment) -> Worker {
    Worker { broker: broker.0, token }
}

pub(crate) fn worker_from_wire(Worker { broker, token }: Worker) -> Attachment {
    Attachment { broker: NodeId(broker), token }
}
