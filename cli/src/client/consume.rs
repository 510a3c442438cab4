//! `tidelog consume`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::Args;
use indicatif::ProgressBar;
use tidelog_client::{Consumer, ConsumerOptions, Position, StoredMessage};
use tidelog_env::Env;
use tidelog_proto::json;
use tidelog_proto::units::parse_duration;

use super::output::progress;
use super::{Common, topic_name};
use crate::exit::output_error;

/// Output is written once there is this much, or as soon as no further message is at hand.
const WRITE_BYTES: usize = 256 << 10;

const EXAMPLES: &str = "\
Examples:
  tidelog consume orders                      everything, and then each new message
  tidelog consume orders --until-end > orders.txt
  tidelog consume orders --from 2026-01-31T12:00:00Z --count 10 --json
  tidelog consume orders --partition 2 --from 1500";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Consume {
    /// The topic to read
    #[arg(value_parser = topic_name)]
    topic: String,
    /// Where to start in each partition; a time is RFC 3339
    #[arg(long, value_name = "earliest|latest|OFFSET|TIME", default_value = "earliest")]
    from: Position,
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
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let options = ConsumerOptions::default().from(self.from).until_end(self.until_end).retry_timeout(self.timeout);
        let options = if self.partition.is_empty() { options } else { options.partitions(self.partition) };
        let mut consumer = self.common.connect().await?.consumer(&self.topic, options).await?;

        // Where messages may reach the terminal, also through a pipe, a line of progress would garble them.
        let progress = match consumer.total().into_iter().chain(self.count).min() {
            total if !io::stdout().is_terminal() && !stdout_is_pipe() => progress(total, "{human_pos} messages"),
            _ => ProgressBar::hidden(),
        };
        let mut printer = Printer { env: Env::real(), json: self.common.json, text: Vec::new(), count: 0, progress };
        let copied = copy(&mut consumer, &mut printer, self.count.unwrap_or(u64::MAX)).await;
        printer.flush().await.and(copied)
    }
}

fn stdout_is_pipe() -> bool {
    use rustix::fs::{FileType, fstat};
    fstat(io::stdout()).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo)
}

async fn copy(consumer: &mut Consumer, printer: &mut Printer, count: u64) -> anyhow::Result<()> {
    while printer.count < count {
        let mut next = consumer.try_next()?;
        if next.is_none() || printer.text.len() >= WRITE_BYTES {
            printer.flush().await?;
        }
        if next.is_none() {
            next = consumer.next().await?;
        }
        let Some(stored) = next else { break };
        printer.add(&stored)?;
    }
    Ok(())
}

struct Printer {
    env: Env,
    json: bool,
    text: Vec<u8>,
    count: u64,
    progress: ProgressBar,
}

impl Printer {
    fn add(&mut self, stored: &StoredMessage) -> serde_json::Result<()> {
        if self.json {
            serde_json::to_writer(&mut self.text, &json::message(stored))?;
        } else {
            self.text.extend_from_slice(stored.message.body.as_deref().unwrap_or_default());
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
        let mut text = std::mem::take(&mut self.text);
        let write = move || {
            let mut stdout = io::stdout().lock();
            stdout.write_all(&text).and_then(|()| stdout.flush())?;
            text.clear();
            Ok(text)
        };
        self.text = self.env.compute(write).await.map_err(output_error)?;
        self.progress.set_position(self.count);
        Ok(())
    }
}
