//! One node of a local cluster: this program again, as a child process.
//!
//! It says on its standard output when it is ready, logs to a file, and exits when its standard input closes. The
//! kernel closes that however the parent ends, so not even kill -9 of the parent leaves a child behind.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout, Command};

use crate::exit::ERROR_PREFIX;
use crate::process::{EXIT_WITH_STDIN, LOG_VARIABLES};
use crate::server::{READY, from_this_machine};
use crate::settings::VARIABLE_PREFIX;

/// How much of the end of a log is searched for the reason that its node ended.
const LAST_WORDS_BYTES: u64 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Metadata,
    Bookie,
    Broker,
}

impl Role {
    /// Each rests on those before it.
    pub(super) const ALL: [Self; 3] = [Self::Metadata, Self::Bookie, Self::Broker];

    /// The command that runs it.
    pub(super) fn command(self) -> &'static str {
        match self {
            Self::Metadata => "metadata",
            Self::Bookie => "bookie",
            Self::Broker => "broker",
        }
    }
}

/// Dropping it kills the process.
pub(crate) struct Child {
    pub(crate) role: Role,
    /// Such as `bookie-2`, which also names its folder and its log.
    pub(crate) name: String,
    pub(crate) address: String,
    pub(crate) pid: u32,
    pub(crate) log: PathBuf,
    /// Where this run's part of the log starts.
    log_start: u64,
    process: tokio::process::Child,
    stdout: Lines<BufReader<ChildStdout>>,
    /// Kept apart from `process`, which would close it when waited for.
    _stdin: ChildStdin,
}

impl Child {
    /// Starts node `number` of a role, with its files under `dir`.
    pub(super) fn start(
        dir: &Path,
        role: Role,
        number: usize,
        listen: SocketAddr,
        flags: &[OsString],
    ) -> anyhow::Result<Self> {
        let name = format!("{}-{number}", role.command());
        let log = dir.join(format!("{name}.log"));
        let log_file = File::options().create(true).append(true).open(&log);
        let log_file = log_file.with_context(|| format!("cannot open {}", log.display()))?;
        let log_start = log_file.metadata()?.len();

        let mut command = Command::new(std::env::current_exe().context("cannot find this program's own file")?);
        command.args([role.command(), "--listen", &listen.to_string()]).args(flags).arg(format!("--{EXIT_WITH_STDIN}"));
        if role != Role::Broker {
            // Joined, so that a path that starts with a dash is not taken for a flag.
            command.arg([Path::new("--data-dir=").as_os_str(), dir.join(&name).as_os_str()].join("".as_ref()));
        }
        // The parent's settings, such as its address and its configuration file, would mean something else here.
        for (variable, _) in std::env::vars_os() {
            if variable.as_encoded_bytes().starts_with(VARIABLE_PREFIX.as_bytes())
                && !LOG_VARIABLES.iter().any(|kept| variable == *kept)
            {
                command.env_remove(variable);
            }
        }
        // In a group of its own, Ctrl-C reaches only the parent, which then stops the nodes in order.
        command.process_group(0).kill_on_drop(true).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log_file);
        let mut process = command.spawn().with_context(|| format!("cannot start {name}"))?;
        Ok(Self {
            role,
            name,
            address: from_this_machine(listen).to_string(),
            pid: process.id().expect("it has not been waited for"),
            log,
            log_start,
            stdout: BufReader::new(process.stdout.take().expect("it is piped")).lines(),
            _stdin: process.stdin.take().expect("it is piped"),
            process,
        })
    }

    /// Waits until it serves, or fails with its own error.
    pub(super) async fn ready(&mut self) -> anyhow::Result<()> {
        while let Some(line) = self.stdout.next_line().await? {
            if line.contains(READY) {
                return Ok(());
            }
        }
        let status = self.ended().await;
        bail!("{} could not start: {}", self.name, self.reason(status))
    }

    /// Whether its end has yet to be seen by [`Child::ended`].
    pub(super) fn is_running(&self) -> bool {
        self.process.id().is_some()
    }

    /// Does nothing once it has ended, when its id may be another process's.
    pub(crate) fn signal(&self, signal: Signal) {
        if let Some(pid) = self.process.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            // It is our child and not yet reaped, so it exists and is ours to signal.
            kill_process(pid, signal).unwrap_or_default();
        }
    }

    /// Waits for it to end. Safe to cancel.
    pub(super) async fn ended(&mut self) -> ExitStatus {
        self.process.wait().await.expect("a process can wait for its own child")
    }

    /// Why it ended: its own error if it gave one, else its status.
    pub(super) fn reason(&self, status: ExitStatus) -> String {
        self.last_error().unwrap_or_else(|| format!("{status}; its log is {}", self.log.display()))
    }

    fn last_error(&self) -> Option<String> {
        let mut file = File::open(&self.log).ok()?;
        let from = file.metadata().ok()?.len().saturating_sub(LAST_WORDS_BYTES).max(self.log_start);
        file.seek(SeekFrom::Start(from)).ok()?;
        let mut tail = Vec::new();
        file.read_to_end(&mut tail).ok()?;
        String::from_utf8_lossy(&tail).lines().rev().find_map(|line| line.strip_prefix(ERROR_PREFIX)).map(Into::into)
    }
}
