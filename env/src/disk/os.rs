//! The operating system's file system.

use std::any::Any;
use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::{Access, Disk, File};
use crate::Job;
use crate::scheduler::on_blocking_thread;

/// Real files.
pub struct OsDisk;

impl Disk for OsDisk {
    fn run(&self, job: Job) -> BoxFuture<'static, ()> {
        on_blocking_thread(job)
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        let dir = std::path::absolute(dir)?;
        let missing: Vec<_> = dir.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
        fs::create_dir_all(&dir)?;
        missing.iter().filter_map(|created| created.parent()).try_for_each(|parent| self.flush_dir(parent))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let mut names = fs::read_dir(dir)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    fn create(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        Ok(OsFile::share(fs::File::options().read(true).write(true).create(true).truncate(true).open(path)?, access))
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        Ok(OsFile::share(fs::File::options().read(true).write(true).open(path)?, access))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn flush_dir(&self, dir: &Path) -> io::Result<()> {
        fs::File::open(dir)?.sync_all()
    }

    fn lock(&self, dir: &Path) -> io::Result<Box<dyn Any + Send + Sync>> {
        let guard = fs::File::open(dir)?;
        guard.try_lock()?;
        Ok(Box::new(guard))
    }

    fn available_bytes(&self, dir: &Path) -> io::Result<u64> {
        let stats = rustix::fs::statvfs(dir)?;
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }
}

struct OsFile {
    file: fs::File,
    direct: bool,
}

impl OsFile {
    fn share(file: fs::File, access: Access) -> Arc<dyn File> {
        Arc::new(Self { direct: access == Access::Direct && bypass_page_cache(&file), file })
    }
}

/// A file system without direct I/O refuses the flag, and the file stays buffered.
#[cfg(target_os = "linux")]
fn bypass_page_cache(file: &fs::File) -> bool {
    rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::DIRECT).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn bypass_page_cache(_: &fs::File) -> bool {
    false
}

impl File for OsFile {
    fn size_bytes(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, position)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, position)
    }

    fn resize(&self, size_bytes: u64) -> io::Result<()> {
        self.file.set_len(size_bytes)
    }

    fn flush(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn is_direct(&self) -> bool {
        self.direct
    }
}
