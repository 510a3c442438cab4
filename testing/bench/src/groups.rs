//! `tidelog-bench groups`: how long a join and a leave take to settle, and how many commits a second a cluster takes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;
use tidelog_client::{Client, GroupOptions, Message, ProducerOptions};
use tidelog_env::Task;
use tidelog_proto::units::parse_duration;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::committers::{Committers, fill};
use crate::report::{Report, milliseconds};
use crate::rig::Rig;

const PARTITIONS: u32 = 12;
const MEMBERS: usize = 3;

/// Each partition gets a message this often.
const INTERVAL: Duration = Duration::from_millis(5);

/// How long messages are watched after each change, and as a baseline before it.
const WINDOW: Duration = Duration::from_millis(400);

#[derive(Args)]
pub(crate) struct Groups {
    /// How many times a member joins and leaves
    #[arg(long, default_value_t = 20)]
    rounds: usize,
    /// How many members commit at once, each in a partition of its own and one commit at a time
    #[arg(long, default_value_t = 1_000, value_parser = clap::value_parser!(u32).range(1..))]
    committers: u32,
    /// How long they do
    #[arg(long, value_parser = parse_duration, default_value = "10s")]
    duration: Duration,
}

#[derive(Serialize)]
pub(crate) struct Results {
    join_ms: Spread,
    leave_ms: Spread,
    /// The longest time between two messages of a partition that stays, in each window with a change.
    gap_ms: Spread,
    /// The same in windows without a change.
    quiet_gap_ms: Spread,
    repeated: u64,
    committers: u32,
    commits_per_second: u64,
}

#[derive(Serialize)]
struct Spread {
    median: f64,
    worst: f64,
}

impl Spread {
    fn of(mut times: Vec<Duration>) -> Self {
        times.sort_unstable();
        let at = |index| times.get(index).copied().map_or(0.0, milliseconds);
        Self { median: at(times.len() / 2), worst: at(times.len().saturating_sub(1)) }
    }
}

/// When a member got a message.
#[derive(Clone, Copy)]
struct Receipt {
    at: Instant,
    member: usize,
    offset: u64,
}

/// By partition, in order of time.
type Receipts = Arc<Mutex<BTreeMap<u32, Vec<Receipt>>>>;

impl Groups {
    pub(crate) fn run(&self, rig: &Rig) -> anyhow::Result<Results> {
        rig.cluster.create_topic("moving", json!({"partitions": PARTITIONS}));
        rig.cluster.create_topic("committing", json!({"partitions": self.committers}));
        rig.settle()?;
        let (runtime, servers) =
            (tokio::runtime::Builder::new_current_thread().enable_all().build()?, rig.cluster.servers());
        let results = runtime.block_on(self.rebalance(&servers))?;
        Ok(Results { commits_per_second: runtime.block_on(self.commit(&servers))?, ..results })
    }

    async fn rebalance(&self, servers: &[String]) -> anyhow::Result<Results> {
        let (client, receipts) = (Client::connect(servers).await?, Receipts::default());
        let _publishing = tidelog_env::spawn(publish(client.clone()));
        let _staying: Vec<_> = (0..MEMBERS).map(|member| start_member(&client, member, &receipts)).collect();
        sleep(5 * WINDOW).await;

        let [mut joins, mut leaves, mut gaps, mut quiet_gaps] = Default::default();
        let watch = async |moving: usize, settled: &mut Vec<Duration>, gaps: &mut Vec<Duration>| {
            let since = Instant::now();
            sleep(WINDOW).await;
            let (moves, gap) = examine(&receipts.lock().expect("no holder panics"), since);
            ensure!(moves.len() == moving, "{} partitions moved within {WINDOW:?}, not {moving}", moves.len());
            settled.extend(moves.into_iter().max());
            gaps.push(gap);
            Ok(())
        };
        let share = PARTITIONS as usize / (MEMBERS + 1);
        for round in 0..self.rounds {
            watch(0, &mut Vec::new(), &mut quiet_gaps).await?;
            let (leave, member) = start_member(&client, MEMBERS + round, &receipts);
            watch(share, &mut joins, &mut gaps).await?;
            drop(leave);
            watch(share, &mut leaves, &mut gaps).await?;
            member.await??;
        }
        let receipts = receipts.lock().expect("no holder panics");
        let repeats = |all: &Vec<Receipt>| all.len() - all.iter().map(|it| it.offset).collect::<BTreeSet<_>>().len();
        let [join_ms, leave_ms, gap_ms, quiet_gap_ms] = [joins, leaves, gaps, quiet_gaps].map(Spread::of);
        let repeated = receipts.values().map(repeats).sum::<usize>() as u64;
        Ok(Results {
            join_ms,
            leave_ms,
            gap_ms,
            quiet_gap_ms,
            repeated,
            committers: self.committers,
            commits_per_second: 0,
        })
    }

