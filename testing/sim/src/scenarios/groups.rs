//! Groups under faults.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use tidelog_client::{GroupOptions, Member, Message, ProducerOptions, SettingsChange};
use tidelog_env::rpc;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::groups_client::GroupsClient;
use tidelog_proto::wire::v1::join_request::Request;
use tidelog_proto::wire::v1::join_response::Event;
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, TOPIC, until};
use crate::group::GroupLoad;
use crate::links::Cut;
use crate::node::{Node, Role};

const GROUP: &str = "g";
const SESSION: Duration = Duration::from_secs(3);

async fn join(cluster: &Cluster) -> Result<Member> {
    Ok(cluster.client.join(GROUP, [TOPIC], GroupOptions::default().session_timeout(SESSION)).await?)
}

async fn expect(member: &mut Member, offset: u64) -> Result<()> {
    let received = timeout(SESSION * 5, member.next()).await??.context("the member has ended")?;
    ensure!(received.offset.0 == offset, "the member got offset {}, not {offset}", received.offset);
    Ok(())
}

/// The only member's id, and the broker that its stream is on.
async fn coordinator(cluster: &Cluster) -> Result<(u64, std::rc::Rc<Node>)> {
    let catalog = cluster.metadata.sync().await?;
    let member = catalog.members().next().context("the group has no member")?;
    Ok((member.key.1.0, member.attachment.and_then(|on| cluster.node(on.broker)).context("the member has no stream")?))
}

pub(super) async fn group_reads_on_while_metadata_is_down_and_commits_later(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let producer = cluster.client.producer(TOPIC, ProducerOptions::default()).await?;
    producer.send(Message::new("")).await?.await?;
    let mut member = join(cluster).await?;
    expect(&mut member, 0).await?;
    let (id, _) = coordinator(cluster).await?;

    let outage = cluster.kill_all(Role::Metadata);
    for offset in 1..20 {
        sleep(SESSION / 3).await;
        producer.send(Message::new("")).await?.await?;
        expect(&mut member, offset).await?;
    }
    drop(outage);
    member.commit().await?;
    ensure!(cluster.client.group(GROUP).await?.partitions[0].committed == 20);
    // It has been trying one broker after another, and may be between two.
    sleep(SESSION * 2).await;
    ensure!(coordinator(cluster).await?.0 == id, "the outage has cost the member its place");
    Ok(())
}

pub(super) async fn member_keeps_its_place_when_its_coordinator_fails(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    cluster.fill(3, 10).await?;
    let mut member = join(cluster).await?;
    for offset in 0..3 {
        expect(&mut member, offset).await?;
        let (id, broker) = coordinator(cluster).await?;
        let fault = match offset {
            0 => cluster.kill(&broker),
            1 => cluster.freeze(&broker),
            _ => cluster.cut_from_metadata(&broker, Cut::Drop),
        };
        sleep(SESSION * 3).await;
        member.commit().await?;
        ensure!(coordinator(cluster).await?.0 == id, "fault {offset} has cost the member its place");
        drop(fault);
        until("the broker is back", async || broker.is_ready()).await?;
        cluster.until_healthy().await?;
    }
    Ok(())
}

pub(super) async fn silent_stream_does_not_remove_a_member_that_is_on_another(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let _member = join(cluster).await?;
    let (member_id, home) = coordinator(cluster).await?;
    let other = cluster.all(Role::Broker).into_iter().find(|node| node.host != home.host).context("one broker only")?;
    sleep(SESSION).await;

    let cut = cluster.cut_from_metadata(&other, Cut::Drop);
    let hello = v1::Hello { group: GROUP.to_owned(), member_id, ..v1::Hello::default() };
    let requests = stream::iter([v1::JoinRequest { request: Some(Request::Hello(hello)) }]).chain(stream::pending());
    let _events = GroupsClient::new(rpc::channel(&cluster.env, &other.address())?).join(requests).await?;
    sleep(SESSION * 3).await;
    drop(cut);
    sleep(SESSION * 5).await;
    ensure!(coordinator(cluster).await?.0 == member_id, "the silent stream has cost the member its place");
    Ok(())
}

/// The first member has more partitions than long polls, and half of them only an instant later.
pub(super) async fn member_reads_on_after_a_moment_with_many_partitions(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange { partitions: Some(66), ..SettingsChange::default() }).await?;
    let mut first = join(cluster).await?;
    let _second = join(cluster).await?;
    until("the partitions are shared", async || first.partitions().len() == 33).await?;
    let producer = cluster.client.producer(TOPIC, ProducerOptions::default()).await?;
    producer.send_to(first.partitions()[0].1, Message::new("")).await?.await?;
    expect(&mut first, 0).await
}

pub(super) async fn group_keeps_keys_in_order_while_members_come_and_go(cluster: &Cluster) -> Result<()> {
    let (load, is_over) = (GroupLoad::create(cluster, 3).await?, Cell::new(false));
    let end = async {
        sleep(Duration::from_secs(20)).await;
        is_over.set(true);
    };
    futures::join!(load.run(&is_over), end).0
}

pub(super) async fn commit_past_the_end_is_refused_on_a_stream_that_has_not_polled(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    cluster.fill(3, 10).await?;
    let commit = |offset| {
        Request::Commit(v1::Commit {
            offsets: vec![v1::PartitionOffset { topic: TOPIC.to_owned(), partition: 0, offset }],
        })
    };
    // Each broker has a group of its own, so that one of them is on the partition's owner and two are not.
    for broker in cluster.all(Role::Broker) {
        let hello = v1::Hello { group: broker.host.clone(), topics: vec![TOPIC.to_owned()], ..v1::Hello::default() };
        let requests = [Request::Hello(hello), commit(2), commit(4), Request::Leave(v1::Leave {})];
        let requests = stream::iter(requests.map(|request| v1::JoinRequest { request: Some(request) }));
        let mut stub = GroupsClient::new(rpc::channel(&cluster.env, &broker.address())?);
        let (mut events, mut refusals) = (stub.join(requests.chain(stream::pending())).await?.into_inner(), Vec::new());
        while let Some(v1::JoinResponse { event }) = events.message().await? {
            if let Some(Event::Committed(v1::Committed { offsets, error: Some(error) })) = event {
                refusals.push((offsets[0].offset, error.code));
            }
        }
        ensure!(refusals == [(4, "offset_out_of_range".to_owned())], "{refusals:?}");
        ensure!(cluster.client.group(&broker.host).await?.partitions[0].committed == 2);
    }
    Ok(())
}
