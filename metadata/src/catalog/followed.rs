//! Which records brokers and bookies follow. The rest change too often for that, or are of no use to them.

use tidelog_proto::Release;

use super::{Catalog, Change};

impl Change {
    /// Whether watchers are sent it, in a cluster of this format. Those of the first cannot ask for a note.
    pub(crate) fn is_followed(&self, format: u32) -> bool {
        format < Release::FORMAT_2 || !matches!(self, Self::Commit(..) | Self::Note(..) | Self::Progress(..))
    }

    /// Whether a bookie has a use for it.
    pub(crate) fn concerns_bookies(&self) -> bool {
        matches!(
            self,
            Self::Counters(_)
                | Self::Node(_)
                | Self::NodeRemoved(_)
                | Self::Topic(_)
                | Self::TopicRemoved(_)
                | Self::Partition(_)
                | Self::PartitionRemoved(_)
                | Self::Segment(_)
                | Self::SegmentRemoved(_)
                | Self::Store(_)
                | Self::Claim(_)
                | Self::ClaimRemoved(_)
        )
    }
}

impl Catalog {
    /// Without the records that are not [followed](Change::is_followed).
    pub(crate) fn followed(&self) -> Self {
        match self.format() < Release::FORMAT_2 {
            true => self.clone(),
            false => {
                let (commits, progress) = Default::default();
                Self { commits, progress, kafka: self.kafka.without_notes(), ..self.clone() }
            }
        }
    }
}