    async fn commit(&self, servers: &[String]) -> anyhow::Result<u64> {
        fill(&Client::connect(servers).await?, "committing", self.duration).await?;
        let committers = Committers::join(servers, ("committers", "committing"), self.committers).await?;
        Ok((committers.commit_for(self.duration).await? as f64 / self.duration.as_secs_f64()) as u64)
    }
}

async fn publish(client: Client) -> anyhow::Result<()> {
    let (producer, mut ticks) =
        (client.producer("moving", ProducerOptions::default()).await?, tokio::time::interval(INTERVAL));
    loop {
        ticks.tick().await;
        for partition in 0..PARTITIONS {
            producer.send_to(partition, Message::new("x")).await?;
        }
    }
}

/// The member leaves when the sender is dropped.
fn start_member(client: &Client, id: usize, receipts: &Receipts) -> (oneshot::Sender<()>, Task<anyhow::Result<()>>) {
    let ((leave, mut told), client, receipts) = (oneshot::channel(), client.clone(), receipts.clone());
    let task = tidelog_env::spawn(async move {
        let mut member = client.join("movers", ["moving"], GroupOptions::default()).await?;
        loop {
            let received = tokio::select! {
                _ = &mut told => return Ok(member.leave().await?),
                received = member.next() => received?.context("the member has ended")?,
            };
            let receipt = Receipt { at: Instant::now(), member: id, offset: received.offset.0 };
            receipts.lock().expect("no holder panics").entry(received.partition).or_default().push(receipt);
        }
    });
    (leave, task)
}

/// How long after `since` each partition that moved reached its new member, and the longest gap in the others.
fn examine(receipts: &BTreeMap<u32, Vec<Receipt>>, since: Instant) -> (Vec<Duration>, Duration) {
    let (mut moves, mut longest) = (Vec::new(), Duration::ZERO);
    for all in receipts.values() {
        let pairs = || all[all.partition_point(|it| it.at < since).saturating_sub(1)..].windows(2);
        match pairs().rfind(|pair| pair[0].member != pair[1].member) {
            Some(pair) => moves.push(pair[1].at - since),
            None => {
                let silence = all.last().map(|last| last.at.elapsed());
                longest = pairs().map(|pair| pair[1].at - pair[0].at).chain(silence).fold(longest, Duration::max);
            }
        }
    }
    (moves, longest)
}

impl Report for Results {
    fn broken_promise(&self) -> Option<String> {
        (self.repeated > 0).then(|| format!("{} messages were repeated although every move was planned", self.repeated))
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<52}{:>12}{:>12}", "", "MEDIAN", "WORST")?;
        for (what, Spread { median, worst }) in [
            ("from a join to the last moved partition's message", &self.join_ms),
            ("the same from a leave", &self.leave_ms),
            ("longest gap in the partitions that stay", &self.gap_ms),
            ("the same while nothing moves", &self.quiet_gap_ms),
        ] {
            writeln!(f, "{what:<52}{median:>9.1} ms{worst:>9.1} ms")?;
        }
        write!(f, "\n{} committers: {} commits a second", self.committers, self.commits_per_second)
    }
}
