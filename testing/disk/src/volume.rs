//! What a [`MemoryDisk`](super::MemoryDisk) holds: a durable state, a live one, and the edits between the two.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rand::Rng;

/// What a power cut keeps or loses as a whole.
pub(super) const SECTOR_BYTES: usize = 512;

pub(super) type Sector = Arc<[u8; SECTOR_BYTES]>;

/// A sparse file.
#[derive(Clone, Default)]
pub(super) struct Content {
    pub size_bytes: u64,
    pub sectors: BTreeMap<u64, Sector>,
}

impl Content {
    pub(super) fn resize(&mut self, size_bytes: u64) {
        self.sectors.split_off(&size_bytes.div_ceil(SECTOR_BYTES as u64));
        if let Some(last) = self.sectors.get_mut(&(size_bytes / SECTOR_BYTES as u64)) {
            Arc::make_mut(last)[size_bytes as usize % SECTOR_BYTES..].fill(0);
        }
        self.size_bytes = size_bytes;
    }
}

#[derive(Clone, Copy)]
pub(super) enum View {
    Live,
    Durable,
}

/// A file's content in each [`View`].
pub(super) type Inode = Arc<Mutex<[Content; 2]>>;

pub(super) enum Edit {
    Write {
        file: Inode,
        index: u64,
        sector: Sector,
        end: u64,
    },
    Resize {
        file: Inode,
        size_bytes: u64,
    },
    Flush {
        file: Inode,
    },
    /// Gives the file this one name in `dir`, or none.
    Name {
        file: Inode,
        dir: PathBuf,
        path: Option<PathBuf>,
    },
    FlushDir {
        dir: PathBuf,
    },
}

impl Edit {
    fn written_file(&self) -> Option<&Inode> {
        match self {
            Self::Write { file, .. } | Self::Resize { file, .. } => Some(file),
            _ => None,
        }
    }

    fn writes_to(&self, file: &Inode) -> bool {
        self.written_file().is_some_and(|written| Arc::ptr_eq(written, file))
    }

    fn is_flushed_by(&self, flush: &Self) -> bool {
        match (self, flush) {
            (Self::Name { dir, .. }, Self::FlushDir { dir: flushed }) => dir == flushed,
            (_, Self::Flush { file }) => self.writes_to(file),
            _ => false,
        }
    }
}

#[derive(Default)]
pub(super) struct Volume {
    names: [BTreeMap<PathBuf, Inode>; 2],
    /// Edits that have certainly been made and are not durable yet.
    unflushed: Vec<Edit>,
    /// The calls that a crash may still undo, oldest first.
    undoable: Vec<Vec<Edit>>,
    settled_calls: u64,
}

impl Volume {
    pub(super) fn names(&self) -> &BTreeMap<PathBuf, Inode> {
        &self.names[View::Live as usize]
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.names().values().map(|file| (file.lock()[View::Live as usize].sectors.len() * SECTOR_BYTES) as u64).sum()
    }

    /// How many calls have changed the volume.
    pub(super) fn calls(&self) -> u64 {
        self.settled_calls + self.undoable.len() as u64
    }

    pub(super) fn call(&mut self, edits: Vec<Edit>) {
        edits.iter().for_each(|edit| self.apply(edit, View::Live));
        self.undoable.push(edits);
    }

    pub(super) fn name(&mut self, file: Inode, within: &Path, path: Option<&Path>) {
        let dir = within.parent().unwrap_or(within).to_owned();
        self.call(vec![Edit::Name { file, dir, path: path.map(Path::to_owned) }]);
    }

    /// Puts the first `calls` calls beyond undoing, so that their flushes take effect.
    pub(super) fn settle(&mut self, calls: u64) {
        let count = self.undoable.len().min(calls.saturating_sub(self.settled_calls) as usize);
        self.settled_calls += count as u64;
        for edit in self.undoable.drain(..count).flatten().collect::<Vec<_>>() {
            if matches!(edit, Edit::Flush { .. } | Edit::FlushDir { .. }) {
                let flushed: Vec<_> = self.unflushed.extract_if(.., |earlier| earlier.is_flushed_by(&edit)).collect();
                flushed.iter().for_each(|earlier| self.apply(earlier, View::Durable));
            } else {
                self.unflushed.push(edit);
            }
        }
    }

    /// Undoes a random suffix of the undoable calls.
    pub(super) fn interrupt(&mut self, random: &mut impl Rng) {
        self.settle(self.settled_calls + random.random_range(0..=self.undoable.len()) as u64);
        self.settled_calls = self.calls();
        let undone: Vec<_> = self.undoable.drain(..).flatten().collect();
        self.forget(&undone);
    }

    /// Makes a random share of the unflushed edits durable and loses the rest: those of one file, or all.
    pub(super) fn tear(&mut self, only: Option<&Inode>, random: &mut impl Rng) {
        self.settle(u64::MAX);
        // Keeping nearly all or nearly nothing finds other bugs than a fair coin does.
        let kept_share = [0.0, 0.1, 0.5, 0.9, 1.0][random.random_range(0..5)];
        let torn: Vec<_> = self.unflushed.extract_if(.., |edit| only.is_none_or(|file| edit.writes_to(file))).collect();
        for edit in torn.iter().filter(|_| random.random_bool(kept_share)) {
            self.apply(edit, View::Durable);
        }
        self.forget(&torn);
    }

    /// Changes a file behind the back of whoever uses it.
    pub(super) fn damage(&mut self, file: &Inode, change: impl Fn(&mut Content)) {
        self.call(vec![Edit::Flush { file: file.clone() }]);
        self.settle(u64::MAX);
        file.lock().iter_mut().for_each(change);
    }

    /// Rebuilds the live view without `lost`.
    fn forget(&mut self, lost: &[Edit]) {
        let mut files: Vec<_> = lost.iter().filter_map(Edit::written_file).collect();
        files.dedup_by(|a, b| Arc::ptr_eq(a, b));
        for file in files {
            let [live, durable] = &mut *file.lock();
            live.clone_from(durable);
        }
        self.names[View::Live as usize] = self.names[View::Durable as usize].clone();
        let unflushed = std::mem::take(&mut self.unflushed);
        unflushed.iter().for_each(|edit| self.apply(edit, View::Live));
        self.unflushed = unflushed;
    }

    fn apply(&mut self, edit: &Edit, view: View) {
        match edit {
            Edit::Write { file, index, sector, end } => {
                let content = &mut file.lock()[view as usize];
                content.sectors.insert(*index, sector.clone());
                content.size_bytes = content.size_bytes.max(*end);
            }
            Edit::Resize { file, size_bytes } => file.lock()[view as usize].resize(*size_bytes),
            Edit::Name { file, path, .. } => {
                let names = &mut self.names[view as usize];
                names.retain(|_, named| !Arc::ptr_eq(named, file));
                names.extend(path.clone().map(|path| (path, file.clone())));
            }
            Edit::Flush { .. } | Edit::FlushDir { .. } => {}
        }
    }
}
