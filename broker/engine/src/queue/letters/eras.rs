//! Keeps a key's dead letters in order when they return to a topic that has grown.
//!
//! Its letters from before and after a growth belong to different queues, and all go to the partition that it has now. A
//! letter's era is the number of partitions that it was routed by. Each queue returns its letters era by era, and goes on to
//! the next only when all queues are done with the one before. None of this is stored: a new owner starts at the first.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_metadata::{Catalog, Subscription};
use tidelog_proto::wire::queue::v1::Nothing;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::{Error, Release, Result};
use tokio::time::{Instant, sleep};

use crate::queue::live::Live;
use crate::queue::machine::{Direction, Place};
use crate::queue::shared_run::SharedRun;
use crate::routing::MOVE_MESSAGES;

/// How long a queue holds the others back for a redrive that has been announced and has not come.
const ANNOUNCEMENT_LASTS: Duration = Duration::from_secs(10);

/// A queue that waits for the others asks this often, and so many times before it reports that it is stuck.
const ASK_GAP: Duration = Duration::from_millis(20);
const ASKS: usize = 25;

/// The eras before the present one, oldest first, if they matter to a subscription.
pub(crate) fn past_eras(catalog: &Catalog, subscription: &Subscription) -> Vec<u32> {
    let matter = subscription.settings.is_keyed() && catalog.format() >= Release::FORMAT_2;
    let growths = catalog.topic(subscription.key.0).filter(|_| matter).into_iter().flat_map(|topic| &topic.growths);
    growths.map(|growth| growth.ends.len() as u32).collect()
}

/// How far one queue has come through its returning letters.
#[derive(Default)]
pub(crate) struct Progress(Mutex<State>);

#[derive(Clone, Copy, Default)]
struct State {
    /// Counts redrives, each of which starts from the first era again.
    redrives: u64,
    announced_until: Option<Instant>,
    /// The letters of this era and earlier ones have returned: here, and in all queues.
    done: u32,
    done_everywhere: u32,
    /// Before this, no letter of the next era is left.
    from: (Place, u64),
}

/// The latest era that all of a subscription's queues were done with when a queue of this broker last asked.
#[derive(Default)]
pub(crate) struct Slowest {
    asking: SharedRun,
    done: AtomicU32,
}

/// Letters that may be due to return.
pub(super) struct Candidates {
    pub(super) place: Place,
    pub(super) offsets: Vec<u64>,
    /// Those of a later era must wait.
    pub(super) era: u32,
    redrives: u64,
}

impl Progress {
    /// A redrive reaches the queues at different moments, and none may go ahead of one that it has not reached yet.
    pub(crate) fn handle_announcement(&self) {
        self.0.lock().announced_until = Some(Instant::now() + ANNOUNCEMENT_LASTS);
    }

    pub(crate) fn handle_redrive(&self) {
        let mut state = self.0.lock();
        *state = State { redrives: state.redrives + 1, ..State::default() };
    }

    /// Takes note that the first `count` candidates are all of later eras.
    pub(super) fn pass_over(&self, candidates: &Candidates, count: usize) {
        let mut state = self.0.lock();
        if state.redrives == candidates.redrives {
            state.from = (candidates.place, candidates.offsets[count - 1] + 1);
        }
    }
}

impl Live {
    /// The latest era that this queue is done with.
    pub(crate) fn era_done(&self) -> Result<u32> {
        self.look(|queue, _| match *self.progress.0.lock() {
            State { announced_until: Some(until), .. } if Instant::now() < until => 0,
            _ if queue.moving(Direction::Back) == 0 => u32::MAX,
            state => state.done,
        })
    }

    /// The next letters to look at, once their turn has come.
    pub(super) async fn next_candidates(&self) -> Result<Option<Candidates>> {
        let next = self.look(|queue, it| {
            let (eras, mut state) = (past_eras(it.catalog, it.subscription), self.progress.0.lock());
            loop {
                let era = eras.iter().copied().find(|era| *era > state.done).unwrap_or(u32::MAX);
                let from = if era == u32::MAX { Default::default() } else { state.from };
                match queue.returning_from(from, MOVE_MESSAGES) {
                    Some((place, offsets)) => {
                        return Some((Candidates { place, offsets, era, redrives: state.redrives }, *state));
                    }
                    None if era == u32::MAX => return None,
                    None => (state.done, state.from) = (era, Default::default()),
                }
            }
        })?;
        let Some((candidates, state)) = next else { return Ok(None) };
        if state.done_everywhere < state.done {
            self.until_all_are_done_with(state.done).await?;
            let mut now = self.progress.0.lock();
            now.done_everywhere = if now.redrives == state.redrives { state.done } else { 0 };
        }
        Ok(Some(candidates))
    }

    async fn until_all_are_done_with(&self, era: u32) -> Result<()> {
        let (slowest, subscription) = (&self.hub.slowest, self.audience()?.subscription);
        for _ in 0..ASKS {
            let ask = async {
                let answers = self.host.queues.ask_all(&subscription, Question::EraDone(Nothing {})).await?;
                slowest.done.store(answers.iter().map(|answer| answer.era).min().unwrap_or_default(), SeqCst);
                Ok(())
            };
            slowest.asking.run(futures::FutureExt::boxed(ask)).await?;
            if slowest.done.load(SeqCst) >= era {
                return Ok(());
            }
            sleep(ASK_GAP).await;
        }
        Err(Error::unavailable("those from before the topic grew go first"))
    }
}
