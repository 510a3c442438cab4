//! What every command sets up in its process: panics, logging, signals, the limit on open files and the runtime.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::exit::Usage;
use crate::outlet::{STDERR, STDOUT};

/// The variable that filters logs.
const LOG_VARIABLE: &str = "TIDELOG_LOG";

/// The one that chooses their form.
const FORMAT_VARIABLE: &str = "TIDELOG_LOG_FORMAT";

pub(crate) const LOG_VARIABLES: [&str; 2] = [LOG_VARIABLE, FORMAT_VARIABLE];

/// The hidden flag that asks for [`exit_with_stdin`].
pub(crate) const EXIT_WITH_STDIN: &str = "exit-with-stdin";

/// openraft warns of every call to a peer that is down, many times a second. The metadata service says it once.
const DEFAULT_LOG_FILTER: &str = "warn,openraft=off";

/// How long a graceful stop may take. Service managers commonly send kill -9 after 30 s.
pub(crate) const STOP_DEADLINE: Duration = Duration::from_secs(25);

/// How long a process that ends waits for its last words to be read.
const LAST_WORDS_TIME: Duration = Duration::from_secs(2);

/// Makes a panic in any thread end the process. A node that runs on with one task dead is far worse than a dead node,
/// which the cluster knows how to survive.
pub(crate) fn abort_on_panic() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        unless_ended_in_time(|| std::process::abort());
        print(panic);
        std::process::abort();
    }));
}

/// Passes on how a server has ended, once its output is written. A node that has failed must exit in order to be
/// restarted, even if nobody reads why.
pub(crate) fn end_promptly(result: anyhow::Result<()>) -> anyhow::Result<()> {
    STDOUT.drain(LAST_WORDS_TIME);
    STDERR.drain(LAST_WORDS_TIME);
    if result.is_err() {
        unless_ended_in_time(|| std::process::exit(1));
    }
    result
}

/// Runs `end` if the process is still there a moment from now, because its last words are stuck in a full pipe.
fn unless_ended_in_time(end: fn()) {
    drop(std::thread::Builder::new().spawn(move || {
        std::thread::sleep(LAST_WORDS_TIME);
        end();
    }));
}

/// Sends logs to standard error. The command's own filter and then `TIDELOG_LOG` add to the default one, so openraft
/// stays off unless it is named.
pub(crate) fn start_logging(command_filter: &str) -> Result<(), Usage> {
    let wanted = std::env::var(LOG_VARIABLE).unwrap_or_default();
    let filter =
        EnvFilter::builder().parse(format!("{DEFAULT_LOG_FILTER},{command_filter},{wanted}")).map_err(|error| {
            Usage(format!("{LOG_VARIABLE} is not a filter such as `info` or `warn,tidelog_broker=debug`: {error}"))
        })?;
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(|| &*STDERR)
        .with_ansi(colour)
        // Complaining on standard error that standard error is closed would panic.
        .log_internal_errors(false);
    match std::env::var(FORMAT_VARIABLE).unwrap_or_default().as_str() {
        "" | "text" => logs.init(),
        "json" => logs.json().flatten_event(true).init(),
        other => return Err(Usage(format!("{FORMAT_VARIABLE} must be `text` or `json`, not {other:?}"))),
    }
    Ok(())
}

/// The allocator returns memory only in the course of later work, so an idle node would keep the megabytes that the
/// definitions of all commands have taken.
#[expect(unsafe_code, reason = "the allocator has no safe call for this")]
pub(crate) fn give_back_free_memory() {
    // SAFETY: it takes no pointer, touches only memory that is free, and may be called from any thread at any time.
    unsafe { libmimalloc_sys::mi_collect(true) }
}

/// Lifts the soft limit on open files, often 1,024, to the hard one: each connection takes one.
pub(crate) fn raise_open_files_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

/// Some kernels back every heap with 2 MiB pages, which more than double the memory of an idle node. A process inherits
/// the choice of its parent.
pub(crate) fn allow_huge_pages(are_allowed: bool) {
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::thread::disable_transparent_huge_pages(!are_allowed) {
        tracing::debug!(%error, "cannot choose the size of pages");
    }
}

/// Ends the process at once when its standard input closes. That ties it to whoever holds the other end of the pipe.
pub(crate) fn exit_with_stdin() -> anyhow::Result<()> {
    let watch = || {
        drop(io::copy(&mut io::stdin(), &mut io::sink()));
        std::process::exit(1)
    };
    std::thread::Builder::new().name("stdin".to_owned()).spawn(watch).context("cannot start a thread")?;
    Ok(())
}

/// A thread for each core but one, up to `most`. The last core is for disk threads and for the kernel's share of the
/// network. On two cores that makes one thread, which confirms a lone message a fifth sooner than two.
pub(crate) fn threads_up_to(most: usize) -> usize {
    (std::thread::available_parallelism().map_or(1, usize::from) - 1).clamp(1, most)
}

/// Runs a command to its end. With one thread, tasks run on the calling one, which saves every hand-over. Disk calls
/// and long computations have threads of their own.
pub(crate) fn block_on<T>(threads: usize, command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let mut builder = if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    builder.worker_threads(threads);
    let runtime = builder.enable_all().thread_name("tidelog").build().context("cannot start threads")?;
    // Once its signal is caught, a write past `ulimit -f` fails like one to a full disk, and does not end the process.
    let too_large = SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw());
    drop(runtime.block_on(async { signal(too_large) }).context("cannot catch signals")?);
    let result = runtime.block_on(command);
    // A thread that is stuck reading standard input or a dead disk must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// SIGTERM and SIGINT. From its creation on, they no longer end the process by themselves.
pub(crate) struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub(crate) fn catch() -> anyhow::Result<Self> {
        let catch = |kind| signal(kind).context("cannot catch signals");
        Ok(Self { terminate: catch(SignalKind::terminate())?, interrupt: catch(SignalKind::interrupt())? })
    }

    /// Waits for either.
    pub(crate) async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }

    /// Waits for a graceful `stop`, unless a second signal cuts it short.
    pub(crate) async fn unless_repeated(
        &mut self,
        stop: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<()> {
        tokio::select! {
            stopped = stop => stopped,
            () = self.next() => bail!("stopped at once by a second signal; nothing that was confirmed is lost"),
        }
    }
}
