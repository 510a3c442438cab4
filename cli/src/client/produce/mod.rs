//! `tidelog produce`.
//!
//! It stops at the first line that is bad or fails, waits for the outcome of all that it has sent, and then says
//! exactly how much was published.

mod additions;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use clap::Args;
use indicatif::ProgressBar;
use tidelog_client::{Delivery, ErrorCode, Producer};
use tidelog_env::Env;
use tidelog_input::{BadLine, Input, InputOptions, Item, Skipped};
use tidelog_proto::units::parse_duration;
use tokio::sync::mpsc;

use self::additions::Additions;
use super::{Common, Publishing, topic_name};
use crate::exit::{Usage, note};
use crate::output::{counted, print_json, progress};

const READ_BYTES: usize = 256 << 10;

/// The most messages whose outcome is awaited. The producer's own limit is in bytes, which allows millions of tiny ones.
const PENDING_MESSAGES: usize = 1 << 18;

const EXAMPLES: &str = "\
Examples:
  echo paid | tidelog produce orders --key order-7
  echo remind | tidelog produce jobs --header type=mail --id order-7 --delay 1h
  tidelog produce orders --format jsonl --key-field order_id orders.jsonl
  tidelog produce customers --format csv --key-field id export.csv
  tidelog produce notes --keep-blank-lines --compression zstd notes.txt
  tidelog consume orders --until-end --json | tidelog produce copy --format messages";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Produce {
    /// The topic to publish to
    #[arg(value_parser = topic_name)]
    topic: String,
    /// The file to read; standard input if absent or `-`
    file: Option<PathBuf>,
    #[command(flatten)]
    input: InputOptions,
    #[command(flatten)]
    additions: Additions,
    /// Publish to this partition, whatever the key
    #[arg(long, value_name = "N", conflicts_with = "keep_partitions")]
    partition: Option<u32>,
    #[command(flatten)]
    publishing: Publishing,
    /// How long a message is tried before the command fails
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "2m")]
    timeout: Duration,
    #[command(flatten)]
    common: Common,
}

impl Produce {
    pub(super) async fn run(mut self) -> anyhow::Result<()> {
        self.additions.check().map_err(|error| Usage(error.message))?;
        let mut input = Input::new(self.input).map_err(|problem| Usage(problem.to_owned()))?;
        let source = Source::open(self.file.as_deref().filter(|path| *path != Path::new("-")))?;
        let options = self.publishing.options().delivery_timeout(self.timeout);
        let producer = self.common.connect().await?.producer(&self.topic, options).await?;

        let progress = source.progress();
        let mut run = Run {
            producer,
            additions: self.additions,
            partition: self.partition,
            outcomes: Outcomes::default(),
            progress,
        };
        let stopped = run.publish(source, &mut input).await;
        while run.outcomes.settle_oldest().await {}
        let Run { outcomes, progress, .. } = run;
        progress.finish_and_clear();

        note_skipped(input.skipped());
        if outcomes.duplicates > 0 {
            let duplicates = counted(outcomes.duplicates, "message");
            note(format_args!("the topic had the id of {duplicates} already, and stores each id once in five minutes"));
        }
        outcomes.verdict(stopped)?;
        let published = outcomes.published;
        if published == 0 {
            note("the input holds no messages");
        }
        if self.common.json {
            let Skipped { blank_lines, title_rows } = input.skipped();
            return print_json(&serde_json::json!({
                "topic": self.topic, "published": published, "duplicates": outcomes.duplicates,
                "skipped_blank_lines": blank_lines, "skipped_title_rows": title_rows,
            }));
        }
        if io::stderr().is_terminal() {
            note(format_args!("published {} to {}", counted(published, "message"), self.topic));
        }
        Ok(())
    }
}

fn note_skipped(Skipped { blank_lines, title_rows }: Skipped) {
    if title_rows > 0 {
        note(format_args!("skipped {} above the header", counted(title_rows, "title row")));
    }
    if blank_lines > 0 {
        note(format_args!("skipped {}", counted(blank_lines, "blank line")));
    }
}

/// A file or standard input.
struct Source {
    name: String,
    reader: Box<dyn Read + Send>,
    size_bytes: Option<u64>,
    is_typed: bool,
}

impl Source {
    fn open(path: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = path else {
            let (name, is_typed) = ("standard input".to_owned(), io::stdin().is_terminal());
            return Ok(Self { name, reader: Box::new(io::stdin()), size_bytes: None, is_typed });
        };
        let name = path.display().to_string();
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?, file)));
        let (metadata, file) = opened.with_context(|| format!("cannot read {name}"))?;
        ensure!(!metadata.is_dir(), "{name} is a folder; name a file");
        let (size_bytes, is_typed) = (metadata.is_file().then_some(metadata.len()), file.is_terminal());
        Ok(Self { name, reader: Box::new(file), size_bytes, is_typed })
    }

    fn progress(&self) -> ProgressBar {
        if self.is_typed {
            note("each line is published as you enter it; Ctrl-D ends the input");
            return ProgressBar::hidden();
        }
        progress(self.size_bytes, "{bytes} at {bytes_per_sec}, {msg}")
    }

    /// Passes on each read as soon as it returns, so that a line that is typed does not wait for more. Blocks.
    fn read_into(mut self, chunks: &mpsc::Sender<anyhow::Result<Bytes>>) {
        let mut buffer = vec![0; READ_BYTES];
        loop {
            let chunk = match self.reader.read(&mut buffer) {
                Ok(0) => return,
                Ok(length) => Ok(Bytes::copy_from_slice(&buffer[..length])),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => Err(anyhow!("cannot read {}: {error}", self.name)),
            };
            let failed = chunk.is_err();
            if chunks.blocking_send(chunk).is_err() || failed {
                return;
            }
        }
    }
}

