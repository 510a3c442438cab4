//! The writer's work on whole extents: opening, closing, reclaiming and indexing again.
//!
//! The manifest never names a file that a crash could take away, and nothing is stored in an extent before the manifest
//! names it. So a file that is missing at a restart is damage, and one that is not named is rubbish.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tidelog_env::disk::{Access, Disk, File};

use super::StoreError;
use super::files::{self, BALLAST, ExtentId, SPARE_SUFFIX};
use super::flush::{self, BLOCK};
use super::index::{Index, Summary};
use super::manifest::Manifest;
use super::scan::{self, Expected};
use super::state::{Extent, State};
use super::writer::Writer;

/// Dead extents come in bursts, a segment's worth at a time.
const MAX_SPARES: usize = 4;

/// The switch from one extent to the next.
struct Switch {
    closing: Option<(ExtentId, u64, Arc<Index>)>,
    opening: ExtentId,
    size_bytes: u64,
    spare: Option<String>,
    manifest: Manifest,
}

impl Switch {
    fn run(&self, disk: &dyn Disk, dir: &Path) -> io::Result<(Arc<dyn File>, Option<Summary>)> {
        let path = self.opening.path(dir);
        let spare = self.spare.as_ref().map(|spare| files::if_present(disk.rename(&dir.join(spare), &path)));
        let file = match spare.transpose()?.flatten() {
            Some(()) => disk.open(&path, Access::Direct)?,
            // Under load, writing zeros first would halve the throughput.
            None => disk.create(&path, Access::Direct)?,
        };
        file.resize(self.size_bytes)?;
        file.flush()?;
        // Either way the directory is flushed before the manifest names the file.
        let summary = match &self.closing {
            Some((id, end, index)) => Some(index.save(disk, dir, *id, *end)?),
            None => disk.flush_dir(dir).map(|()| None)?,
        };
        self.manifest.save(disk, dir)?;
        Ok((file, summary))
    }
}

impl Writer {
    /// Closes the open extent, and opens one that has room for a record of `record_bytes`.
    pub(super) async fn open_extent(&mut self, record_bytes: u64) -> io::Result<()> {
        let switch = self.plan_switch(record_bytes);
        let (opening, size_bytes) = (switch.opening, switch.size_bytes);
        let job = move |disk: &dyn Disk, dir: &Path| match switch.run(disk, dir) {
            Err(error) if files::is_full(&error) => files::remove(disk, &opening.path(dir)).and(Err(error)),
            result => result,
        };
        // If this fails, nothing tells which of the two extents the manifest calls open.
        self.manifest_is_stale = true;
        let (file, summary) = self.shared.on_disk(job).await?;
        self.manifest_is_stale = false;
        let closed = {
            let mut state = self.shared.state.lock();
            let closed = state.open_extent().map(|extent| (extent.id.number, extent.end, extent.size_bytes));
            if let Some(((number, ..), summary)) = closed.zip(summary) {
                state.close_extent(number, &summary);
            }
            state.extents.insert(opening.number, Extent::new(opening, 0, size_bytes));
            closed
        };
        // A file of the whole size can be recycled, which is worth a little space while there is enough.
        let is_tight = self.shared.state.lock().space.is_tight();
        if let Some((file, (number, end, size_bytes))) = self.file.replace(file).zip(closed)
            && end < if is_tight { size_bytes } else { size_bytes / 4 * 3 }
        {
            self.shared.env.on_disk(move |_| file.resize(end)).await?;
            self.shared.state.lock().extent_mut(number).size_bytes = end;
        }
        self.shared.upkeep.notify_one();
        Ok(())
    }

    fn plan_switch(&self, record_bytes: u64) -> Switch {
        let mut state = self.shared.state.lock();
        let number = state.extents.keys().next_back().map_or(0, |last| last + 1).max(state.least_new_extent);
        let opening = ExtentId { number, salt: self.shared.env.random.next_u64() };
        let share = if number == 1 { self.shared.config.first_extent_share } else { 1.0 };
        let size_bytes = (self.shared.config.extent_bytes as f64 * share) as u64 / BLOCK * BLOCK;
        let size_bytes = size_bytes.max(flush::padded_bytes(record_bytes) + BLOCK);
        let mut manifest = state.manifest(self.generation);
        manifest.extents.push((opening, 0));
        manifest.open_bytes = Some(size_bytes);
        let closing = state.open_extent().map(|extent| (extent.id, extent.end, state.index.clone()));
        Switch { closing, opening, size_bytes, spare: state.spares.pop(), manifest }
    }

