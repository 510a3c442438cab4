//! Leads: gathers commands and news of nodes, has the controller decide on a draft, and proposes the difference.
//!
//! One proposal is in flight at a time. Anything that casts doubt on what the leader knows (a failed proposal, a silent
//! majority, a long stall) ends the [`Leadership`] with its streams. If the node still leads, a fresh one starts, and
//! gives every node a full grace period.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use openraft::ServerState;
use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use tidelog_node::bucket::BucketError;
use tidelog_proto::{ClusterId, Error, NodeId, Result};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{Instant, Interval, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use super::clock::LeaderClock;
use super::tenure::{self, Tenure};
use super::{Node, following, founding, releases};
use crate::bucket::{START_PATIENCE, keeper};
use crate::control::{self, Controller, Followed, Health, Liveness, ProgressRecorder, Round};
use crate::raft::{Group, Proposal};
use crate::timing;
use crate::wire::Verdict;
use crate::{Catalog, Change, Command, Member, Registration};

const MEMBER_CHECK: Duration = Duration::from_secs(2);

/// A proposal takes no more commands once their [`control::weight`] has reached this.
const PROPOSAL_WEIGHT: usize = 10_000;

const QUEUED_JOBS: usize = 256;

/// What calls need of the leader.
pub(super) struct Leadership {
    jobs: mpsc::Sender<Job>,
    pub liveness: Mutex<Liveness>,
    /// Starts a round at once.
    pub news: Notify,
    /// In a read-only cluster, what the next round is to take over from the store's owner.
    pub followed: Mutex<Option<Followed>>,
    pub ended: CancellationToken,
    /// Held while a member is being replaced.
    pub replacing: tokio::sync::Mutex<()>,
}

struct Job {
    commands: Vec<Command>,
    weight: usize,
    answer: oneshot::Sender<(Vec<Verdict>, u64)>,
}

impl Leadership {
    /// Decides commands in order, and returns their verdicts with the version of a catalog that shows them.
    pub(super) async fn decide(&self, commands: Vec<Command>) -> Result<(Vec<Verdict>, u64)> {
        let (mut verdicts, mut version) = (Vec::new(), 0);
        let mut commands = commands.into_iter().peekable();
        while commands.peek().is_some() {
            let (answer, answered) = oneshot::channel();
            let mut job = Job { commands: Vec::new(), weight: 0, answer };
            while let Some(command) = commands.next_if(|_| job.weight < PROPOSAL_WEIGHT) {
                job.weight += control::weight(&command);
                job.commands.push(command);
            }
            // If the leadership has ended, the job is dropped with its answer.
            drop(self.jobs.send(job).await);
            let (decided, at) = answered.await.map_err(|_| Error::outcome_unknown("the leader stepped down"))?;
            verdicts.extend(decided);
            version = at;
        }
        Ok((verdicts, version))
    }
}

/// Ends only if a new cluster cannot form on the store that this node names.
pub(super) async fn lead_when_elected(node: &Node) -> BucketError {
    let mut raft_state = node.group.raft.server_metrics();
    loop {
        if raft_state.borrow_watched().state == ServerState::Leader {
            let vote = raft_state.borrow_watched().vote;
            let deposed = raft_state.wait_until(move |now| now.state != ServerState::Leader || now.vote != vote);
            tokio::select! {
                biased;
                _ = deposed => {}
                led = lead(node) => match led {
                    Ok(refusal) => return refusal,
                    Err(error) => tracing::debug!(%error, "cannot lead for the moment"),
                },
            }
        } else if raft_state.changed().await.is_ok() {
            continue;
        }
        tokio::time::sleep(timing::LEADER_TICK / 10).await;
    }
}

async fn lead(node: &Node) -> Result<BucketError> {
    // An earlier leadership of this term may have left a proposal in the log. Until that is settled, nothing can be
    // decided: it could commit after an answer that it contradicts. So one that applies to no catalog goes first.
    let barrier = Proposal { base: u64::MAX, changes: Arc::new([]) };
    node.group.raft.client_write(barrier).await.map_err(|error| Error::unavailable(error.to_string()))?;
    let base = node.group.read().await?;
    if base.counters().cluster == ClusterId(0) {
        match founding::first_catalog(node).await {
            Ok(first) => commit(node, &base, first.changes_since(&base).collect()).await?,
            Err(refusal) => return Ok(refusal),
        };
    }
    if let Err(refusal) = founding::mark_taken(node).await {
        return Ok(refusal);
    }
    // A cluster that is starting may be an out-of-date copy, which must confirm nothing. A store that is down must not
    // keep it from serving, though, and one that has been running has looked a moment ago.
    if !base.store().url.is_empty() && !base.store().is_read_only() && !node.group.me.probation.is_over() {
        drop(tokio::time::timeout(START_PATIENCE, tenure::verify(node)).await);
    }
    node.group.me.probation.end();
    let mut superseded = node.superseded.subscribe();
    if superseded.borrow().is_some() {
        return std::future::pending().await;
    }
    let (jobs, queue) = mpsc::channel(QUEUED_JOBS);
    let leadership = Arc::new(Leadership {
        jobs,
        liveness: Mutex::new(Liveness::new(
            &base,
            Instant::now(),
            node.group.me.pulse.allow_connecting(timing::FIRST_GRACE),
        )),
        news: Notify::new(),
        followed: Mutex::new(None),
        ended: CancellationToken::new(),
        replacing: tokio::sync::Mutex::new(()),
    });
    let _published = Published::new(node, leadership.clone());
    tracing::info!(id = node.group.me.config.id, "leading the metadata group");
    // Both tick in step, so that an idle leader wakes once for the two.
    let start = Instant::now();
    let ticks = || {
        let mut ticks = tokio::time::interval_at(start, timing::LEADER_TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        ticks
    };
    tokio::select! {
        biased;
        _ = superseded.changed() => Err(Error::unavailable("the cluster has been superseded")),
        Err(error) = keep_time(node, &leadership, ticks()) => Err(error),
        Err(error) = run_rounds(node, &leadership, queue, ticks()) => Err(error),
        Err(error) = keep_bucket(node, &leadership) => Err(error),
        Err(error) = releases::raise_format(node, &leadership) => Err(error),
        never = log_members(&node.group) => match never {},
    }
}

async fn keep_bucket(node: &Node, leadership: &Leadership) -> Result<Infallible> {
    if node.group.me.applied.catalog().store().is_read_only() {
        return Ok(following::run(node, leadership).await);
    }
    if let Some(command) = node.store.prepare().await {
        leadership.decide(vec![command]).await?;
    }
    let tenure = Tenure::new(node, leadership);
    Ok(tokio::select! {
        biased;
        never = keeper::run(&node.env, &node.store, node.group.me.applied.watch(), &node.snapshots, || tenure.take_turn()) => never,
        never = tenure.keep() => never,
    })
}

/// Offers a leadership to calls, and ends it when dropped.
struct Published<'a>(&'a Node);

impl<'a> Published<'a> {
    fn new(node: &'a Node, leadership: Arc<Leadership>) -> Self {
        node.leadership.send_replace(Some(leadership));
        Self(node)
    }
}

impl Drop for Published<'_> {
    fn drop(&mut self) {
        self.0.leadership.send_replace(None).into_iter().for_each(|leadership| leadership.ended.cancel());
    }
}

