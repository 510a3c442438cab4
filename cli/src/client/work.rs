//! `tidelog work`: runs a command for each message of a subscription.

use std::ffi::{OsStr, OsString};
use std::io;
use std::num::{NonZeroU64, NonZeroUsize};
use std::os::unix::ffi::OsStrExt;
use std::process::{ExitStatus, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{anyhow, bail};
use clap::Args;
use tidelog_client::{Job, Outcome, Queue, WorkerOptions};
use tidelog_proto::units::{format_duration, parse_duration};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::subscription::Names;
use super::{Common, process_label};
use crate::exit::note;
use crate::process::Signals;

/// `EX_DATAERR` of sysexits.h.
const REJECT_STATUS: i32 = 65;

/// What the command is told of its message.
pub(crate) const MESSAGE_VARIABLES: [&str; 5] = [
    "TIDELOG_MESSAGE_PARTITION",
    "TIDELOG_MESSAGE_OFFSET",
    "TIDELOG_MESSAGE_ATTEMPT",
    "TIDELOG_MESSAGE_KEY",
    "TIDELOG_MESSAGE_ID",
];

/// A longer key is left out of the environment, which has limits of its own.
const VARIABLE_BYTES: usize = 32 << 10;

const EMPTINESS_POLL: Duration = Duration::from_millis(100);

const EXAMPLES: &str = "\
The command gets the body on standard input, and TIDELOG_MESSAGE_PARTITION, _OFFSET, _ATTEMPT, _KEY and _ID in its
environment, but for a key or id that has a NUL byte or more than 32 KiB. No shell is involved.
Exit status 0 acks the message, 65 rejects it, and any other nacks it.
A first signal lets the running commands finish, and a second kills them.

Examples:
  tidelog work orders mail -- ./send-mail --from shop@example.com
  tidelog work images thumbnails --concurrency 8 --timeout 1m -- python3 thumbnail.py
  tidelog work orders audit --until-empty -- tee -a orders.log";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Work {
    #[command(flatten)]
    names: Names,
    /// How many commands run at once
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    concurrency: u32,
    /// Kill a command that runs longer than this, and nack its message [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Stop after this many runs of the command
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,
    /// Stop once the subscription has no backlog
    #[arg(long)]
    until_empty: bool,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    common: Common,
}

struct Runner {
    work: Work,
    started: AtomicU64,
    /// Why the command cannot be started, which is no fault of a message.
    failure: OnceLock<String>,
    stop: CancellationToken,
}

impl Work {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let mut signals = Signals::catch()?;
        let queue = self.names.queue(&self.common.connect().await?)?;
        let options = WorkerOptions::default().label(process_label("work")).prefetch(self.concurrency);
        let worker = queue.worker(options.processing_timeout(Duration::MAX)).await?;
        let concurrency = NonZeroUsize::new(self.concurrency as usize).expect("the flag is at least 1");
        let runner = Arc::new(Runner {
            work: self,
            started: 0.into(),
            failure: OnceLock::new(),
            stop: CancellationToken::new(),
        });

        let shared = runner.clone();
        let working = worker.run(concurrency, move |job| shared.clone().handle(job), runner.stop.cancelled());
        let watching = async {
            tokio::select! {
                () = signals.next() => note("stopping once the running commands have finished"),
                () = emptiness(&queue), if runner.work.until_empty => {}
            }
            runner.stop.cancel();
            signals.next().await;
        };
        tokio::select! {
            worked = working => worked?,
            () = watching => bail!("interrupted; the messages in hand will be delivered again"),
        }
        runner.failure.get().map_or(Ok(()), |failure| Err(anyhow!("{failure}")))
    }
}

async fn emptiness(queue: &Queue) {
    while !queue.describe().await.is_ok_and(|it| it.counts.is_some_and(|counts| counts.backlog == 0)) {
        sleep(EMPTINESS_POLL).await;
    }
}

impl Runner {
    async fn handle(self: Arc<Self>, job: Job) -> Outcome {
        let (number, last) =
            (self.started.fetch_add(1, Relaxed) + 1, self.work.count.map_or(u64::MAX, NonZeroU64::get));
        if number >= last {
            self.stop.cancel();
        }
        if number > last {
            return Outcome::Release;
        }
        let child = match self.command(&job).spawn() {
            Ok(child) => child,
            Err(error) => {
                self.failure.get_or_init(|| format!("cannot run {}: {error}", self.work.command[0].display()));
                self.stop.cancel();
                return Outcome::Release;
            }
        };
        let limit = self.work.timeout.unwrap_or(Duration::MAX);
        let (reason, is_final) =
            match timeout(limit, feed_and_wait(child, job.message.body.as_deref().unwrap_or_default())).await {
                Ok(Ok(status)) if status.success() => return Outcome::Ack,
                Ok(Ok(status)) => (format!("the command ended with {status}"), status.code() == Some(REJECT_STATUS)),
                Ok(Err(error)) => (format!("cannot wait for the command: {error}"), false),
                Err(_) => (format!("the command was killed after {}", format_duration(limit)), false),
            };
        note(format_args!("partition {}, offset {}, attempt {}: {reason}", job.partition, job.offset.0, job.attempt));
        if is_final { Outcome::reject(reason) } else { Outcome::nack(reason) }
    }

    fn command(&self, job: &Job) -> Command {
        let mut command = Command::new(&self.work.command[0]);
        // In a group of its own, the terminal's interrupt does not reach it.
        command.args(&self.work.command[1..]).stdin(Stdio::piped()).process_group(0).kill_on_drop(true);
        let numbers = [job.partition.to_string(), job.offset.0.to_string(), job.attempt.to_string()];
        let [partition, offset, attempt] = numbers.each_ref().map(|number| Some(number.as_bytes()));
        let (key, id) = (job.message.key.as_deref(), job.message.id.as_deref().map(str::as_bytes));
        for (name, value) in MESSAGE_VARIABLES.into_iter().zip([partition, offset, attempt, key, id]) {
            match value.filter(|value| value.len() <= VARIABLE_BYTES && !value.contains(&0)) {
                Some(value) => command.env(name, OsStr::from_bytes(value)),
                None => command.env_remove(name),
            };
        }
        command
    }
}

async fn feed_and_wait(mut child: Child, body: &[u8]) -> io::Result<ExitStatus> {
    let mut input = child.stdin.take().expect("standard input is a pipe");
    // A command need not read its input: its exit status alone decides.
    let feeding = async move { drop(input.write_all(body).await) };
    tokio::select! {
        status = child.wait() => return status,
        () = feeding => {}
    }
    child.wait().await
}
