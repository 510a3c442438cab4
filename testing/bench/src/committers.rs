//! The members of a group that only commit: each in a partition of its own, and one commit at a time.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::channel::mpsc;
use futures::future::try_join_all;
use tidelog_client::{Client, Message, ProducerOptions};
use tidelog_env::{Env, rpc};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::groups_client::GroupsClient;
use tidelog_proto::wire::v1::join_request::Request;
use tidelog_proto::wire::v1::join_response::Event;
use tokio::time::Instant;
use tonic::Streaming;
use tonic::transport::Channel;

/// More commits than any run gets to.
const MOST_PER_SECOND: f64 = 150_000.0;

/// Gives each partition of a topic enough messages for so long, since no commit may pass the end.
pub(crate) async fn fill(client: &Client, topic: &str, duration: Duration) -> anyhow::Result<()> {
    let producer = client.producer(topic, ProducerOptions::default()).await?;
    let each = (MOST_PER_SECOND * duration.as_secs_f64()) as u32 / producer.partitions() + 1;
    for number in 0..each * producer.partitions() {
        producer.send_to(number / each, Message::new("")).await?;
    }
    Ok(producer.flush().await?)
}

pub(crate) struct Committers {
    client: Client,
    group: String,
    members: Vec<(Member, v1::PartitionOffset)>,
}

struct Member {
    requests: mpsc::UnboundedSender<v1::JoinRequest>,
    events: Streaming<v1::JoinResponse>,
}

impl Committers {
    /// The topic must have as many partitions as there are members.
    pub(crate) async fn join(servers: &[String], (group, topic): (&str, &str), count: u32) -> anyhow::Result<Self> {
        let stubs = servers.iter().map(|server| Ok(GroupsClient::new(rpc::channel(&Env::real(), server)?)));
        let stubs = stubs.collect::<anyhow::Result<Vec<_>>>()?.into_iter().cycle().take(count as usize);
        let session_timeout = Some(tidelog_proto::duration_to_wire(Duration::from_secs(60)));
        let hello =
            v1::Hello { group: group.into(), topics: vec![topic.into()], session_timeout, ..Default::default() };
        let joining: Vec<_> = stubs.map(|stub| tidelog_env::spawn(Member::join(stub, hello.clone()))).collect();
        let members = try_join_all(joining.into_iter().map(async |task| task.await?)).await?;
        Ok(Self { client: Client::connect(servers).await?, group: group.into(), members })
    }

    /// Tells how many commits were confirmed. Each raises its partition's offset by one.
    pub(crate) async fn commit_for(self, duration: Duration) -> anyhow::Result<u64> {
        let stop_at = Instant::now() + duration;
        let tasks = self.members.into_iter().map(|(member, first)| tidelog_env::spawn(member.commit(first, stop_at)));
        let members = try_join_all(Vec::from_iter(tasks).into_iter().map(async |task| task.await?)).await?;
        let confirmed: u64 = members.iter().map(|(_, commits)| commits).sum();
        let stored: u64 = self.client.group(&self.group).await?.partitions.iter().map(|it| it.committed).sum();
        ensure!(stored == confirmed, "{confirmed} commits were confirmed, and the offsets add up to {stored}");
        Ok(confirmed)
    }
}

impl Member {
    async fn join(mut stub: GroupsClient<Channel>, hello: v1::Hello) -> anyhow::Result<(Self, v1::PartitionOffset)> {
        let (requests, queued) = mpsc::unbounded();
        requests.unbounded_send(v1::JoinRequest { request: Some(Request::Hello(hello)) })?;
        let mut member = Self { requests, events: stub.join(queued).await?.into_inner() };
        // With as many members as partitions, one that has exactly one keeps it.
        loop {
            if let Event::Assignment(mut assignment) = member.next_event().await? {
                member.send(Request::Accept(v1::Accept { assignment: assignment.number }))?;
                if assignment.partitions.len() == 1 {
                    return Ok((member, assignment.partitions.remove(0)));
                }
            }
        }
    }

    /// Returns itself too, since its stream keeps its place.
    async fn commit(mut self, mut position: v1::PartitionOffset, stop_at: Instant) -> anyhow::Result<(Self, u64)> {
        while position.offset == 0 || Instant::now() < stop_at {
            position.offset += 1;
            self.send(Request::Commit(v1::Commit { offsets: vec![position.clone()] }))?;
            match self.next_event().await? {
                Event::Committed(v1::Committed { error: None, .. }) => {}
                other => bail!("a commit was answered with {other:?}"),
            }
        }
        Ok((self, position.offset))
    }

    fn send(&self, request: Request) -> anyhow::Result<()> {
        Ok(self.requests.unbounded_send(v1::JoinRequest { request: Some(request) })?)
    }

    async fn next_event(&mut self) -> anyhow::Result<Event> {
        self.events.message().await?.and_then(|event| event.event).context("the stream has ended")
    }
}
