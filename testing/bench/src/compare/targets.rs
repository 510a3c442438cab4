//! What Tidelog should reach, worked out from the other figures of the same run.

use super::contender::{COPIES, System};
use super::figures::{Figures, MachineMeasure, Measure};

#[derive(Debug, PartialEq)]
pub(super) struct Target {
    pub(super) bound: f64,
    /// The rule that has set it.
    pub(super) rule: &'static str,
}

impl Target {
    pub(super) fn is_met_by(&self, measure: Measure, value: f64) -> bool {
        if measure.is_more_better() { value >= self.bound } else { value <= self.bound }
    }
}

/// `None` if the run lacks the figures that it goes by.
pub(super) fn target(figures: &Figures, measure: Measure) -> Option<Target> {
    let peers = || System::PEERS.into_iter().filter_map(|peer| figures.of(peer, measure));
    let best_peer = || peers().reduce(if measure.is_more_better() { f64::max } else { f64::min });
    let own = |measure| figures.of(System::Tidelog, measure);
    let (bound, rule) = match measure {
        Measure::Publish | Measure::Drain => (2.5 * best_peer()?, "2.5 times the best peer"),
        Measure::PublishSmall => (2.0 * best_peer()?, "twice the best peer"),
        Measure::PublishWide => (2.0 * figures.of(System::Kafka, measure)?, "twice Kafka"),
        Measure::Read | Measure::ReadWide => (figures.of(System::Kafka, measure)?, "Kafka"),
        Measure::Together => (0.8 * own(Measure::Publish)?, "80% of publishing alone"),
        Measure::OneInFlightP50 | Measure::OneInFlightP99 | Measure::PacedP50 | Measure::Pause => {
            (best_peer()?, "the best peer")
        }
        Measure::PacedP99 => (2.0 * own(Measure::PacedP50)?, "twice its p50"),
        Measure::HalfRateP99 => (10.0, "fixed"),
        Measure::IdleMemory | Measure::LoadedMemory => {
            (figures.of(System::Streams, measure)? / 3.0, "a third of RabbitMQ streams")
        }
        Measure::PublishProcessorTime => {
            (2.5 * (1 + COPIES) as f64 * figures.of_machine(MachineMeasure::HopMicros), "2.5 times its four hops")
        }
        Measure::CommitEach
        | Measure::PublishCommitting
        | Measure::DrainShared
        | Measure::SqsBatches
        | Measure::SqsClientTime => return None,
    };
    Some(Target { bound, rule })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_peer_has_the_highest_rate_and_the_lowest_latency_and_is_never_tidelog() {
        let mut figures = Figures::default();
        for (system, value) in
            [(System::Kafka, 2.0), (System::Pulsar, 4.0), (System::Java, 1.0), (System::Tidelog, 9.0)]
        {
            figures.add(system, Measure::Publish, value);
            figures.add(system, Measure::PacedP50, value);
        }
        let [rate, latency] = [Measure::Publish, Measure::PacedP50].map(|it| target(&figures, it).unwrap());
        assert_eq!((rate.bound, latency.bound), (10.0, 2.0));
        assert!(rate.is_met_by(Measure::Publish, 11.0) && !rate.is_met_by(Measure::Publish, 9.0));
        assert!(latency.is_met_by(Measure::PacedP50, 1.0) && !latency.is_met_by(Measure::PacedP50, 3.0));
        assert_eq!(target(&figures, Measure::Read), None);
    }
}
