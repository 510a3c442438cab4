//! The way to the source tree, and to the programs that tests need.

use std::path::{Path, PathBuf};

/// A path in the source tree.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// Finds a program that `scripts/install-tools` provides, such as `minio`, or the `python` that has grpcio-tools.
pub fn tool(name: &str) -> PathBuf {
    let mut folders = vec![in_repository(".tools/venv/bin"), in_repository(".tools/conda/bin")];
    // Any other Python lacks the packages.
    if !name.starts_with("python") {
        folders.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
    }
    let found = folders.into_iter().map(|folder| folder.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("this test needs {name}: run scripts/test, or scripts/install-tools once"))
}
