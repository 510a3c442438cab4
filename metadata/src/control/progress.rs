//! Records how far each bookie has written, so that one whose disk has gone back in time can find that out.
//!
//! Nothing on a disk tells a restored snapshot from a restart after a crash. The catalog is the witness.

use std::time::Duration;

use tidelog_proto::{NodeId, Release};
use tokio::time::Instant;

use crate::{Catalog, Change};

/// While bookies write, their progress gets a proposal of its own this often. It also rides along with every other.
const INTERVAL: Duration = Duration::from_millis(250);

/// When progress was last recorded.
#[derive(Default)]
pub(crate) struct ProgressRecorder(Option<Instant>);

impl ProgressRecorder {
    /// Adds the progress that has been `heard` to a draft that was made from `base`, if it is due.
    pub(crate) fn run(&mut self, draft: &mut Catalog, base: &Catalog, mut heard: Vec<(NodeId, u64)>, now: Instant) {
        heard.retain(|(bookie, position)| draft.node(*bookie).is_some() && *position > draft.progress_of(*bookie));
        if heard.is_empty() || draft.format() < Release::FORMAT_2 {
            return;
        }
        if self.0.is_none_or(|last| now >= last + INTERVAL) || draft.changes_since(base).next().is_some() {
            heard.into_iter().for_each(|(bookie, position)| draft.apply(Change::Progress(bookie, position)));
            self.0 = Some(now);
        }
    }
}