struct Run {
    producer: Producer,
    additions: Additions,
    partition: Option<u32>,
    outcomes: Outcomes,
    progress: ProgressBar,
}

impl Run {
    /// Sends until the input ends, is bad, or a message has failed.
    async fn publish(&mut self, source: Source, input: &mut Input) -> anyhow::Result<()> {
        let (sink, mut chunks) = mpsc::channel(2);
        let _reading = tidelog_env::spawn(async { Env::real().compute(move || source.read_into(&sink)).await });
        while self.outcomes.first_failure.is_none() {
            tokio::select! {
                biased;
                true = self.outcomes.settle_oldest() => {
                    self.progress.set_message(format!("{} published", counted(self.outcomes.published, "message")));
                }
                chunk = chunks.recv() => {
                    let Some(chunk) = chunk.transpose()? else {
                        input.end();
                        return self.send_complete_lines(input).await;
                    };
                    input.feed(&chunk);
                    self.send_complete_lines(input).await?;
                    self.progress.inc(chunk.len() as u64);
                }
            }
        }
        Ok(())
    }

    async fn send_complete_lines(&mut self, input: &mut Input) -> anyhow::Result<()> {
        while self.outcomes.first_failure.is_none()
            && let Some(Item { line, mut message, partition }) = input.next_message()?
        {
            self.additions.apply(&mut message).map_err(|error| BadLine::new(line, error))?;
            // The broker would refuse the whole batch, with the good lines in it.
            self.producer.check(&message).map_err(|error| BadLine::new(line, error))?;
            let has_id = message.id.is_some();
            let queued = match self.partition.or(partition) {
                Some(partition) => self.producer.send_to(partition, message).await,
                None => self.producer.send(message).await,
            };
            let delivery = queued.map_err(|error| BadLine::new(line, error))?;
            self.outcomes.pending.push_back(Pending { line, has_id, delivery });
            if self.outcomes.pending.len() >= PENDING_MESSAGES {
                self.outcomes.settle_oldest().await;
            }
        }
        Ok(())
    }
}

struct Pending {
    line: u64,
    has_id: bool,
    delivery: Delivery,
}

/// What has become of the messages that were sent.
#[derive(Default)]
struct Outcomes {
    /// In order of line.
    pending: VecDeque<Pending>,
    published: u64,
    /// Those of the published whose id the topic had already.
    duplicates: u64,
    in_doubt: u64,
    first_failure: Option<BadLine>,
    published_after_failure: u64,
}

impl Outcomes {
    /// Waits for the oldest message, and counts it and all after it whose outcome is known. False if there is none.
    async fn settle_oldest(&mut self) -> bool {
        let Some(oldest) = self.pending.front_mut() else { return false };
        drop((&mut oldest.delivery).await);
        while let Some(&Pending { line, has_id, ref delivery }) = self.pending.front()
            && let Some(outcome) = delivery.outcome()
        {
            self.pending.pop_front();
            match outcome {
                Ok(delivered) => {
                    self.published += 1;
                    self.duplicates += u64::from(has_id && delivered.duplicate);
                    self.published_after_failure += u64::from(self.first_failure.is_some());
                }
                Err(error) => {
                    self.in_doubt += u64::from(error.code == ErrorCode::OutcomeUnknown);
                    self.first_failure.get_or_insert_with(|| BadLine::new(line, error));
                }
            }
        }
        true
    }

    /// A message that failed comes from an earlier line than whatever `stopped` the reading, so it is the one to name.
    fn verdict(&self, stopped: anyhow::Result<()>) -> anyhow::Result<()> {
        let cause = match (&self.first_failure, stopped) {
            (Some(failure), _) => failure.to_string(),
            (None, Err(error)) => error.to_string(),
            (None, Ok(())) => return Ok(()),
        };
        let mut tally = match self.published - self.published_after_failure {
            0 => "Nothing before it was published".to_owned(),
            1 => "The 1 message before it was published".to_owned(),
            count => format!("The {count} messages before it were published"),
        };
        if self.published_after_failure > 0 {
            tally += &format!("; published after it: {}", self.published_after_failure);
        }
        if self.in_doubt > 0 {
            tally += &format!("; in doubt: {}", self.in_doubt);
        }
        Err(anyhow!("{cause}. {tally}"))
    }
}
