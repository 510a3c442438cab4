//! The operating system's file system.

use std::any::Any;
use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use rustix::io::Errno;

use super::{Access, Disk, File};
use crate::Job;
use crate::scheduler::on_blocking_thread;

/// A call that finds no free file descriptor is repeated this often, with this pause.
const OPEN_RETRIES: usize = 1_000;
const OPEN_PAUSE: Duration = Duration::from_millis(10);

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
        let mut names = with_descriptor(|| fs::read_dir(dir))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    fn create(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        let create = || fs::File::options().read(true).write(true).create(true).truncate(true).open(path);
        Ok(OsFile::share(with_descriptor(create)?, access))
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        Ok(OsFile::share(with_descriptor(|| fs::File::options().read(true).write(true).open(path))?, access))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn flush_dir(&self, dir: &Path) -> io::Result<()> {
        with_descriptor(|| fs::File::open(dir))?.sync_all()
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

/// Waits out a lack of descriptors, such as a burst of reads causes. To a caller it would look like a failing disk.
fn with_descriptor<T>(open: impl Fn() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..OPEN_RETRIES {
        match open() {
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) => {
                std::thread::sleep(OPEN_PAUSE);
            }
            opened => return opened,
        }
    }
    open()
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

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn a_lack_of_descriptors_is_waited_out_and_no_other_failure() {
        let failures = RefCell::new([Errno::MFILE, Errno::NFILE, Errno::IO].into_iter());
        let open = || failures.borrow_mut().next().map_or(Ok(()), |failure| Err(failure.into()));
        assert_eq!(Errno::from_io_error(&with_descriptor(open).unwrap_err()), Some(Errno::IO));
    }
}
