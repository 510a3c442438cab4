//! What a store knows in memory. Everything here is flushed: the writer adds to it only after the disk has answered.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tidelog_proto::entry::{EntryHeader, HEADER_BYTES};
use tidelog_proto::{EntryId, Epoch, SegmentId};

use super::fences::Fences;
use super::files::ExtentId;
use super::flush::{BLOCK, RECORD_HEADER_BYTES};
use super::index::{self, Index, Layout, Summary};
use super::manifest::{Doubt, Manifest};
use super::runs::{Run, Runs};
use super::space::Space;
use super::{Status, StoreConfig};

pub(super) struct Extent {
    pub id: ExtentId,
    /// How far it is flushed.
    pub end: u64,
    pub size_bytes: u64,
    /// `None` while it is open.
    pub layout: Option<Layout>,
    pub live_entries: u64,
    pub live_bytes: u64,
}

impl Extent {
    pub(super) fn new(id: ExtentId, end: u64, size_bytes: u64) -> Self {
        Self { id, end, size_bytes, layout: None, live_entries: 0, live_bytes: 0 }
    }

    /// About what it takes to write its live entries again, with their index and the padding of the flushes.
    pub(super) fn move_bytes(&self) -> u64 {
        let index_bytes = index::slots_bytes(self.live_entries as usize, HEADER_BYTES);
        self.record_bytes() + index_bytes + 3 * BLOCK
    }

    /// Dead entries, and the padding of flushes.
    pub(super) fn garbage_bytes(&self) -> u64 {
        self.end.saturating_sub(self.record_bytes())
    }

    fn record_bytes(&self) -> u64 {
        self.live_bytes + self.live_entries * RECORD_HEADER_BYTES
    }

    fn used_bytes(&self) -> u64 {
        self.layout.map_or(self.end, |index| self.size_bytes + index.size_bytes)
    }
}

pub(super) struct State {
    pub copies: BTreeMap<SegmentId, Runs>,
    /// By number. Only the last one can be open.
    pub extents: BTreeMap<u64, Extent>,
    /// The index of the open extent.
    pub index: Arc<Index>,
    pub fences: Fences,
    pub doubt: Doubt,
    /// How often records were found lost since the start.
    pub losses: u64,
    /// Whether the store has been compared with the catalog since the start. Until then its progress must stand still.
    pub has_resumed: bool,
    /// No extent is opened under a lower number.
    pub least_new_extent: u64,
    /// The segments that may have a gap or a damaged entry.
    pub suspects: BTreeSet<SegmentId>,
    /// The names of files that are ready to become extents.
    pub spares: Vec<String>,
    pub has_ballast: bool,
    pub space: Space,
    /// With [`StoreConfig::shared_dir`], what that holds and what it will hold once all that is here has been tiered.
    pub shared_bytes: Option<u64>,
}

impl State {
    pub(super) fn new(config: &StoreConfig, fences: Fences, doubt: Doubt) -> Self {
        Self {
            copies: BTreeMap::new(),
            extents: BTreeMap::new(),
            index: Arc::default(),
            fences,
            doubt,
            losses: 0,
            has_resumed: false,
            least_new_extent: 1,
            suspects: BTreeSet::new(),
            spares: Vec::new(),
            has_ballast: false,
            space: Space::new(config.extent_bytes),
            shared_bytes: None,
        }
    }

    pub(super) fn runs(&self, segment: SegmentId) -> &Runs {
        self.copies.get(&segment).unwrap_or(Runs::NONE)
    }

    /// How many entries of a segment are stored, or `None` for "I can't tell".
    pub(super) fn holding(&self, segment: SegmentId) -> Option<u64> {
        let runs = self.runs(segment);
        (runs.is_sound() && !self.doubt.covers(segment)).then_some(runs.prefix().0)
    }

    pub(super) fn open_extent(&self) -> Option<&Extent> {
        self.extents.values().next_back().filter(|extent| extent.layout.is_none())
    }

    pub(super) fn extent_mut(&mut self, number: u64) -> &mut Extent {
        self.extents.get_mut(&number).expect("an extent stays while anything refers to it")
    }

    /// Adds an entry of the open extent.
    pub(super) fn add_entry(&mut self, extent: u64, position: u64, header: &EntryHeader) {
        Arc::make_mut(&mut self.index).insert(position, header);
        self.add_run(header.segment, Run::of(header, extent));
    }

    pub(super) fn add_run(&mut self, segment: SegmentId, run: Run) {
        let extent = self.extent_mut(run.extent);
        extent.live_entries += run.count();
        extent.live_bytes += u64::from(run.size_bytes);
        let runs = self.copies.entry(segment).or_default();
        let replaced = runs.insert(run);
        if run.damaged || run.end > runs.prefix() {
            self.suspects.insert(segment);
        }
        self.release(&replaced);
    }

