//! Where in a partition the private entries are: dead letters that have returned to one subscription or one group.
//! They have offsets like any message, so whoever counts messages has to leave out those that are meant for others.

use std::collections::BTreeMap;
use std::ops::Range;

use tidelog_proto::wire::state::v1 as wire;
use tidelog_proto::{GroupId, Offset, Result};

use super::marks::STRETCH;
use crate::offset_set::{self, OffsetSet};

/// Offsets that retention has removed tell a group how many messages it has missed, and are kept up to this many.
const KEPT_BEFORE_START: u64 = 100_000;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct PrivateEntries {
    all: OffsetSet,
    /// Those among them that are meant for a group.
    by_group: BTreeMap<GroupId, OffsetSet>,
    /// Stretches, by number as in [`Marks`](super::Marks), that may have private entries which `all` lacks. A
    /// checkpoint of format 1 has only marks, and each stretch that it marks is read when a count first needs it.
    unsurveyed: OffsetSet,
}

/// The offsets of some private entries, as one reader sees them.
pub(crate) struct PrivateView {
    pub(crate) hidden: OffsetSet,
    pub(crate) own: OffsetSet,
}

impl PrivateEntries {
    pub(super) fn record(&mut self, offsets: Range<Offset>, group: Option<GroupId>) {
        self.all.insert_range(numbers(&offsets));
        if let Some(group) = group {
            self.by_group.entry(group).or_default().insert_range(numbers(&offsets));
        }
    }

    pub(super) fn remove(&mut self, offsets: &Range<Offset>) {
        self.all.remove_range(numbers(offsets));
        self.by_group.values_mut().for_each(|own| _ = own.remove_range(numbers(offsets)));
        self.by_group.retain(|_, own| !own.is_empty());
    }

    pub(crate) fn forget_before(&mut self, start: Offset) {
        self.unsurveyed.remove_range(..start.0 / STRETCH);
        let surplus = offset_set::count(&self.all, &(Offset(0)..start)).saturating_sub(KEPT_BEFORE_START);
        if let Some(last) = surplus.checked_sub(1).and_then(|last| self.all.select(last)) {
            self.remove(&(Offset(0)..Offset(last + 1)));
        }
    }

    /// The private entries at `offsets`, or else offsets that have to be read first.
    pub(crate) fn view(&self, offsets: &Range<Offset>, group: Option<GroupId>) -> Result<PrivateView, Range<Offset>> {
        let unsurveyed = offset_set::starting_at(&self.unsurveyed, offsets.start.0 / STRETCH).next();
        if let Some(first) = unsurveyed.map(|stretch| Offset(stretch * STRETCH)).filter(|first| *first < offsets.end) {
            return Err(first..first + STRETCH);
        }
        let within = |set| offset_set::within(set, numbers(offsets));
        let own = group.and_then(|group| self.by_group.get(&group)).map(within).unwrap_or_default();
        Ok(PrivateView { hidden: within(&self.all) - &own, own })
    }

    /// `surveyed`, which begins with a stretch, has been read, and `found` are the private entries there.
    pub(crate) fn handle_survey(&mut self, surveyed: Range<Offset>, found: Vec<Range<Offset>>) {
        self.unsurveyed.remove_range(surveyed.start.0 / STRETCH..surveyed.end.0 / STRETCH);
        found.into_iter().for_each(|offsets| self.record(offsets, None));
    }

    pub(super) fn to_wire(&self) -> wire::PrivateEntries {
        wire::PrivateEntries {
            all: offset_set::encode(&self.all),
            by_group: self.by_group.iter().map(|(group, own)| (group.0, offset_set::encode(own))).collect(),
            unsurveyed: offset_set::encode(&self.unsurveyed),
        }
    }

    pub(super) fn from_wire(stored: Option<wire::PrivateEntries>, marked: &OffsetSet) -> Result<Self> {
        let Some(stored) = stored else { return Ok(Self { unsurveyed: marked.clone(), ..Self::default() }) };
        let by_group = stored.by_group.iter().map(|(group, own)| Ok((GroupId(*group), offset_set::decode(own)?)));
        Ok(Self {
            all: offset_set::decode(&stored.all)?,
            by_group: by_group.collect::<Result<_>>()?,
            unsurveyed: offset_set::decode(&stored.unsurveyed)?,
        })
    }
}

fn numbers(offsets: &Range<Offset>) -> Range<u64> {
    offsets.start.0..offsets.end.0
}
