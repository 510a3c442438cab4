//! A redrive of chosen letters, at once or at a rate.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use serde_json::json;
use tidelog_client::{Position, Preview, Queue, RedriveChoice, Timestamp};
use tokio::time::{MissedTickBehavior, interval};

use crate::client::{Common, position};
use crate::output::{counted, print, print_json, progress};
use crate::process::Signals;

/// A rate is kept in so many steps a second, if it is as high.
const STEPS: u32 = 5;

#[derive(Args)]
pub(crate) struct Redriving {
    /// Only letters whose reason contains this text
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    reason: Option<String>,
    /// Only those with this key, as it is stored
    #[arg(long, value_name = "K")]
    key: Option<String>,
    /// Only those that died at this time or later: RFC 3339, or before now as in -15m
    #[arg(long, value_name = "TIME", value_parser = time, allow_hyphen_values = true)]
    since: Option<Timestamp>,
    /// Only those that died before this time
    #[arg(long, value_name = "TIME", value_parser = time, allow_hyphen_values = true)]
    until: Option<Timestamp>,
    /// Only so many: the oldest
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    count: Option<u32>,
    /// Give back at most so many a second, for as long as the command runs
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    rate: Option<u32>,
    /// Count them, and change nothing
    #[arg(long)]
    dry_run: bool,
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    match position(text) {
        Ok(Position::Time(time)) => Ok(time),
        _ => Err("expected a time such as 2026-01-31T12:00:00Z, or one before now such as -15m"),
    }
}

impl Redriving {
    pub(super) async fn run(self, common: &Common, queue: &Queue) -> anyhow::Result<()> {
        let choice = RedriveChoice {
            reason: self.reason.unwrap_or_default(),
            key: self.key.map(Into::into),
            since: self.since.map(Into::into),
            until: self.until.map(Into::into),
            count: self.count.unwrap_or_default(),
            ..RedriveChoice::default()
        };
        if self.dry_run {
            let count = queue.preview_redrive(choice).await?.count;
            let would = format!("give {} back", counted(count, "message"));
            let json = json!({ "dry_run": true, "would": would, "redriven": count });
            return if common.json { print_json(&json) } else { print(format_args!("this would {would}")) };
        }
        let count = match self.rate {
            Some(rate) => at_rate(queue, queue.preview_redrive(choice).await?, rate).await?,
            None if choice == RedriveChoice::default() => queue.redrive().await?,
            None => queue.carry_out(&queue.preview_redrive(choice).await?).await?,
        };
        if common.json {
            print_json(&json!({ "redriven": count }))
        } else {
            print(format_args!("gave {} back", counted(count, "message")))
        }
    }
}

/// A letter that dies again meanwhile is not among those previewed, so this ends.
async fn at_rate(queue: &Queue, mut preview: Preview, rate: u32) -> anyhow::Result<u64> {
    let step = NonZeroU32::new(rate / STEPS).unwrap_or(NonZeroU32::MIN);
    let mut steps = interval(Duration::from_secs(step.get().into()) / rate);
    steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut stop, progress, mut done) = (Signals::catch()?, progress(Some(preview.count), "{human_pos} messages"), 0);
    while preview.count > 0 {
        tokio::select! {
            biased;
            () = stop.next() => anyhow::bail!("interrupted after {done}; the other {} stay where they are", preview.count),
            _ = steps.tick() => {}
        }
        done += queue.redrive_some(&mut preview, step).await.with_context(|| format!("stopped after {done}"))?;
        progress.set_position(done);
    }
    Ok(done)
}
