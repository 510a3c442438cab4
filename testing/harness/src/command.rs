//! Processes whose output is kept and that never outlive their test.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};

use crate::{setup, wait_for};

/// The built binary with `arguments`, free of the `TIDELOG_*`, `AWS_*` and `PG*` settings of whoever runs the tests.
pub fn tidelog(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    assert!(setup().binary.is_file(), "the tidelog binary is not built: run `cargo test --workspace`");
    with_arguments(Command::new(&setup().binary), arguments)
}

/// The same for any build, and in the network namespace that `namespace` refers to if there is one.
pub(crate) fn node_command(binary: &Path, namespace: Option<&str>, arguments: &[String]) -> Command {
    assert!(binary.is_file(), "{} is not built: run `cargo test --workspace`", binary.display());
    let Some(namespace) = namespace else { return with_arguments(Command::new(binary), arguments) };
    // `nsenter` becomes the binary, so signals reach it.
    let mut command = Command::new("nsenter");
    command.arg(format!("--net={namespace}")).arg(binary);
    with_arguments(command, arguments)
}

fn with_arguments(mut command: Command, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    for (name, _) in std::env::vars_os() {
        let is_setting =
            ["TIDELOG_", "AWS_", "PG"].iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()));
        if is_setting && name != "TIDELOG_LOG" {
            command.env_remove(name);
        }
    }
    command.envs([("AWS_CONFIG_FILE", "/dev/null"), ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null")]);
    command.env("AWS_EC2_METADATA_DISABLED", "true");
    command.args(arguments);
    command
}

/// Runs any command to its end, with nothing on standard input.
#[track_caller]
pub fn run(command: &mut Command) -> Output {
    run_with_input(command, b"")
}

/// Runs any command to its end, with `input` on standard input.
#[track_caller]
pub fn run_with_input(command: &mut Command, input: &[u8]) -> Output {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input).unwrap();
    file.rewind().unwrap();
    Process::start_reading(command, file.into()).wait()
}

/// A running process. Dropping it kills it, and prints what it logged if the test is failing.
pub struct Process {
    name: String,
    child: Child,
    // Files, since a pipe that nobody reads would block the process.
    stdout: File,
    stderr: File,
}

impl Process {
    /// Starts `command` with a pipe as its standard input.
    pub fn start(command: &mut Command) -> Self {
        Self::start_reading(command, Stdio::piped())
    }

    /// Like [`Process::start`], with standard error added to the file `log`.
    pub(crate) fn start_logging(command: &mut Command, log: &Path) -> Self {
        Self::spawn(command, Stdio::piped(), File::options().create(true).read(true).append(true).open(log).unwrap())
    }

    fn start_reading(command: &mut Command, stdin: Stdio) -> Self {
        Self::spawn(command, stdin, tempfile::tempfile().unwrap())
    }

    fn spawn(command: &mut Command, stdin: Stdio, stderr: File) -> Self {
        let stdout = tempfile::tempfile().unwrap();
        command.stdin(stdin).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let name = command.get_args().collect::<Vec<_>>().join(" ".as_ref()).display().to_string();
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self { name, child, stdout, stderr }
    }

    /// Takes its standard input. Dropping that ends the input.
    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// What it has written to standard output so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&content(&self.stdout)).into_owned()
    }

    /// What it has written to standard error so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&content(&self.stderr)).into_owned()
    }

    /// Waits until standard output holds `text`, and returns all of it.
    #[track_caller]
    pub fn wait_for_stdout(&mut self, text: &str) -> String {
        wait_for(&format!("`{}` to print {text:?}", self.name), || {
            let running = self.is_running();
            let found = Some(self.stdout()).filter(|stdout| stdout.contains(text));
            assert!(running || found.is_some(), "`{}` ended without printing {text:?}", self.name);
            found
        })
    }

    /// Waits until standard error holds `text`.
    #[track_caller]
    pub fn wait_for_stderr(&mut self, text: &str) {
        wait_for(&format!("`{}` to log {text:?}", self.name), || {
            let (running, found) = (self.is_running(), self.stderr().contains(text));
            assert!(running || found, "`{}` ended without logging {text:?}", self.name);
            found.then_some(())
        });
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// The memory that it has in use, with its share of what it has in common with other processes.
    pub fn memory_bytes(&self) -> u64 {
        self.size_bytes("smaps_rollup", "Pss:")
    }

    /// The most memory that it has had in use.
    pub fn peak_memory_bytes(&self) -> u64 {
        self.size_bytes("status", "VmHWM:")
    }

    fn size_bytes(&self, file: &str, field: &str) -> u64 {
        let fields = std::fs::read_to_string(format!("/proc/{}/{file}", self.child.id())).unwrap();
        let kibibytes = fields.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
        kibibytes.unwrap().parse::<u64>().unwrap() << 10
    }

    /// Sockets count too.
    pub fn open_files(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }

    /// Has [`Self::peak_memory_bytes`] start again from what is in use now, and returns that.
    pub fn reset_peak_memory(&self) -> u64 {
        std::fs::write(format!("/proc/{}/clear_refs", self.child.id()), "5").unwrap();
        self.peak_memory_bytes()
    }

    /// The time that it has spent on a processor.
    pub fn cpu_time(&self) -> Duration {
        cpu_time(&self.child.id().to_string(), 11)
    }

    /// Also true while it is frozen.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Signals it. It must be running.
    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "`{}` has ended already", self.name);
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Lowers one of its limits for good, as `ulimit` would have before its start.
    pub fn limit(&self, resource: Resource, most: u64) {
        prlimit(Some(Pid::from_child(&self.child)), resource, Rlimit { current: Some(most), maximum: Some(most) })
            .unwrap();
    }

    /// Waits for it to end.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        // A whole command may be many steps, each of which deserves the usual patience.
        let status = crate::wait_within(4 * crate::PATIENCE, &format!("`{}` to end", self.name), || {
            self.child.try_wait().unwrap()
        });
        Output { status, stdout: content(&self.stdout), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.kill());
        let status = self.child.wait();
        if std::thread::panicking() && setup().logs.is_none() {
            let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
            eprintln!("---- `{}` ({status}) ----\n{}", self.name, self.stderr());
        }
    }
}

/// The time that all commands which have ended have spent on a processor.
pub fn children_cpu_time() -> Duration {
    cpu_time("self", 13)
}

/// The sum of a user and a system time, which are the fields from `first` on after a process's name, in ticks of 10 ms.
fn cpu_time(process: &str, first: usize) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let ticks =
        stat.rsplit_once(") ").unwrap().1.split(' ').skip(first).take(2).map(|ticks| ticks.parse::<u64>().unwrap());
    Duration::from_millis(10 * ticks.sum::<u64>())
}

/// Reads without moving the position, which the process shares.
fn content(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; usize::try_from(file.metadata().unwrap().len()).unwrap()];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

/// What a process left behind.
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// All of its standard output.
    pub stdout: Vec<u8>,
    /// All of its standard error.
    pub stderr: String,
}

impl Output {
    /// Asserts status 0.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        self
    }

    /// Asserts the status, and that standard error holds each of `words`.
    #[track_caller]
    pub fn failure(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.status.code(), Some(code), "{}", self.stderr);
        for word in words {
            assert!(self.stderr.contains(word), "{word:?} is missing from: {}", self.stderr);
        }
        self
    }

    /// Standard output as text.
    #[track_caller]
    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.stdout).unwrap()
    }
}
