//! What is measured, and each round's value of it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::contender::System;
use crate::report::median;

/// Of one system. Bodies have 1 KiB unless they are small, which is 100 bytes. A topic has one partition unless it is wide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Measure {
    Publish,
    PublishWide,
    PublishSmall,
    Read,
    ReadWide,
    Together,
    Drain,
    OneInFlightP50,
    OneInFlightP99,
    PacedP50,
    PacedP99,
    HalfRateP99,
    Pause,
    IdleMemory,
    LoadedMemory,
    PublishProcessorTime,
    CommitEach,
    PublishCommitting,
    DrainShared,
    SqsBatches,
    SqsClientTime,
}

impl Measure {
    /// But for those of `--transactions` and `--queues`, which have tables of their own.
    pub(super) const ALL: [Self; 16] = [
        Self::Publish,
        Self::PublishWide,
        Self::PublishSmall,
        Self::Read,
        Self::ReadWide,
        Self::Together,
        Self::Drain,
        Self::OneInFlightP50,
        Self::OneInFlightP99,
        Self::PacedP50,
        Self::PacedP99,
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
            Self::PublishWide => ("publish, 12 partitions", "msg/s"),
            Self::Read => ("read a recent backlog", "msg/s"),
            Self::ReadWide => ("read a backlog, 12 partitions", "msg/s"),
            Self::PacedP50 => ("publish to consume at 50,000 msg/s, p50", "ms"),
            Self::PacedP99 => ("publish to consume at 50,000 msg/s, p99", "ms"),
            Self::Together => ("publish and consume together", "msg/s"),
            Self::Drain => ("drain a queue with acks", "msg/s"),
            Self::OneInFlightP50 => ("one in flight, p50", "ms"),
            Self::OneInFlightP99 => ("one in flight, p99", "ms"),
            Self::HalfRateP99 => ("publish to consume at half its peak, p99", "ms"),
            Self::Pause => ("pause after kill -9 of the leader", "ms"),
            Self::IdleMemory => ("memory, idle", "MiB"),
            Self::LoadedMemory => ("memory, publishing", "MiB"),
            Self::PublishProcessorTime => ("processor time for a publish", "µs"),
            Self::CommitEach => ("one message in each transaction", "msg/s"),
            Self::PublishCommitting => ("a commit every 100 ms", "msg/s"),
            Self::DrainShared => ("drain a share group", "msg/s"),
            Self::SqsBatches => ("SQS in batches of ten", "msg/s"),
            Self::SqsClientTime => ("the callers' part of the processor time", "%"),
        }
    }

    pub(super) fn is_more_better(self) -> bool {
        self.name_and_unit().1 == "msg/s"
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum MachineMeasure {
    WriteBytesPerSecond,
    ReadBytesPerSecond,
    FlushP50Ms,
    FlushP99Ms,
    /// The processor time for one body over loopback.
    HopMicros,
}

#[derive(Default, Serialize)]
pub(super) struct Figures {
    systems: BTreeMap<System, BTreeMap<Measure, Vec<f64>>>,
    machine: BTreeMap<MachineMeasure, Vec<f64>>,
}

impl Figures {
    pub(super) fn add(&mut self, system: System, measure: Measure, value: f64) {
        self.systems.entry(system).or_default().entry(measure).or_default().push(value);
    }

    pub(super) fn add_for_machine(&mut self, measure: MachineMeasure, value: f64) {
        self.machine.entry(measure).or_default().push(value);
    }

    /// The median, unless the system cannot do that.
    pub(super) fn of(&self, system: System, measure: Measure) -> Option<f64> {
        Some(median(self.rounds(system, measure)?.to_vec(), |value| *value))
    }

    pub(super) fn rounds(&self, system: System, measure: Measure) -> Option<&[f64]> {
        self.systems.get(&system)?.get(&measure).map(Vec::as_slice)
    }

    pub(super) fn of_machine(&self, measure: MachineMeasure) -> f64 {
        median(self.machine[&measure].clone(), |value| *value)
    }
}
