//! A folder and a loopback address that no other test uses.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU16, Ordering};

use tempfile::TempDir;

/// Whoever listens on this port of an address owns the address, also against other runs of the tests. The ports after
/// it lie below those that the kernel hands out, so one stays free while its node is down.
const CLAIM_PORT: u16 = 17_000;

/// The distance between addresses, since `tidelog local` uses a run of ports.
const PORT_STEP: u16 = 10;

pub(crate) struct Sandbox {
    folder: TempDir,
    claim: TcpListener,
    last_port: AtomicU16,
}

impl Sandbox {
    pub(crate) fn new() -> Self {
        let claim = super::wait_for("a free address in 127.0.0.0/8", || {
            let [a, b, c, ..] = RandomState::new().hash_one(()).to_le_bytes().map(|byte| byte.clamp(1, 254));
            TcpListener::bind((Ipv4Addr::new(127, a, b, c), CLAIM_PORT)).ok()
        });
        // Not the system's temporary folder, which may be memory and so have no direct I/O.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self { folder, claim, last_port: AtomicU16::new(CLAIM_PORT) }
    }

    /// The address without a port.
    pub(crate) fn host(&self) -> String {
        self.claim.local_addr().unwrap().ip().to_string()
    }

    /// A `HOST:PORT` that nothing uses yet.
    pub(crate) fn address(&self) -> String {
        format!("{}:{}", self.host(), self.last_port.fetch_add(PORT_STEP, Ordering::Relaxed) + PORT_STEP)
    }

    /// The path of `name` in the folder.
    pub(crate) fn path(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }

    /// Writes a file in the folder, and returns its path.
    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        std::fs::write(&path, content).unwrap();
        path
    }
}
