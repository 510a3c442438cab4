//! Rebuilds a store's state from its files.
//!
//! | found | what happens |
//! |---|---|
//! | a closed extent with its index | the index's rows are loaded, and the extent is not read |
//! | the same, but the extent is short or missing | its entries count as damaged until they are read or repaired |
//! | a closed extent whose index is missing or damaged | it is scanned, and indexed again |
//! | the open extent | it is flushed and scanned, and writing goes on at its end |
//! | a scan finds records lost | everything is in doubt, and the extent is closed with what is left |
//! | the manifest is missing or damaged | everything is in doubt, and the extents that exist are taken as closed |
//! | a file that the manifest does not name | it is what a crash left behind, and is removed |
//! | an unknown format version, or an I/O error | the store does not open |
//!
//! A crash at any point leaves one of these cases again.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use tidelog_env::disk::{Access, Disk, File, UNFINISHED_SUFFIX};

use super::files::{self, BALLAST, ExtentId, SPARE_SUFFIX};
use super::flush::BLOCK;
use super::index;
use super::manifest::Manifest;
use super::runs::Run;
use super::scan::{self, Expected, Scan};
use super::state::{Extent, State};
use super::{StoreConfig, StoreError};

/// The state, and the extent in which writing goes on.
pub(super) fn restart(disk: &dyn Disk, config: &StoreConfig) -> Result<(State, Option<Arc<dyn File>>), StoreError> {
    match attempt(disk, config) {
        Err(StoreError::Io(error)) if files::is_full(&error) => {
            let set_aside =
                disk.list(&config.dir)?.into_iter().filter(|name| name == BALLAST || name.ends_with(SPARE_SUFFIX));
            set_aside.map(|name| config.dir.join(name)).try_for_each(|path| files::remove(disk, &path))?;
            attempt(disk, config)
        }
        result => result,
    }
}

fn attempt(disk: &dyn Disk, config: &StoreConfig) -> Result<(State, Option<Arc<dyn File>>), StoreError> {
    let dir = &config.dir;
    // A killed process may have left names that are visible and not durable.
    disk.flush_dir(dir)?;
    let names = disk.list(dir)?;
    let manifest = Manifest::load(disk, dir)?;
    let Manifest { fences, doubt, .. } = manifest.clone().unwrap_or_default();
    let mut restart = Restart { disk, dir, state: State::new(config, fences, doubt), manifest };
    let file = match restart.manifest.clone() {
        Some(manifest) => restart.load_named(&manifest)?,
        None => restart.load_unnamed(&names, config.must_exist).map(|()| None)?,
    };
    restart.sort_out_other_files(&names, config)?;

    let mut state = restart.state;
    state.remove_deleted_partitions();
    state.measure(config, disk.available_bytes(dir)?);
    Ok((state, file))
}

struct Restart<'a> {
    disk: &'a dyn Disk,
    dir: &'a Path,
    state: State,
    manifest: Option<Manifest>,
}