    /// Points the runs of the open extent at its index file.
    pub(super) fn close_extent(&mut self, number: u64, summary: &Summary) {
        self.extent_mut(number).layout = Some(summary.layout);
        self.index = Arc::default();
        for (segment, row) in &summary.runs {
            if let Some(runs) = self.copies.get_mut(segment) {
                runs.update(row.first..row.end, number, |run| run.first_slot = row.slot_of(run.first));
            }
        }
    }

    /// Replaces what is known of a closed extent with what a scan has found there.
    pub(super) fn replace_index(&mut self, number: u64, summary: Summary) {
        self.extent_mut(number).layout = Some(summary.layout);
        let mut affected = BTreeMap::new();
        for segment in self.runs_in(number).into_iter().map(|(segment, _)| segment).collect::<BTreeSet<_>>() {
            let mut others = self.runs(segment).all().to_vec();
            others.retain(|run| run.extent != number);
            affected.insert(segment, others);
            self.remove_copy(segment);
        }
        for (segment, run) in summary.runs {
            affected.entry(segment).and_modify(|runs| runs.push(run));
        }
        for (segment, mut runs) in affected {
            runs.sort_by_key(|run| run.extent);
            runs.into_iter().for_each(|run| self.add_run(segment, run));
        }
    }

    pub(super) fn runs_in(&self, extent: u64) -> Vec<(SegmentId, Run)> {
        let all = self.copies.iter().flat_map(|(segment, runs)| runs.all().iter().map(|run| (*segment, *run)));
        all.filter(|(_, run)| run.extent == extent).collect()
    }

    /// Records that an entry cannot be read from `extent`. Returns whether that is news.
    pub(super) fn mark_damaged(&mut self, segment: SegmentId, entry: EntryId, extent: u64) -> bool {
        let Some(runs) = self.copies.get_mut(&segment) else { return false };
        let is_news = runs.holding(entry).is_some_and(|run| run.extent == extent && !run.damaged);
        if is_news {
            runs.set_damaged(entry..entry + 1, extent, true);
            self.suspects.insert(segment);
        }
        is_news
    }

    pub(super) fn truncate(&mut self, segment: SegmentId, end: EntryId) {
        let removed = self.copies.get_mut(&segment).map(|runs| runs.truncate(end));
        self.release(&removed.unwrap_or_default());
    }

    pub(super) fn remove_copy(&mut self, segment: SegmentId) {
        self.truncate(segment, EntryId(0));
        self.copies.remove(&segment);
    }

    pub(super) fn remove_deleted_partitions(&mut self) {
        let is_kept = |segment: &SegmentId| self.fences.of(segment.partition) != Epoch::DELETED;
        self.doubt.segments.retain(is_kept);
        let deleted: Vec<_> = self.copies.keys().copied().filter(|segment| !is_kept(segment)).collect();
        deleted.into_iter().for_each(|segment| self.remove_copy(segment));
    }

    fn release(&mut self, runs: &[Run]) {
        for run in runs {
            let extent = self.extent_mut(run.extent);
            extent.live_entries -= run.count();
            extent.live_bytes -= u64::from(run.size_bytes);
        }
    }

    pub(super) fn manifest(&self, generation: u64) -> Manifest {
        Manifest {
            generation,
            extents: self.extents.values().map(|extent| (extent.id, extent.end)).collect(),
            open_bytes: self.open_extent().map(|extent| extent.size_bytes),
            fences: self.fences.clone(),
            doubt: self.doubt.clone(),
        }
    }

    /// Works out the free space, given what the file system has left.
    pub(super) fn measure(&mut self, config: &StoreConfig, available_bytes: u64) {
        let under_limit = config.max_disk_bytes.map_or(u64::MAX, |limit| limit.saturating_sub(self.used_bytes()));
        let spare_bytes = self.spares.len() as u64 * config.extent_bytes;
        let on_disk = available_bytes.saturating_add(spare_bytes).saturating_sub(self.index.size_bytes());
        self.space.set_free(under_limit.min(on_disk), under_limit.saturating_sub(self.shared_bytes.unwrap_or(0)));
    }

    /// With the index that the open extent will get, which for tiny entries is nearly as large as they are.
    fn used_bytes(&self) -> u64 {
        self.extents.values().map(Extent::used_bytes).sum::<u64>() + self.index.size_bytes()
    }

    pub(super) fn live_bytes(&self) -> u64 {
        self.extents.values().map(|extent| extent.live_bytes).sum()
    }

    pub(super) fn status(&self) -> Status {
        Status {
            writable: self.space.is_writable() && !self.doubt.everything,
            used_bytes: self.used_bytes(),
            live_bytes: self.live_bytes(),
            free_bytes: self.space.usable_bytes(),
            reserve_bytes: self.space.reserve_bytes(),
        }
    }
}
