//! What is measured, and each round's value of it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::contender::System;
use crate::report::median;

/// Of one system. Bodies have 1 KiB unless they are small, which is 100 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Measure {
    Publish,
    PublishSmall,
    Read,
    Together,
    Drain,
    OneInFlightP50,
    OneInFlightP99,
    HalfRateP99,
    Pause,
    IdleMemory,
    LoadedMemory,
    PublishProcessorTime,
}

impl Measure {
    pub(super) const ALL: [Self; 12] = [
        Self::Publish,
        Self::PublishSmall,
        Self::Read,
        Self::Together,
        Self::Drain,
        Self::OneInFlightP50,
        Self::OneInFlightP99,
        Self::HalfRateP99,
        Self::Pause,
        Self::IdleMemory,
        Self::LoadedMemory,
        Self::PublishProcessorTime,
    ];

    pub(super) fn name_and_unit(self) -> (&'static str, &'static str) {
        match self {
            Self::Publish => ("publish, 1 KiB", "msg/s"),
            Self::PublishSmall => ("publish, 100 bytes", "msg/s"),
            Self::Read => ("read a recent backlog", "msg/s"),
            Self::Together => ("publish and consume together", "msg/s"),
            Self::Drain => ("drain a queue with acks", "msg/s"),
            Self::OneInFlightP50 => ("one in flight, p50", "ms"),
            Self::OneInFlightP99 => ("one in flight, p99", "ms"),
            Self::HalfRateP99 => ("publish to consume at half its peak, p99", "ms"),
            Self::Pause => ("pause after kill -9 of the leader", "ms"),
            Self::IdleMemory => ("memory, idle", "MiB"),
            Self::LoadedMemory => ("memory, publishing", "MiB"),
            Self::PublishProcessorTime => ("processor time for a publish", "µs"),
        }
    }

    pub(super) fn is_more_better(self) -> bool {
        self.name_and_unit().1 == "msg/s"
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum DiskMeasure {
    WriteBytesPerSecond,
    ReadBytesPerSecond,
    FlushP50Ms,
    FlushP99Ms,
}

#[derive(Default, Serialize)]
pub(super) struct Figures {
    systems: BTreeMap<System, BTreeMap<Measure, Vec<f64>>>,
    disk: BTreeMap<DiskMeasure, Vec<f64>>,
}

impl Figures {
    pub(super) fn add(&mut self, system: System, measure: Measure, value: f64) {
        self.systems.entry(system).or_default().entry(measure).or_default().push(value);
    }

    pub(super) fn add_for_disk(&mut self, measure: DiskMeasure, value: f64) {
        self.disk.entry(measure).or_default().push(value);
    }

    /// The median, unless the system cannot do that.
    pub(super) fn of(&self, system: System, measure: Measure) -> Option<f64> {
        Some(median(self.rounds(system, measure)?.to_vec(), |value| *value))
    }

    pub(super) fn rounds(&self, system: System, measure: Measure) -> Option<&[f64]> {
        self.systems.get(&system)?.get(&measure).map(Vec::as_slice)
    }

    pub(super) fn of_disk(&self, measure: DiskMeasure) -> f64 {
        median(self.disk[&measure].clone(), |value| *value)
    }
}
