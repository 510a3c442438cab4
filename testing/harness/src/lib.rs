//! Runs the built binary as a user would: clusters of real processes, commands, and HTTP requests. The end-to-end
//! tests and `tidelog-bench` share it. Whatever does not go as it must, panics.
//!
//! Tests run side by side, so each has a [`Sandbox`]: a temporary folder and a loopback address of its own. Whatever
//! a test starts is killed when it is dropped, and the logs of its nodes are printed if it fails.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking, and so do its helpers")]

mod background;
mod balancer;
mod cluster;
mod command;
mod http;
mod minio;
mod network;
mod node;
mod postgres;
mod sandbox;
mod store;
mod store_proxy;
mod tools;
mod traffic;
mod zones;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

pub use crate::balancer::Balancer;
pub use crate::cluster::Cluster;
pub use crate::command::{Output, Process, children_cpu_time, run, run_with_input, tidelog};
pub use crate::http::{Reply, request, request_with};
pub use crate::minio::{Minio, Variables};
pub use crate::network::{CLIENT_ADDRESS, Network};
pub use crate::node::Node;
pub use crate::postgres::{Postgres, Sql};
pub use crate::sandbox::Sandbox;
pub use crate::store::Store;
pub use crate::store_proxy::{ProxyMode, StoreProxy};
pub use crate::tools::{in_repository, tool};
pub use crate::traffic::Traffic;
pub use crate::zones::Zones;

/// How long anything may take before it counts as hung. It is no promise of speed, so it is generous.
const PATIENCE: Duration = Duration::from_secs(90);

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Waits until `probe` has a value, and fails the test if `what` never happens.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    wait_within(PATIENCE, what, probe)
}

#[track_caller]
fn wait_within<T>(patience: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = tokio::time::Instant::now() + patience;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(tokio::time::Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Waits until `condition` holds, and fails the test if `what` never happens.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

static SETUP: OnceLock<Setup> = OnceLock::new();

/// Where things are. A test needs none: it uses Cargo's target directory.
#[derive(Debug)]
pub struct Setup {
    /// The `tidelog` binary.
    pub binary: PathBuf,
    /// The folder in which sandboxes are made.
    pub folder: PathBuf,
    /// A folder that gets a log for each node. Without one, logs are printed on a panic.
    pub logs: Option<PathBuf>,
    /// The `--threads` of bookies and brokers. Tests have two, so that they meet races on a small machine too.
    pub threads: Option<&'static str>,
}

impl Setup {
    /// Makes this the setup of the process. It must come before any other use of the harness.
    pub fn install(self) {
        SETUP.set(self).expect("the harness is in use already");
    }

    fn of_a_test() -> Self {
        let test = std::env::current_exe().unwrap();
        let binary = test.ancestors().map(|folder| folder.join("tidelog")).find(|binary| binary.is_file());
        // A test that starts no node needs none.
        let binary = binary.unwrap_or_else(|| test.with_file_name("tidelog"));
        // Not the system's temporary folder, which may be memory and so have no direct I/O.
        let folder = binary.with_file_name("tmp");
        std::fs::create_dir_all(&folder).unwrap();
        Self { binary, folder, logs: None, threads: Some("2") }
    }
}

fn setup() -> &'static Setup {
    SETUP.get_or_init(Setup::of_a_test)
}
