//! When a leader sends heartbeats, and when a member stands for election.
//!
//! openraft's timers are fixed at its start, and are also the deadlines of its calls. Short ones would elect nobody over
//! a slow network or disk, and long ones would make every failover slow. So its own are long and switched off, and these
//! follow the [`Pulse`](super::Pulse). They decide only when something is tried: no safety rests on them.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use openraft::ServerState;
use openraft::async_runtime::WatchReceiver;

use openraft::raft::{VoteRequest, VoteResponse};
use tidelog_env::Env;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Group, Incarnation, Network, Types, Vote};
use crate::timing;

/// The random part of a wait, which keeps members from standing all at once.
const PAUSE: (Duration, Duration) = (Duration::from_millis(250), Duration::from_millis(200));

/// An ordinary election is over sooner, and is not worth a line in the log.
const COMPLAIN_AFTER: Duration = Duration::from_secs(3);

/// Sends heartbeats while this member leads, and stands for election when it hears no leader.
pub(crate) async fn keep_led(env: &Env, group: &Group) -> Infallible {
    let (mut states, mut complaint) = (group.raft.server_metrics(), Complaint::default());
    loop {
        let (is_leader, members) = {
            let state = states.borrow_watched();
            (state.state == ServerState::Leader, state.membership_config.nodes().count())
        };
        if is_leader || group.me.pulse.hears_leader(Instant::now()) {
            complaint.end();
        }
        let step = async {
            match is_leader {
                true if members == 1 => std::future::pending().await,
                true => {
                    // These triggers fail only if Raft has stopped, which ends the node.
                    drop(group.raft.trigger().heartbeat().await);
                    sleep(timing::HEARTBEAT_INTERVAL).await;
                }
                false => stand_if_due(env, group, &mut complaint).await,
            }
        };
        tokio::select! {
            biased;
            Ok(()) = states.changed() => {}
            () = step => {}
        }
    }
}

fn pause(env: &Env) -> Duration {
    PAUSE.0 + PAUSE.1.mul_f64(env.random.fraction())
}

async fn stand_if_due(env: &Env, group: &Group, complaint: &mut Complaint) {
    let (pulse, pause) = (&group.me.pulse, pause(env));
    sleep_until(pulse.may_stand_at() + pause).await;
    let is_due = || pulse.may_stand_at() + pause <= Instant::now();
    if is_due() && would_win(env, group, is_due, complaint).await {
        pulse.handle_vote(Instant::now());
        drop(group.raft.trigger().elect(false).await);
    }
}

/// Raft's pre-vote, which keeps a member that was cut off from deposing a sound leader. It asks again and again for as long
/// as it `is_due`. Earlier questions stay open meanwhile, so slow answers count too.
async fn would_win(env: &Env, group: &Group, is_due: impl Fn() -> bool, complaint: &mut Complaint) -> bool {
    let (me, membership) = (&*group.me, group.membership());
    let network = &Network { env: env.clone(), me: group.me.clone() };
    let (mut asking, mut ask_at) = (FuturesUnordered::new(), Instant::now());
    let mut supporters = BTreeSet::from([me.incarnation]);
    let is_won = |supporters: &BTreeSet<Incarnation>| {
        let mut configs = membership.get_joint_config().iter();
        configs.all(|voters| 2 * voters.intersection(supporters).count() > voters.len())
    };
    while is_due() && !is_won(&supporters) {
        tokio::select! {
            biased;
            Some((voter, id, answer)) = asking.next() => match answer {
                Ok(()) => {
                    supporters.insert(voter);
                    complaint.causes.remove(&id);
                }
                Err(cause) => drop(complaint.causes.insert(id, cause)),
            },
            () = sleep_until(ask_at) => {
                ask_at = Instant::now() + pause(env);
                if !group.may_vote().await {
                    continue;
                }
                complaint.make_if_due();
                for (&voter, peer) in membership.nodes().filter(|(voter, _)| !supporters.contains(voter)) {
                    let plea = group.plea();
                    asking.push(async move {
                        let answer = network.link(voter, peer).request_vote(plea.clone(), true).await;
                        let why = answer.map_or_else(|error| Some(error.message), |answer| objection(&plea, &answer));
                        (voter, peer.id, why.map_or(Ok(()), |why| Err(format!("{}: {why}", me.address_of(peer)))))
                    });
                }
            }
        }
    }
    is_due()
}

fn objection(plea: &VoteRequest<Types>, answer: &VoteResponse<Types>) -> Option<String> {
    let why = match answer.vote_granted {
        true => return None,
        false if answer.last_log_id > plea.last_log_id => "its log is longer",
        // Only a real election makes this member learn of that term, and it can depose nobody.
        false if answer.vote.leader_id > plea.vote.leader_id => return None,
        false => "it still hears a leader",
    };
    Some(why.to_owned())
}

impl Group {
    /// Whether this member votes, or did before a change of members that may not have been committed.
    async fn may_vote(&self) -> bool {
        let me = self.me.incarnation;
        let asked = self.raft.with_raft_state(move |state| {
            let both = [state.membership_state.effective(), state.membership_state.committed()];
            both.iter().any(|membership| membership.voter_ids().any(|voter| voter == me))
        });
        asked.await.unwrap_or(false)
    }

    fn plea(&self) -> VoteRequest<Types> {
        let term = self.me.log.vote().map_or(0, |vote| vote.leader_id.term) + 1;
        VoteRequest::new(Vote::new(term, self.me.incarnation), self.me.log.last())
    }

    /// Whether this member leads, or follows one that does. It then helps no other to be elected.
    pub(super) fn is_led(&self) -> bool {
        match self.raft.server_metrics().borrow_watched().state {
            ServerState::Leader => self.majority_silent_for() < self.me.pulse.allow(timing::LEASE),
            _ => self.me.pulse.hears_leader(Instant::now()),
        }
    }

    /// Whether this member would vote so. It changes nothing.
    pub(super) fn answer_pre_vote(&self, plea: &VoteRequest<Types>) -> VoteResponse<Types> {
        let (vote, last) = (self.me.log.vote().unwrap_or(Vote::new(0, 0)), self.me.log.last());
        let is_granted = !self.is_led() && plea.last_log_id >= last && plea.vote.leader_id >= vote.leader_id;
        VoteResponse::new(vote, last, is_granted)
    }
}

/// Says once why no leader is elected, and once that there is one again.
#[derive(Default)]
struct Complaint {
    since: Option<Instant>,
    /// By the ids of the members that do not help.
    causes: BTreeMap<u64, String>,
    is_made: bool,
}

impl Complaint {
    fn make_if_due(&mut self) {
        let is_due = self.since.get_or_insert_with(Instant::now).elapsed() > COMPLAIN_AFTER;
        if is_due && !std::mem::replace(&mut self.is_made, true) {
            let causes = Vec::from_iter(self.causes.iter().map(|(id, cause)| format!("{id} at {cause}"))).join("; ");
            let causes =
                if causes.is_empty() { "votes do not come in time, or are not stored in time" } else { &causes };
            tracing::warn!("this metadata node hears no leader, and cannot be elected ({causes})");
        }
    }

    fn end(&mut self) {
        if std::mem::take(self).is_made {
            tracing::info!("this metadata node has a leader again");
        }
    }
}
