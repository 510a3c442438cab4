//! Keeps a run off the machine's network, and leaves nothing of it behind.
//!
//! The program starts itself again in namespaces of its own for network, mounts and process ids. When that inner
//! process ends, the kernel ends every node, frozen ones too, and removes every link and rule. It ends when its
//! standard input closes, so it cannot outlive the outer one, whose only other job is to remove the folder.

use std::io;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus, Stdio};

use anyhow::{Context, bail, ensure};
use tidelog_harness::{Setup, run};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

/// The hidden flag that gives the inner process its folder.
pub(crate) const INSIDE: &str = "inside";

/// Programs that a run needs, and the Debian packages that have them.
const TOOLS: [(&str, &str); 5] =
    [("unshare", "util-linux"), ("nsenter", "util-linux"), ("mount", "mount"), ("ip", "iproute2"), ("nft", "nftables")];

const DATA: &str = "data";
const LOGS: &str = "logs";

/// The outer process: runs the same command line inside, with a temporary folder under `dir`.
pub(crate) fn run_again_inside(dir: &Path) -> anyhow::Result<ExitCode> {
    ensure!(rustix::process::geteuid().is_root(), "making network namespaces needs root; run this with sudo");
    let path = std::env::var_os("PATH").unwrap_or_default();
    for (tool, package) in TOOLS {
        let found = std::env::split_paths(&path).any(|folder| folder.join(tool).is_file());
        ensure!(found, "{tool} is not on PATH; on Debian, run: apt-get install {package}");
    }
    let folder = tempfile::Builder::new().prefix("tidelog-bench-").tempdir_in(dir);
    let mut folder = folder.with_context(|| format!("cannot make a folder in {}", dir.display()))?;
    [DATA, LOGS].into_iter().try_for_each(|name| std::fs::create_dir(folder.path().join(name)))?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if runtime.block_on(supervise(folder.path()))?.success() {
        return Ok(ExitCode::SUCCESS);
    }
    std::fs::remove_dir_all(folder.path().join(DATA))?;
    if std::fs::read_dir(folder.path().join(LOGS))?.next().is_some() {
        folder.disable_cleanup(true);
        eprintln!("The nodes' logs are in {}", folder.path().join(LOGS).display());
    }
    Ok(ExitCode::FAILURE)
}

async fn supervise(folder: &Path) -> anyhow::Result<ExitStatus> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command.arg(std::env::current_exe()?).arg(format!("--{INSIDE}")).arg(folder).args(std::env::args_os().skip(1));
    let mut inner = command.process_group(0).stdin(Stdio::piped()).spawn().context("cannot run unshare")?;
    let tie = inner.stdin.take();
    tokio::select! {
        status = inner.wait() => return Ok(status?),
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    drop(tie);
    inner.wait().await?;
    bail!("interrupted")
}

/// The inner process: ties itself to the outer one, and points the harness at `binary` and `folder`.
pub(crate) fn settle_in(folder: &Path, binary: PathBuf) -> anyhow::Result<()> {
    ensure!(std::process::id() == 1, "--{INSIDE} is for this program's own use");
    std::thread::Builder::new().name("stdin".to_owned()).spawn(|| {
        drop(io::copy(&mut io::stdin(), &mut io::sink()));
        std::process::exit(1)
    })?;
    // The harness fails by panicking, and the first process of a namespace ignores the signal of an abort.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::exit(1);
    }));
    Setup { binary, folder: folder.join(DATA), logs: Some(folder.join(LOGS)), threads: None }.install();
    // `ip netns` keeps its names here.
    run(std::process::Command::new("mount").args(["--types", "tmpfs", "tidelog-bench", "/run"])).success();
    run(std::process::Command::new("ip").args(["link", "set", "lo", "up"])).success();
    Ok(())
}
