//! Members: the Rust client's, and a bare stream that hangs and then commits as if nothing had happened.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures::channel::mpsc;
use tidelog_client::GroupOptions;
use tidelog_env::rpc;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::groups_client::GroupsClient;
use tidelog_proto::wire::v1::join_request::Request;
use tidelog_proto::wire::v1::join_response::Event;
use tidelog_proto::{Error, ErrorCode, duration_to_wire};
use tokio::time::{sleep, timeout};

use super::{GROUP, GroupLoad, TOPIC};
use crate::node::Role;

const SESSION: Duration = Duration::from_secs(2);
const PROCESSING: Duration = Duration::from_secs(2);

impl GroupLoad<'_> {
    /// Returns only with a broken promise.
    pub(super) async fn member_after_member(&self) -> Result<()> {
        loop {
            let is_bare = !self.is_calm.get() && self.cluster.dice.one_in(2);
            let ended = if is_bare { self.bare_member().await } else { self.client_member().await };
            // A disk's passing read error looks like damage.
            let may_happen = |error: &Error| {
                error.code.is_transient() || matches!(error.code, ErrorCode::MemberLost | ErrorCode::DataDamaged)
            };
            match ended {
                Err(error) if !error.downcast_ref().is_some_and(may_happen) => return Err(error),
                ended => tracing::info!(is_bare, ?ended, "a member has ended"),
            }
            sleep(self.cluster.dice.millis(10..=500)).await;
        }
    }

    fn now_and_then(&self, odds: u64) -> bool {
        !self.is_calm.get() && self.cluster.dice.one_in(odds)
    }

    async fn work(&self) {
        let longest = if self.now_and_then(12) { 4_000 } else { 30 };
        sleep(self.cluster.dice.millis(0..=longest)).await;
    }

    async fn client_member(&self) -> Result<()> {
        let options = GroupOptions::default().session_timeout(SESSION).processing_timeout(PROCESSING);
        let mut member = self.cluster.client.join(GROUP, [TOPIC], options).await?;
        while !self.now_and_then(25) {
            let batch = member.next_batch(self.cluster.dice.pick(&[1, 50])).await?;
            batch.iter().try_for_each(|received| self.history.handle(received.message.body.as_deref()))?;
            self.work().await;
            if self.cluster.dice.one_in(2) && member.commit().await.is_ok() {
                self.history.confirm(batch[0].partition, batch[0].offset.0..batch[batch.len() - 1].offset.0 + 1)?;
            }
        }
        Ok(member.leave().await?)
    }

    async fn bare_member(&self) -> Result<()> {
        let broker = self.cluster.dice.pick(&self.cluster.all(Role::Broker));
        let (requests, queued) = mpsc::unbounded();
        let send = |request| drop(requests.unbounded_send(v1::JoinRequest { request: Some(request) }));
        send(Request::Hello(v1::Hello {
            group: GROUP.to_owned(),
            topics: vec![TOPIC.to_owned()],
            // Longer than it ever hangs, so that it is the leader that takes its partitions, and it does not notice.
            session_timeout: Some(duration_to_wire(3 * SESSION)),
            processing_timeout: Some(duration_to_wire(PROCESSING / 2)),
            max_messages: 5,
            ..Default::default()
        }));
        send(Request::Poll(v1::Poll {}));
        let mut stub = GroupsClient::new(rpc::channel(&self.cluster.env, &broker.address())?);
        let opened = timeout(3 * SESSION, stub.join(queued)).await.map_err(|_| Error::unavailable("no answer"))?;
        let mut events = opened.map_err(|status| Error::from_read(&status))?.into_inner();

        // By partition and end, the starts of the offsets whose commit is under way.
        let mut unconfirmed = BTreeMap::new();
        while !self.is_calm.get() && !self.now_and_then(60) {
            let Ok(event) = timeout(SESSION / 4, events.message()).await else {
                send(Request::Heartbeat(v1::Heartbeat::default()));
                continue;
            };
            match event.map_err(|status| Error::from_read(&status))?.and_then(|event| event.event) {
                Some(Event::Assignment(assignment)) => {
                    send(Request::Accept(v1::Accept { assignment: assignment.number }))
                }
                Some(Event::Messages(v1::Polled { messages, next_offset })) => {
                    messages.iter().try_for_each(|message| self.history.handle(message.body.as_deref()))?;
                    self.work().await;
                    let next = next_offset.unwrap_or_default();
                    unconfirmed.extend(messages.first().map(|first| ((next.partition, next.offset), first.offset)));
                    send(Request::Commit(v1::Commit { offsets: vec![next] }));
                    send(Request::Poll(v1::Poll {}));
                }
                Some(Event::Committed(v1::Committed { offsets, error: None })) => {
                    for v1::PartitionOffset { partition, offset, .. } in offsets {
                        if let Some(start) = unconfirmed.remove(&(partition, offset)) {
                            self.history.confirm(partition, start..offset)?;
                        }
                    }
                }
                Some(_) => {}
                None => break,
            }
        }
        Ok(())
    }
}
