//! `tidelog consume`.

mod choice;
mod parquet;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use indicatif::ProgressBar;
use tidelog_client::{Consumer, ConsumerOptions, ErrorCode, GroupOptions, Member, Position, StoredMessage};
use tidelog_env::Env;
use tidelog_proto::json::{self, Decoded};
use tidelog_proto::units::parse_duration;

use self::choice::Choice;
use self::parquet::ParquetFile;
use super::{Common, group_name, position, process_label, topic_name};
use crate::exit::{note, output_error};
use crate::output::{counted, progress};
use crate::process::Signals;
use crate::schema_registry::RegistryArgs;

/// Output is written once there is this much, or as soon as no further message is at hand.
const WRITE_BYTES: usize = 256 << 10;

/// A member commits between its batches, and gives partitions up between them.
const MEMBER_BATCH: u64 = 1_000;

const EXAMPLES: &str = "\
Examples:
  tidelog consume orders                      everything, and then each new message
  tidelog consume orders --until-end > orders.txt
  tidelog consume orders --from 2026-01-31T12:00:00Z --count 10 --json
  tidelog consume orders --from -15m --key order-7
  tidelog consume orders --last 10
  tidelog consume orders --parquet orders.parquet
  tidelog consume orders --schema-registry http://localhost:8081
  tidelog consume orders --partition 2 --from 1500
  tidelog consume orders --group billing      share the partitions, and go on where the group left off";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Consume {
    /// The topic to read
    #[arg(value_parser = topic_name)]
    topic: String,
    /// Read as a member of this group, and commit what has been printed
    #[arg(long, value_parser = group_name, conflicts_with = "partition")]
    group: Option<String>,
    /// A name under which a restarted member gets its partitions back at once
    #[arg(long, value_name = "NAME", requires = "group")]
    instance: Option<String>,
    /// How long a member may be dead or frozen before its partitions go to others
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10s", requires = "group")]
    session_timeout: Duration,
    /// Where to start in each partition, unless the group has an offset there; a time is RFC 3339, or before now as in -15m
    #[arg(long, value_name = "earliest|latest|OFFSET|TIME", default_value = "earliest")]
    #[arg(value_parser = position, allow_hyphen_values = true)]
    from: Position,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    registry: RegistryArgs,
    /// Write this Parquet file in place of printing, and stop as with --until-end
    #[arg(long, value_name = "FILE", conflicts_with_all = ["group", "json"])]
    parquet: Option<PathBuf>,
    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Stop at the ends that the partitions have at the start, in place of waiting for more
    #[arg(long)]
    until_end: bool,
    /// Read these partitions only
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    partition: Vec<u32>,
    /// How long a partition may be out of reach before the command fails
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "2m")]
    timeout: Duration,
    #[command(flatten)]
    common: Common,
}

impl Consume {
    pub(super) async fn run(mut self) -> anyhow::Result<()> {
        self.choice.registry = self.registry.open()?;
        let (client, count) = (self.common.connect().await?, self.count.unwrap_or(u64::MAX));
        if let Some(group) = &self.group {
            let options = GroupOptions::default()
                .from(self.from)
                .until_end(self.until_end)
                .retry_timeout(self.timeout)
                .session_timeout(self.session_timeout)
                .instance(self.instance.clone().unwrap_or_default())
                .label(process_label("consume"));
            let mut stop = Signals::catch()?;
            let mut member = client.join(group, [&self.topic], options).await?;
            let copied = copy_for_group(&mut member, &self.choice, &mut self.printer(None), count, &mut stop).await;
            return stop.unless_repeated(async { Ok(member.leave().await?) }).await.and(copied);
        }
        let options = ConsumerOptions::default().from(self.from).until_end(self.until_end).retry_timeout(self.timeout);
        let options = if self.partition.is_empty() { options } else { options.partitions(self.partition.clone()) };
        let starts = self.choice.starts(&client, &self.topic, &self.partition, options.clone()).await?;
        let options = options.resume(starts).until_end(self.until_end || self.parquet.is_some());
        let mut consumer = client.consumer(&self.topic, options).await?;
        if let Some(path) = &self.parquet {
            return export(&mut consumer, &self.choice, path, count).await;
        }
        let mut printer = self.printer(consumer.total().filter(|_| self.choice.takes_all()));
        let copied = copy(&mut consumer, &self.choice, &mut printer, count).await;
        printer.flush().await.and(copied)
    }

    fn printer(&self, total: Option<u64>) -> Printer {
        // Where messages may reach the terminal, also through a pipe, a line of progress would garble them.
        let progress = match total.into_iter().chain(self.count).min() {
            total if !io::stdout().is_terminal() && !stdout_is_pipe() => progress(total, "{human_pos} messages"),
            _ => ProgressBar::hidden(),
        };
        Printer {
            env: Env::real(),
            json: self.common.json,
            text: Vec::new(),
            written_bytes: 0,
            count: 0,
            progress,
            last_warning: String::new(),
        }
    }
}

fn stdout_is_pipe() -> bool {
    use rustix::fs::{FileType, fstat};
    fstat(io::stdout()).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo)
}