/// Goes on while a round waits for its proposal, so that a slow flush is not taken for a stall.
async fn keep_time(node: &Node, leadership: &Leadership, mut ticks: Interval) -> Result<Infallible> {
    ticks.tick().await;
    loop {
        let before = Instant::now();
        ticks.tick().await;
        if before.elapsed() > timing::LONG_STALL {
            return Err(Error::unavailable("this node was stalled"));
        }
        if node.group.majority_silent_for() > node.group.me.pulse.allow(timing::SILENT_MEMBER) {
            tracing::warn!("a majority of the metadata group does not answer its leader");
            return Err(Error::unavailable("a majority does not answer"));
        }
        look(node, leadership);
    }
}

fn look(node: &Node, leadership: &Leadership) -> Vec<(NodeId, Health)> {
    let in_touch = node.group.majority_silent_for() < node.group.me.pulse.allow(timing::OUT_OF_TOUCH);
    leadership.liveness.lock().look(&node.group.me.applied.catalog(), Instant::now(), in_touch)
}

/// Says once that a member has stopped answering, and once that it is back.
async fn log_members(group: &Group) -> Infallible {
    let mut silent = BTreeSet::new();
    loop {
        tokio::time::sleep(MEMBER_CHECK).await;
        // While a node replaces its former self, the two share an id.
        let members: BTreeMap<_, _> = group.members().into_iter().map(|member| (member.id, member)).collect();
        for Member { id, address, up, .. } in members.into_values() {
            if !up && silent.insert(id) {
                tracing::warn!(id, address, "a metadata node does not answer");
            } else if up && silent.remove(&id) {
                tracing::info!(id, address, "a metadata node answers again");
            }
        }
    }
}

