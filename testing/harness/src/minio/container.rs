//! MinIO in a container. The image is made here from the static binary, so that no registry is needed.

use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::LazyLock;

use testcontainers_modules::minio::MinIO;
use testcontainers_modules::testcontainers::core::Mount;
use testcontainers_modules::testcontainers::runners::AsyncRunner;
use testcontainers_modules::testcontainers::{ContainerAsync, ImageExt};

use super::SETTINGS;
use crate::background::Background;
use crate::{PATIENCE, run, tool};

const IMAGE: &str = "tidelog-test-minio";

/// The tag of the image, which is the binary's release. The image is made on first use.
static TAG: LazyLock<String> = LazyLock::new(|| {
    let binary = tool("minio").canonicalize().unwrap();
    let version = run(Command::new(&binary).arg("--version")).success();
    let tag = version.text().split_whitespace().nth(2).expect("`minio version RELEASE`").to_owned();
    let image = format!("{IMAGE}:{tag}");
    if !run(Command::new("docker").args(["image", "inspect", &image])).status.success() {
        let files = tempfile::NamedTempFile::new().unwrap();
        run(Command::new("tar").arg("-cf").arg(files.path()).arg("-C").arg(binary.parent().unwrap()).arg("minio"))
            .success();
        let entrypoint = r#"--change=ENTRYPOINT ["/minio"]"#;
        run(Command::new("docker").args(["import", entrypoint]).arg(files.path()).arg(image)).success();
    }
    tag
});

pub(super) fn docker_runs() -> bool {
    static RUNS: LazyLock<bool> =
        LazyLock::new(|| Command::new("docker").arg("version").output().is_ok_and(|output| output.status.success()));
    *RUNS
}

/// Dropping it removes the container.
pub(super) struct Container {
    running: Option<ContainerAsync<MinIO>>,
    background: Background,
}

impl Container {
    /// It shares the host's network, and so listens on the loopback address in `arguments` and on no published port.
    pub(super) fn start(home: &str, arguments: &[&str]) -> Self {
        let owner = std::fs::metadata(home).unwrap();
        let request = MinIO::default()
            .with_name(IMAGE)
            .with_tag(&*TAG)
            .with_cmd(arguments.iter().copied())
            .with_network("host")
            .with_mount(Mount::bind_mount(home, home))
            .with_user(format!("{}:{}", owner.uid(), owner.gid()))
            .with_startup_timeout(PATIENCE);
        // The module's console address, which is a wildcard, is taken back.
        let variables = SETTINGS.into_iter().chain([("HOME", home), ("MINIO_CONSOLE_ADDRESS", "")]);
        let request = variables.fold(request, |request, (name, value)| request.with_env_var(name, value));
        let background = Background::new();
        Self { running: Some(background.wait(request.start()).unwrap()), background }
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let running = self.running.take();
        self.background.wait(async { drop(running) });
    }
}