async fn export(consumer: &mut Consumer, choice: &Choice, path: &Path, count: u64) -> anyhow::Result<()> {
    let failure = || format!("cannot write {}", path.display());
    let (mut file, mut stop) =
        (ParquetFile::create(path, choice.registry.is_some()).with_context(failure)?, Signals::catch()?);
    let (progress, mut written, mut undecoded) = (progress(consumer.total(), "{human_pos} messages"), 0, 0_u64);
    let copying = async {
        while written < count
            && let Some(stored) = consumer.next().await?
        {
            progress.inc(1);
            if let Some(decoded) = choice.pick(&stored.message).await {
                written += 1;
                undecoded += u64::from(decoded.failure().is_some());
                file.add(stored, decoded).with_context(failure)?;
            }
        }
        anyhow::Ok(())
    };
    tokio::select! {
        biased;
        () = stop.next() => anyhow::bail!("interrupted; {} was not written", path.display()),
        copied = copying => copied?,
    }
    if undecoded > 0 {
        note(format_args!(
            "warning: the column decode_error says why {} could not be decoded",
            counted(undecoded, "message")
        ));
    }
    file.finish().with_context(failure)
}

async fn copy(consumer: &mut Consumer, choice: &Choice, printer: &mut Printer, count: u64) -> anyhow::Result<()> {
    while printer.count < count {
        let mut next = consumer.try_next()?;
        if next.is_none() || printer.text.len() >= WRITE_BYTES {
            printer.flush().await?;
        }
        if next.is_none() {
            next = consumer.next().await?;
        }
        let Some(stored) = next else { break };
        if let Some(decoded) = choice.pick(&stored.message).await {
            printer.add(&stored, &decoded)?;
        }
    }
    Ok(())
}

/// A signal ends it between two batches, so that what is printed is also committed.
async fn copy_for_group(
    member: &mut Member,
    choice: &Choice,
    printer: &mut Printer,
    count: u64,
    stop: &mut Signals,
) -> anyhow::Result<()> {
    let mut is_stopping = false;
    while printer.count < count && !is_stopping {
        let batch = tokio::select! {
            biased;
            () = stop.next() => break,
            batch = member.next_batch((count - printer.count).min(MEMBER_BATCH) as usize) => batch,
        };
        let batch = match batch {
            Err(missed) if missed.code == ErrorCode::MessagesMissed => {
                note(format_args!("warning: {missed}"));
                continue;
            }
            Ok(batch) if batch.is_empty() => break,
            batch => batch?,
        };
        let mut ends = Vec::with_capacity(batch.len());
        for received in &batch {
            let stored = StoredMessage::from(received.clone());
            printer.add(&stored, &choice.pick(&stored.message).await.unwrap_or_default())?;
            ends.push(printer.text.len());
        }
        let second_signal = async {
            stop.next().await;
            is_stopping = true;
            stop.next().await;
        };
        let written = tokio::select! {
            biased;
            written = printer.flush() => written,
            () = second_signal => Err(anyhow::anyhow!("interrupted while writing")),
        };
        if written.is_err() {
            let unprinted = ends.partition_point(|end| *end <= printer.written_bytes);
            if let Some(first) = batch.get(unprinted) {
                member.put_back(first);
            }
            return written;
        }
    }
    Ok(())
}

struct Printer {
    env: Env,
    json: bool,
    text: Vec<u8>,
    /// How much of its text the last flush wrote.
    written_bytes: usize,
    count: u64,
    progress: ProgressBar,
    /// Why a body was last not decoded. The same reason is not given again.
    last_warning: String,
}

impl Printer {
    fn add(&mut self, stored: &StoredMessage, decoded: &Decoded) -> serde_json::Result<()> {
        match decoded.body.as_ref().map(|part| part.text()) {
            _ if self.json => serde_json::to_writer(&mut self.text, &decoded.beside(json::exported(stored)))?,
            Some(Ok(text)) => self.text.extend_from_slice(text.as_bytes()),
            other => {
                if let Some(Err(why)) = other.filter(|it| *it != Err(&self.last_warning)) {
                    let StoredMessage { partition, offset, .. } = stored;
                    note(format_args!("warning: offset {offset} of partition {partition} is shown as it is: {why}"));
                    self.last_warning = why.to_owned();
                }
                self.text.extend_from_slice(stored.message.body.as_deref().unwrap_or_default());
            }
        }
        self.text.push(b'\n');
        self.count += 1;
        Ok(())
    }

    /// Writes on another thread, so that fetching goes on and connections stay alive while a reader takes its time.
    async fn flush(&mut self) -> anyhow::Result<()> {
        if self.text.is_empty() {
            return Ok(());
        }
        let (mut text, mut written_bytes) = (std::mem::take(&mut self.text), 0);
        self.written_bytes = 0;
        let write = move || {
            while written_bytes < text.len() {
                match rustix::io::retry_on_intr(|| rustix::io::write(io::stdout(), &text[written_bytes..])) {
                    Ok(more) => written_bytes += more,
                    Err(error) => return (written_bytes, Err(error.into())),
                }
            }
            text.clear();
            (written_bytes, Ok(text))
        };
        let written;
        (self.written_bytes, written) = self.env.compute(write).await;
        self.text = written.map_err(output_error)?;
        self.progress.set_position(self.count);
        Ok(())
    }
}