    pub(super) async fn save_manifest(&mut self) -> io::Result<()> {
        let manifest = self.shared.state.lock().manifest(self.generation);
        self.manifest_is_stale = true;
        self.shared.on_disk(move |disk, dir| manifest.save(disk, dir)).await?;
        self.manifest_is_stale = false;
        Ok(())
    }

    pub(super) async fn amend(&mut self, change: impl FnOnce(&mut State)) -> io::Result<()> {
        change(&mut self.shared.state.lock());
        self.shared.upkeep.notify_one();
        self.shared.changed.notify_one();
        self.save_manifest().await
    }

    pub(super) async fn reclaim(&mut self) -> io::Result<()> {
        let is_dead = |_: &u64, extent: &mut Extent| extent.live_entries == 0 && extent.layout.is_some();
        let dead: Vec<_> = self.shared.state.lock().extents.extract_if(.., is_dead).map(|(_, dead)| dead).collect();
        // With no room even for the manifest, the files go first. A crash in between is then taken for damage.
        let saved = match self.save_manifest().await {
            Err(error) if !files::is_full(&error) => return Err(error),
            result => result.is_ok(),
        };
        for Extent { id, size_bytes, .. } in dead {
            let recycle = {
                let State { spares, space, .. } = &*self.shared.state.lock();
                let fits = size_bytes == self.shared.config.extent_bytes;
                saved && fits && spares.len() < MAX_SPARES && space.affords_spare(spares.len())
            };
            let spare = recycle.then(|| format!("{:016x}{SPARE_SUFFIX}", id.salt));
            let spare = self.shared.on_disk(move |disk, dir| retire(disk, dir, id, spare)).await?;
            self.shared.state.lock().spares.extend(spare);
        }
        if saved { Ok(()) } else { self.save_manifest().await }
    }

    pub(super) async fn reindex(&mut self, number: u64) -> Result<(), StoreError> {
        let closed = |extent: &Extent| extent.layout.map(|_| (extent.id, extent.end));
        let Some((id, end)) = self.shared.state.lock().extents.get(&number).and_then(closed) else { return Ok(()) };
        let scan = match self.shared.on_disk(move |disk, dir| scan::scan(disk, dir, id, Expected::closed_at(end))).await
        {
            Ok(scan) => scan,
            Err(error) => {
                tracing::warn!(%error, file = id.file_name(), "cannot rebuild a damaged index");
                return Ok(());
            }
        };
        tracing::warn!(file = id.index_name(), lost_records = scan.lost_records, "rebuilding a damaged index");
        // Before the index, which after a restart would hide that anything is gone.
        if scan.lost_records {
            self.amend(|state| (state.doubt.everything, state.losses) = (true, state.losses + 1)).await?;
        }
        let index = scan.index;
        let summary = self.shared.on_disk(move |disk, dir| index.save(disk, dir, id, end)).await?;
        let mut state = self.shared.state.lock();
        state.replace_index(number, summary);
        for (segment, entry) in scan.damaged {
            state.mark_damaged(segment, entry, number);
        }
        self.shared.changed.notify_one();
        Ok(())
    }

    /// Frees what was set aside, after the file system has run out of space.
    pub(super) async fn give_up_ballast(&mut self) -> io::Result<()> {
        let mut names = {
            let mut state = self.shared.state.lock();
            state.space.set_free(0, 0);
            state.has_ballast = false;
            std::mem::take(&mut state.spares)
        };
        names.push(BALLAST.to_owned());
        self.shared.changed.notify_one();
        self.shared
            .on_disk(move |disk, dir| names.iter().try_for_each(|name| files::remove(disk, &dir.join(name))))
            .await
    }
}

/// Removes a dead extent's files, or keeps the extent under the name `spare`, which is then returned.
fn retire(disk: &dyn Disk, dir: &Path, id: ExtentId, spare: Option<String>) -> io::Result<Option<String>> {
    files::remove(disk, &dir.join(id.index_name()))?;
    match spare {
        Some(spare) => Ok(files::if_present(disk.rename(&id.path(dir), &dir.join(&spare)))?.map(|()| spare)),
        None => files::remove(disk, &id.path(dir)).map(|()| None),
    }
}