async fn run_rounds(
    node: &Node,
    leadership: &Leadership,
    mut queue: mpsc::Receiver<Job>,
    mut ticks: Interval,
) -> Result<Infallible> {
    let start = Instant::now();
    let time = node.clock.read(&node.group.me.applied.catalog(), start).unwrap_or_else(|| node.env.clock.now().into());
    let (mut controller, mut clock) = (Controller::new(start), LeaderClock::starting_at(time, start));
    let mut progress = ProgressRecorder::default();

    loop {
        let (periodic, first) = tokio::select! {
            biased;
            _ = ticks.tick() => (true, None),
            () = leadership.news.notified() => (false, None),
            job = queue.recv() => (false, job),
        };
        let mut jobs = take_jobs(first, &mut queue);
        let counts: Vec<_> = jobs.iter().map(|job| job.commands.len()).collect();
        let commands = jobs.iter_mut().flat_map(|job| std::mem::take(&mut job.commands)).collect();
        let now = Instant::now();
        let time = clock.read(now);
        let round = Round { health: look(node, leadership), now, time, periodic, commands };

        let base = node.group.me.applied.catalog();
        let mut draft = Catalog::clone(&base);
        if let Some(followed) = leadership.followed.lock().take() {
            controller.follow(&mut draft, &followed);
        }
        let mut verdicts = controller.decide(&mut draft, round).into_iter();
        progress.run(&mut draft, &base, leadership.liveness.lock().progress(), now);
        let mut changes: Vec<_> = draft.changes_since(&base).collect();
        if !changes.is_empty() && clock.record(&mut draft, time) {
            changes = draft.changes_since(&base).collect();
        }
        if changes.is_empty() && jobs.is_empty() {
            continue;
        }
        let version = commit(node, &base, changes).await?;
        for (job, count) in jobs.into_iter().zip(counts) {
            drop(job.answer.send((verdicts.by_ref().take(count).collect(), version)));
        }
    }
}

fn take_jobs(first: Option<Job>, queue: &mut mpsc::Receiver<Job>) -> Vec<Job> {
    let (mut jobs, mut weight) = (Vec::new(), 0);
    for job in first.into_iter().chain(std::iter::from_fn(|| queue.try_recv().ok())) {
        // A caller that gave up may have sent a later command since, which this one must not undo.
        if !job.answer.is_closed() {
            weight += job.weight;
            jobs.push(job);
        }
        if weight >= PROPOSAL_WEIGHT {
            break;
        }
    }
    jobs
}

/// Commits what was decided on `base`, and returns the resulting version. With no changes it still proves that `base`
/// is current, because a refusal from a deposed leader could be as wrong as a change.
async fn commit(node: &Node, base: &Catalog, changes: Vec<Change>) -> Result<u64> {
    let stale = || Error::unavailable("the catalog changed under this leader");
    if changes.is_empty() {
        return if node.group.read().await?.version == base.version { Ok(base.version) } else { Err(stale()) };
    }
    node.proposals.inc();
    let proposal = Proposal { base: base.version, changes: changes.into() };
    let changes = proposal.changes.clone();
    let written = node.group.raft.client_write(proposal).await;
    if !written.map_err(|error| Error::outcome_unknown(error.to_string()))?.data {
        return Err(stale());
    }
    changes.iter().for_each(|change| report_health(node, base, change));
    Ok(base.version + 1)
}

fn report_health(leader: &Node, before: &Catalog, change: &Change) {
    let Change::Node(node) = change else { return };
    let Registration { id, role, address, .. } = &node.registration;
    match (before.node(*id).map(|was| (was.up, was.lost)), node.up, node.lost) {
        (Some((_, false)), _, true) => tracing::warn!(%id, address, "a bookie is lost; its copies will be made again"),
        (Some((true, _)), false, _) if !node.leaving => {
            leader.nodes_marked_down.inc();
            tracing::warn!(%id, ?role, address, "a node is down");
        }
        (None | Some((false, _)), true, _) => tracing::info!(%id, ?role, address, "a node is up"),
        _ => {}
    }
}