impl Restart<'_> {
    fn load_named(&mut self, manifest: &Manifest) -> Result<Option<Arc<dyn File>>, StoreError> {
        let mut extents = manifest.extents.clone();
        let open = manifest.open_bytes.and_then(|size_bytes| extents.pop().zip(Some(size_bytes)));
        for (id, end) in extents {
            self.load_closed(id, Expected::closed_at(end))?;
        }
        let Some(((id, flushed), size_bytes)) = open else { return Ok(None) };
        self.load_open(id, Expected { size_bytes, flushed, generation: Some(manifest.generation) })
    }

    fn load_unnamed(&mut self, names: &[String], must_exist: bool) -> Result<(), StoreError> {
        let extents: Vec<_> = names.iter().filter_map(|name| ExtentId::from_file_name(name)).collect();
        if extents.is_empty() && !must_exist {
            return Ok(Manifest::default().save(self.disk, self.dir)?);
        }
        self.doubt_everything(super::manifest::FILE)?;
        for id in extents {
            // Two extents share a number only if the removal of one was cut short, so either may go.
            if !self.state.extents.contains_key(&id.number) {
                let size_bytes = self.flush_and_measure(id)? / BLOCK * BLOCK;
                self.load_closed(id, Expected { size_bytes, flushed: 0, generation: None })?;
            }
        }
        Ok(())
    }

    fn load_closed(&mut self, id: ExtentId, expected: Expected) -> Result<(), StoreError> {
        let Some(summary) = index::load(self.disk, self.dir, id)? else {
            tracing::warn!(file = id.index_name(), "rebuilding a missing or damaged index");
            return self.close(id, scan::scan(self.disk, self.dir, id, expected)?);
        };
        let size_bytes = self.size_bytes(&id.file_name())?;
        let damaged = size_bytes < summary.extent_end;
        if damaged {
            tracing::warn!(file = id.file_name(), "an extent is short or missing; its entries will be repaired");
        }
        self.add_closed(id, size_bytes, summary, damaged);
        Ok(())
    }

    fn load_open(&mut self, id: ExtentId, expected: Expected) -> Result<Option<Arc<dyn File>>, StoreError> {
        // What is found here will be answered for, so a power cut must no longer be able to take it.
        self.flush_and_measure(id)?;
        let scan = scan::scan(self.disk, self.dir, id, expected)?;
        scan.fences.iter().for_each(|(partition, epoch)| self.state.fences.raise(*partition, *epoch));
        if scan.lost_records {
            return self.close(id, scan).map(|()| None);
        }
        self.state.extents.insert(id.number, Extent::new(id, scan.end, expected.size_bytes));
        scan.index
            .all_slots()
            .for_each(|slot| self.state.add_run(slot.header.segment, Run::of(&slot.header, id.number)));
        self.mark_damaged(id, &scan);
        self.state.index = Arc::new(scan.index);
        Ok(Some(self.disk.open(&id.path(self.dir), Access::Direct)?))
    }

    fn close(&mut self, id: ExtentId, scan: Scan) -> Result<(), StoreError> {
        // Before the index, which after another restart would hide that anything is gone.
        if scan.lost_records {
            self.doubt_everything(&id.file_name())?;
        }
        let summary = scan.index.save(self.disk, self.dir, id, scan.end)?;
        self.add_closed(id, self.size_bytes(&id.file_name())?, summary, false);
        self.mark_damaged(id, &scan);
        Ok(())
    }

    fn add_closed(&mut self, id: ExtentId, size_bytes: u64, summary: index::Summary, damaged: bool) {
        let extent = Extent { layout: Some(summary.layout), ..Extent::new(id, summary.extent_end, size_bytes) };
        self.state.extents.insert(id.number, extent);
        summary.runs.into_iter().for_each(|(segment, run)| self.state.add_run(segment, Run { damaged, ..run }));
    }

    fn mark_damaged(&mut self, id: ExtentId, scan: &Scan) {
        for (segment, entry) in &scan.damaged {
            tracing::warn!(file = id.file_name(), %segment, %entry, "an entry is damaged");
            self.state.mark_damaged(*segment, *entry, id.number);
        }
    }

    fn doubt_everything(&mut self, file: &str) -> io::Result<()> {
        tracing::error!(file, "stored records are lost; no appends are taken until epochs are reloaded from metadata");
        self.state.doubt.everything = true;
        self.manifest.as_mut().map_or(Ok(()), |manifest| {
            manifest.doubt.everything = true;
            manifest.save(self.disk, self.dir)
        })
    }

    fn sort_out_other_files(&mut self, names: &[String], config: &StoreConfig) -> io::Result<()> {
        let own_files = |extent: &Extent| [Some(extent.id.file_name()), extent.layout.map(|_| extent.id.index_name())];
        let in_use: BTreeSet<_> = self.state.extents.values().flat_map(own_files).flatten().collect();
        for name in names.iter().filter(|name| !in_use.contains(*name)) {
            if name == BALLAST {
                self.state.has_ballast = true;
            } else if name.ends_with(SPARE_SUFFIX) && self.size_bytes(name)? == config.extent_bytes {
                self.state.spares.push(name.clone());
            } else if [".extent", ".index", SPARE_SUFFIX, UNFINISHED_SUFFIX].iter().any(|end| name.ends_with(end)) {
                files::remove(self.disk, &self.dir.join(name))?;
            }
        }
        Ok(())
    }

    fn flush_and_measure(&self, id: ExtentId) -> io::Result<u64> {
        let file = files::if_present(self.disk.open(&id.path(self.dir), Access::Direct))?;
        file.map_or(Ok(0), |file| files::flush(&*file).and_then(|()| file.size_bytes()))
    }

    /// Zero for a missing file.
    fn size_bytes(&self, name: &str) -> io::Result<u64> {
        let file = files::if_present(self.disk.open(&self.dir.join(name), Access::Buffered))?;
        file.map_or(Ok(0), |file| file.size_bytes())
    }
}
