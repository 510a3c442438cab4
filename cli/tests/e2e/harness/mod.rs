//! Runs the built binary as a user would: clusters of real processes, commands, and HTTP requests.
//!
//! Tests run side by side, so each has a [`Sandbox`]: a temporary folder and a loopback address of its own. Whatever
//! a test starts is killed when it is dropped, and the logs of its nodes are printed if it fails.

mod cluster;
mod command;
mod http;
mod node;
mod sandbox;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub(crate) use self::cluster::Cluster;
pub(crate) use self::command::{Output, Process, run, run_with_input, tidelog};
pub(crate) use self::http::{Reply, request};
pub(crate) use self::node::Node;
pub(crate) use self::sandbox::Sandbox;

/// How long anything may take before it counts as hung. It is no promise of speed, so it is generous.
const PATIENCE: Duration = Duration::from_secs(90);

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Waits until `probe` has a value, and fails the test if `what` never happens.
#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = tokio::time::Instant::now() + PATIENCE;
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
pub(crate) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// A path in the source tree.
pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// Finds a program that `scripts/install-tools` provides, such as `grpcurl`, or the `python` that has grpcio-tools.
pub(crate) fn tool(name: &str) -> PathBuf {
    let mut folders = vec![in_repository(".tools/venv/bin"), in_repository(".tools/conda/bin")];
    // Any other Python lacks the packages.
    if !name.starts_with("python") {
        folders.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
    }
    let found = folders.into_iter().map(|folder| folder.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("this test needs {name}: run scripts/test, or scripts/install-tools once"))
}
