//! Holds a starting node back until others reach it at its address.
//!
//! A pod that has moved keeps its name, which resolvers may lead to its old address for a while. A broker that took
//! partitions then would stop them, and look healthy. Each member has a resolver of its own, so all are asked.

use std::time::Duration;

use futures::future::join_all;
use tidelog_env::backoff::Backoff;
use tidelog_proto::Release;
use tokio::time::Instant;

use super::View;
use super::locate::{ANSWER_TIMEOUT, Stub};
use crate::timing;
use crate::wire::{Wire, channel, pb, within};

const ASK_AGAIN: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));

/// Resolvers forget sooner. A member that fails after this, while another does not, has a fault of its own.
const STALE_FOR: Duration = Duration::from_secs(60);

pub(super) async fn until_reached(view: &View, address: &str) {
    let (since, mut backoff, mut has_complained) = (Instant::now(), ASK_AGAIN, false);
    loop {
        let members = view.members.borrow().clone();
        let tries = join_all(members.values().map(|member| try_from(view, member, address))).await;
        let failure = members.keys().zip(&tries).find_map(|(id, tried)| Some((id, tried.clone()?.err()?)));
        let is_outvoted = since.elapsed() > STALE_FOR && tries.contains(&Some(Ok(())));
        let Some((member, cause)) = failure.filter(|_| !is_outvoted) else { return };
        if !std::mem::replace(&mut has_complained, true) {
            tracing::warn!(
                "waiting until other nodes reach this one at {address}, which metadata node {member} does not ({cause}); \
                 if that lasts, check --advertise, the name's record and the firewall"
            );
        }
        backoff.pause(&view.env).await;
    }
}

/// `None` if the member is down, or is of a release that cannot try.
async fn try_from(view: &View, member: &str, address: &str) -> Option<Result<(), String>> {
    let (mut member, cluster) = (Stub::new(channel(&view.env, member).ok()?), view.cluster());
    // A try may take long, so a short question comes first.
    let release = Release::current().to_wire();
    within(ANSWER_TIMEOUT, member.locate(pb::LocateRequest { cluster, release, seen: None })).await.ok()?;
    let request = pb::ReachRequest { cluster, address: address.to_owned() };
    let answer = within(timing::VOTE_CALL + ANSWER_TIMEOUT, member.reach(request)).await.ok()?;
    Some(answer.into_inner().failure.map_or(Ok(()), Err))
}
