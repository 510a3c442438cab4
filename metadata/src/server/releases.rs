//! Lets adjacent releases run side by side: the cluster's format rises only once every node reads the newer one.

use std::convert::Infallible;
use std::time::Duration;

use futures::future::join_all;
use tidelog_proto::{Release, Result};

use super::Node;
use super::leader::Leadership;
use crate::wire::pb::metadata_client::MetadataClient;
use crate::wire::{Wire, channel, pb, within};
use crate::{Command, Member};

const ASK_PATIENCE: Duration = Duration::from_millis(400);

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// The members, with their versions.
pub(super) async fn members(node: &Node) -> Vec<Member> {
    let told = node
        .group
        .members()
        .into_iter()
        .map(async |member| Member { version: release_of(node, &member).await.version, ..member });
    join_all(told.collect::<Vec<_>>()).await
}

/// The format that a new cluster begins at: the newest that its founders read. One that does not answer is not waited
/// for. Should it turn out to be older, it is refused like any outdated node.
pub(super) async fn founders_format(node: &Node) -> u32 {
    let founders = node.group.members().into_iter().map(|member| Member { up: true, ..member });
    let releases = join_all(founders.map(async |founder| release_of(node, &founder).await).collect::<Vec<_>>()).await;
    let answered = releases.iter().map(|release| release.format).filter(|format| *format > 0);
    answered.fold(node.group.me.config.release.format, u32::min)
}

/// Does nothing once the cluster writes the newest format that this leader knows.
pub(super) async fn raise_format(node: &Node, leadership: &Leadership) -> Result<Infallible> {
    let current = || node.group.me.applied.catalog().format();
    while current() < node.group.me.config.release.format {
        let members = node.group.members();
        let releases = join_all(members.iter().map(|member| release_of(node, member)).collect::<Vec<_>>()).await;
        let format = releases.iter().map(|release| release.format).min().unwrap_or_default();
        if format > current() {
            leadership.decide(vec![Command::RaiseFormat { format }]).await?;
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
    std::future::pending().await
}

/// Fails once the cluster writes what this node cannot read.
pub(super) async fn until_outdated(node: &Node) -> Result<Infallible> {
    let (me, mut catalogs) = (&node.group.me, node.group.me.applied.watch());
    loop {
        me.config.release.check_reads(catalogs.borrow_and_update().format())?;
        // `me` holds the sender, so the channel cannot close.
        drop(catalogs.changed().await);
    }
}

/// One that does not answer reads nothing.
async fn release_of(node: &Node, member: &Member) -> Release {
    let own = node.group.me.config.release.clone();
    if member.leader {
        return own;
    }
    let Some(channel) = channel(&node.env, &member.address).ok().filter(|_| member.up) else {
        return Release::default();
    };
    let request = pb::LocateRequest { cluster: node.group.me.cluster(), release: own.to_wire(), seen: None };
    let answer =
        within(node.group.me.pulse.allow_connecting(ASK_PATIENCE), MetadataClient::new(channel).locate(request)).await;
    Release::from_wire(answer.ok().and_then(|answer| answer.into_inner().release), "release").unwrap_or_default()
}
