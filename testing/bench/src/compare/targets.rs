//! What Tidelog should reach, worked out from the other figures of the same run.

use super::contender::{COPIES, System};
use super::figures::{DiskMeasure, Figures, Measure};
use super::turn::{BODY_BYTES, SMALL_BODY_BYTES};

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

pub(super) fn target(figures: &Figures, measure: Measure) -> Option<Target> {
    let times = |factor: f64, system, rule| Some(Target { bound: factor * figures.of(system, measure)?, rule });
    let peers = || System::PEERS.into_iter().filter_map(|peer| figures.of(peer, measure));
    let twice_the_fastest = || Some(Target { bound: 2.0 * peers().reduce(f64::max)?, rule: "twice the fastest peer" });
    let of_the_disk =
        |rate, bytes: u32| Target { bound: 0.85 * figures.of_disk(rate) / f64::from(bytes), rule: "85% of the disk" };
    let writing = |body_bytes| of_the_disk(DiskMeasure::WriteBytesPerSecond, COPIES as u32 * body_bytes);
    Some(match measure {
        Measure::Publish => lower(writing(BODY_BYTES), twice_the_fastest()?),
        Measure::PublishSmall => lower(writing(SMALL_BODY_BYTES), twice_the_fastest()?),
        Measure::Read => lower(of_the_disk(DiskMeasure::ReadBytesPerSecond, BODY_BYTES), twice_the_fastest()?),
        Measure::Together => {
            Target { bound: 0.8 * figures.of(System::Tidelog, Measure::Publish)?, rule: "80% of publishing alone" }
        }
        Measure::Drain => higher(
            times(10.0, System::Quorum, "ten times quorum queues")?,
            times(5.0, System::JetStream, "five times JetStream")?,
        ),
        Measure::OneInFlightP50 | Measure::OneInFlightP99 => {
            let flush =
                if measure == Measure::OneInFlightP50 { DiskMeasure::FlushP50Ms } else { DiskMeasure::FlushP99Ms };
            let unflushed = figures.of(System::Streams, measure)?.min(figures.of(System::JetStream, measure)?);
            lower(
                times(0.25, System::Quorum, "a quarter of quorum queues")?,
                Target { bound: unflushed + figures.of_disk(flush), rule: "the quickest peer plus a flush" },
            )
        }
        Measure::HalfRateP99 => higher(
            Target { bound: 10.0, rule: "fixed" },
            Target { bound: 5.0 * figures.of_disk(DiskMeasure::FlushP99Ms), rule: "five times the disk's p99" },
        ),
        Measure::Pause => Target { bound: peers().reduce(f64::min)?, rule: "the quickest peer" },
        Measure::IdleMemory | Measure::LoadedMemory => lower(
            times(1.0 / 3.0, System::Quorum, "a third of quorum queues")?,
            times(1.0 / 3.0, System::Streams, "a third of RabbitMQ streams")?,
        ),
        Measure::PublishProcessorTime => return None,
    })
}

fn lower(one: Target, other: Target) -> Target {
    if one.bound <= other.bound { one } else { other }
}

fn higher(one: Target, other: Target) -> Target {
    if one.bound >= other.bound { one } else { other }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn publishing_is_held_to_the_disk_or_to_twice_the_fastest_peer_whichever_is_lower() {
        let mut figures = Figures::default();
        figures.add_for_disk(DiskMeasure::WriteBytesPerSecond, 307.2e6);
        for (system, large, small) in [(System::Quorum, 7e3, 9e3), (System::Streams, 100e3, 300e3)] {
            figures.add(system, Measure::Publish, large);
            figures.add(system, Measure::PublishSmall, small);
        }
        let [large, small] = [Measure::Publish, Measure::PublishSmall].map(|it| target(&figures, it).unwrap());
        assert_eq!(large, Target { bound: 85e3, rule: "85% of the disk" });
        assert_eq!(small, Target { bound: 600e3, rule: "twice the fastest peer" });
        assert!(large.is_met_by(Measure::Publish, 90e3) && !large.is_met_by(Measure::Publish, 80e3));
    }

    #[test]
    fn latency_is_held_to_the_stricter_of_its_two_rules() {
        let (mut figures, measure) = (Figures::default(), Measure::OneInFlightP50);
        figures.add_for_disk(DiskMeasure::FlushP50Ms, 0.125);
        for (system, p50) in [(System::Quorum, 4.0), (System::Streams, 0.75), (System::JetStream, 0.5)] {
            figures.add(system, measure, p50);
        }
        let target = target(&figures, measure).unwrap();
        assert_eq!(target, Target { bound: 0.625, rule: "the quickest peer plus a flush" });
        assert!(target.is_met_by(measure, 0.6) && !target.is_met_by(measure, 0.7));
    }
}
