//! One action on many deliveries, while the worker gathers them and until the broker has answered.

use std::time::Duration;

use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{Receipt, duration_to_wire, limits};

pub(super) struct Settlement {
    pub(super) action: Action,
    duration: Option<Duration>,
    reason: String,
    /// Each is a receipt, and how many messages from there on.
    runs: Vec<(Receipt, u32)>,
    count: usize,
}

impl Settlement {
    pub(super) fn new(action: Action, duration: Option<Duration>, reason: &str) -> Self {
        Self { action, duration, reason: reason.to_owned(), runs: Vec::new(), count: 0 }
    }

    /// Whether one more delivery with this verdict belongs in it.
    pub(super) fn takes(&self, action: Action, duration: Option<Duration>, reason: &str) -> bool {
        self.count < limits::DELIVERIES
            && (self.action, self.duration, self.reason.as_str()) == (action, duration, reason)
    }

    pub(super) fn push(&mut self, receipt: Receipt) {
        match self.runs.last_mut() {
            Some((first, count)) if first.after(*count) == receipt => *count += 1,
            _ => self.runs.push((receipt, 1)),
        }
        self.count += 1;
    }

    pub(super) fn receipts(&self) -> impl Iterator<Item = Receipt> {
        self.runs.iter().flat_map(|(first, count)| first.onward(*count))
    }

    /// A broker that has sent no run may be of a release that would settle only the first message of each.
    pub(super) fn to_wire(&self, as_runs: bool) -> v1::Settlement {
        let (receipts, counts) = match as_runs {
            true => self.runs.iter().map(|(first, count)| (first.to_string(), *count)).unzip(),
            false => (self.receipts().map(|receipt| receipt.to_string()).collect(), Vec::new()),
        };
        let (action, duration) = (self.action.into(), self.duration.map(duration_to_wire));
        v1::Settlement { action, receipts, counts, duration, reason: self.reason.clone(), ..Default::default() }
    }
}
