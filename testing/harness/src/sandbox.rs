//! A folder and a loopback address that no other test uses.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU16, Ordering};

use tempfile::TempDir;

/// Whoever listens on this port of an address owns the address, also against other runs of the tests. The ports after
/// it lie below those that the kernel hands out, so one stays free while its node is down.
const CLAIM_PORT: u16 = 17_000;

/// The distance between addresses, since `tidelog local` uses a run of ports.
const PORT_STEP: u16 = 10;

/// Dropping it removes the folder.
pub struct Sandbox {
    folder: TempDir,
    claim: TcpListener,
    last_port: AtomicU16,
}

impl Sandbox {
    /// Claims an address and makes a folder.
    #[expect(clippy::new_without_default, reason = "it takes resources, which a default should not")]
    pub fn new() -> Self {
        let claim = crate::wait_for("a free address in 127.0.0.0/8", || {
            let [a, b, c, ..] = RandomState::new().hash_one(()).to_le_bytes().map(|byte| byte.clamp(1, 254));
            TcpListener::bind((Ipv4Addr::new(127, a, b, c), CLAIM_PORT)).ok()
        });
        let folder = tempfile::tempdir_in(&crate::setup().folder).unwrap();
        Self { folder, claim, last_port: AtomicU16::new(CLAIM_PORT) }
    }

    /// The address without a port.
    pub fn host(&self) -> String {
        self.claim.local_addr().unwrap().ip().to_string()
    }

    /// A `HOST:PORT` that nothing uses yet.
    pub fn address(&self) -> String {
        format!("{}:{}", self.host(), self.last_port.fetch_add(PORT_STEP, Ordering::Relaxed) + PORT_STEP)
    }

    /// The path of `name` in the folder.
    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }

    /// How many processes have a path in the folder on their command line.
    pub fn processes(&self) -> usize {
        let processes = std::fs::read_dir("/proc").unwrap();
        let lines = processes.filter_map(|process| std::fs::read_to_string(process.ok()?.path().join("cmdline")).ok());
        lines.filter(|line| line.contains(&self.path(""))).count()
    }

    /// The disk space that the folder takes. Files may come and go while it is counted.
    pub fn used_bytes(&self) -> u64 {
        used_bytes(self.folder.path())
    }

    /// Writes a file in the folder, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        std::fs::write(&path, content).unwrap();
        path
    }
}

fn used_bytes(path: &Path) -> u64 {
    let inside = std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| used_bytes(&entry.path()));
    path.symlink_metadata().map_or(0, |found| 512 * found.blocks()) + inside.sum::<u64>()
}
