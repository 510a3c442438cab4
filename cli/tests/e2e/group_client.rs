//! Groups through the Rust client and the bare stream.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::channel::mpsc;
use futures::future::{join_all, pending};
use serde_json::json;
use tidelog_client::{
    Client, ErrorCode, GroupOptions, Member, Message, OnExhausted, ProcessError, ProcessOptions, ProducerOptions,
    Received,
};
use tidelog_env::{Env, rpc};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::groups_client::GroupsClient;
use tidelog_proto::wire::v1::join_request::Request;
use tidelog_proto::wire::v1::join_response::Event;

use crate::harness::{Cluster, run, wait_until};

/// A topic `t` in which message `n` has the key `n % keys`.
async fn start(partitions: u32, messages: u32, keys: u32) -> (Cluster, Client) {
    let cluster = Cluster::dev();
    cluster.create_topic("t", json!({"partitions": partitions}));
    let client = Client::connect(cluster.servers()).await.unwrap();
    let producer = client.producer("t", ProducerOptions::default()).await.unwrap();
    for number in 0..messages {
        producer.send(Message::new(number.to_string()).with_key((number % keys).to_string())).await.unwrap();
    }
    producer.flush().await.unwrap();
    (cluster, client)
}

fn number(received: &Received) -> u32 {
    str::from_utf8(received.message.body.as_ref().unwrap()).unwrap().parse().unwrap()
}

async fn join(client: &Client, options: GroupOptions) -> Member {
    client.join("g", ["t"], options).await.unwrap()
}

async fn committed(client: &Client) -> u64 {
    client.group("g").await.unwrap().partitions.iter().map(|partition| partition.committed).sum()
}

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(90), waiting).await.unwrap();
}

#[tokio::test]
async fn a_handler_that_blocks_its_thread_keeps_its_partitions_up_to_the_processing_timeout() {
    let (cluster, client) = start(1, 3, 1).await;
    let (session, members) =
        (Duration::from_secs(2), || cluster.broker().get("/v1/groups/g").json(200)["members"].clone());
    let mut member =
        join(&client, GroupOptions::default().session_timeout(session).processing_timeout(4 * session)).await;
    assert_eq!(number(&member.next().await.unwrap().unwrap()), 0);
    let before = members();
    std::thread::sleep(2 * session);
    assert_eq!(members(), before);
    member.commit().await.unwrap();

    assert_eq!(number(&member.next().await.unwrap().unwrap()), 1);
    wait_until("the member to leave", || members() == json!([]));
    assert_eq!(member.commit().await.unwrap_err().code, ErrorCode::MemberLost);
    assert_eq!(number(&member.next().await.unwrap().unwrap()), 1);
}

#[tokio::test]
async fn a_message_in_hand_comes_again_unless_it_is_read_at_most_once() {
    let (_cluster, client) = start(1, 3, 1).await;
    for (at_most_once, expected) in [(false, 0), (true, 0), (true, 1), (false, 2)] {
        let mut member = join(&client, GroupOptions::default().at_most_once(at_most_once)).await;
        assert_eq!(number(&member.next().await.unwrap().unwrap()), expected);
        assert_eq!(committed(&client).await, u64::from(expected) + u64::from(at_most_once));
    }
}

/// On one thread, so a `process` that does not yield starves its own handlers.
#[tokio::test]
async fn processing_at_most_once_handles_all_that_it_commits_when_it_is_stopped() {
    let (_cluster, client) = start(1, 40, 1).await;
    let handled = Arc::new(AtomicUsize::new(0));
    for round in 1..=4 {
        let count = handled.clone();
        let handler = move |_| {
            let count = count.clone();
            async move {
                tokio::time::sleep(Duration::from_millis(20)).await;
                count.fetch_add(1, Relaxed);
                Ok::<_, String>(())
            }
        };
        let before = handled.load(Relaxed);
        let shutdown = until(async || round < 4 && handled.load(Relaxed) > before);
        let member = join(&client, GroupOptions::default().at_most_once(true).until_end(true)).await;
        member.process(ProcessOptions::default(), handler, shutdown).await.unwrap();
        assert_eq!(handled.load(Relaxed) as u64, committed(&client).await);
    }
    assert_eq!(handled.load(Relaxed), 40);
}

#[tokio::test]
async fn members_share_the_partitions_of_several_topics_and_one_too_many_stands_by() {
    let (cluster, client) = start(2, 0, 1).await;
    cluster.create_topic("u", "{}");
    let members = join_all((0..4).map(|_| client.join("g", ["t", "u"], GroupOptions::default()))).await;
    let mut members: Vec<_> = members.into_iter().map(Result::unwrap).collect();
    let shares = |members: &[Member]| {
        let mut shares: Vec<_> = members.iter().map(|member| member.partitions().len()).collect();
        shares.sort_unstable();
        shares
    };
    until(async || shares(&members) == [0, 1, 1, 1]).await;
    let busy = members.iter().position(|member| member.partitions().len() == 1).unwrap();
    members.remove(busy).leave().await.unwrap();
    until(async || shares(&members) == [1, 1, 1]).await;

    let missing = client.join("g", ["t", "nothing"], GroupOptions::default()).await.unwrap_err();
    let hasty = client.join("g", ["t"], GroupOptions::default().session_timeout(Duration::ZERO)).await.unwrap_err();
    assert_eq!((missing.code, hasty.code), (ErrorCode::TopicNotFound, ErrorCode::InvalidArgument));
}

#[tokio::test]
async fn other_keys_pass_a_slow_one_and_the_commit_does_not() {
    let (_cluster, client) = start(1, 60, 6).await;
    let (gate, handled) = (Arc::new(tokio::sync::Semaphore::new(0)), Arc::new(Mutex::new(Vec::new())));
    let (waits, log) = (gate.clone(), handled.clone());
    let handler = move |received: Received| {
        let (waits, log) = (waits.clone(), log.clone());
        async move {
            if number(&received) == 13 {
                drop(waits.acquire().await);
            }
            log.lock().unwrap().push(number(&received));
            Ok::<_, String>(())
        }
    };
    let member = join(&client, GroupOptions::default().until_end(true)).await;
    let processing = tokio::spawn(member.process(ProcessOptions::default(), handler, pending()));
    until(async || handled.lock().unwrap().len() == 52 && committed(&client).await == 13).await;
    gate.close();
    processing.await.unwrap().unwrap();

    let mut handled = handled.lock().unwrap().clone();
    handled.sort_by_key(|number| number % 6);
    assert_eq!(handled, Vec::from_iter((0..6).flat_map(|key| (key..60).step_by(6))));
    assert_eq!(committed(&client).await, 60);
}

#[tokio::test]
async fn members_that_come_and_go_in_good_order_repeat_nothing() {
    let (_cluster, client) = start(6, 3_000, 40).await;
    let handled = Arc::new(Mutex::new(Vec::new()));
    let members = (0..4).map(async |turn| {
        let (log, count) = (handled.clone(), || handled.lock().unwrap().len());
        let handler = move |received: Received| {
            let log = log.clone();
            async move {
                tokio::time::sleep(Duration::from_millis(u64::from(number(&received) % 7))).await;
                log.lock().unwrap().push(number(&received));
                Ok::<_, String>(())
            }
        };
        until(async || count() >= turn * 400).await;
        let shutdown = until(async || turn < 3 && count() >= turn * 400 + 1_000);
        let member = join(&client, GroupOptions::default().until_end(true)).await;
        member.process(ProcessOptions::default().concurrency(4), handler, shutdown).await.unwrap();
    });
    join_all(members).await;
    let mut handled = handled.lock().unwrap().clone();
    handled.sort_by_key(|number| number % 40);
    assert_eq!(handled, Vec::from_iter((0..40).flat_map(|key| (key..3_000).step_by(40))));
}

#[tokio::test]
async fn a_message_that_fails_five_times_is_a_dead_letter_or_stops_the_group_and_can_be_redriven() {
    let (cluster, client) = start(1, 4, 1).await;
    let (attempts, is_mended) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let process = async |on_exhausted| {
        let (attempts, is_mended) = (attempts.clone(), is_mended.clone());
        let handler = move |received: Received| {
            let fails = number(&received) == 2 && attempts.fetch_add(1, Relaxed) < 99 && !is_mended.load(Relaxed);
            std::future::ready(if fails { Err("no such card") } else { Ok(()) })
        };
        let options = ProcessOptions::default().backoff(Duration::from_millis(1)).on_exhausted(on_exhausted);
        join(&client, GroupOptions::default().until_end(true)).await.process(options, handler, pending()).await
    };
    let stopped = process(OnExhausted::Stop).await.unwrap_err();
    assert!(matches!(&stopped, ProcessError::Stopped { at, reason } if at.offset.0 == 2 && reason == "no such card"));
    assert_eq!((attempts.swap(0, Relaxed), committed(&client).await), (5, 2));

    process(OnExhausted::DeadLetter).await.unwrap();
    assert_eq!((attempts.swap(0, Relaxed), committed(&client).await), (5, 4));
    let dead = cluster.broker().get("/v1/topics/t.g.group.dlq/partitions/0/messages").json(200)["messages"].clone();
    let headers =
        ["offset", "attempts", "reason"].map(|name| dead[0]["headers"][format!("tidelog-dead-{name}")].clone());
    assert_eq!((&dead[0]["body"], headers), (&json!("2"), ["2", "5", "no such card"].map(|text| json!(text))));
    assert_eq!(client.group("g").await.unwrap().dead_letters, 1);

    is_mended.store(true, Relaxed);
    let redrive = || run(&mut cluster.cli(&["group", "redrive", "g"])).success().text().to_owned();
    assert_eq!(
        [redrive(), redrive()],
        ["returned 1 dead letter to the group\n", "returned 0 dead letters to the group\n"]
    );
    process(OnExhausted::Stop).await.unwrap();
    let group = client.group("g").await.unwrap();
    assert_eq!((attempts.load(Relaxed), group.dead_letters, group.topics), (1, 0, vec!["t".to_owned()]));
}

#[tokio::test]
async fn a_redriven_letter_returns_to_the_partition_that_its_publisher_chose() {
    let (cluster, client) = start(12, 0, 1).await;
    // The key's own partition is 4.
    cluster.broker().post("/v1/topics/t/messages", json!({"key": "kafka", "body": "1", "partition": 7})).json(201);
    let options = ProcessOptions::default().backoff(Duration::from_millis(1)).on_exhausted(OnExhausted::DeadLetter);
    let member = join(&client, GroupOptions::default().until_end(true)).await;
    member.process(options, |_| std::future::ready(Err("no such card")), pending()).await.unwrap();

    run(&mut cluster.cli(&["group", "redrive", "g"])).success();
    let mut member = join(&client, GroupOptions::default()).await;
    let returned = member.next().await.unwrap().unwrap();
    assert_eq!((returned.partition, number(&returned)), (7, 1));
}

/// A member on the bare stream.
struct Bare(mpsc::UnboundedSender<v1::JoinRequest>, tonic::Streaming<v1::JoinResponse>);

impl Bare {
    async fn join(stub: &GroupsClient<tonic::transport::Channel>) -> Self {
        let (requests, queued) = mpsc::unbounded();
        let session_timeout = Some(tidelog_proto::duration_to_wire(Duration::from_secs(600)));
        let hello =
            v1::Hello { group: "g".to_owned(), topics: vec!["t".to_owned()], session_timeout, ..Default::default() };
        requests.unbounded_send(v1::JoinRequest { request: Some(Request::Hello(hello)) }).unwrap();
        Self(requests, stub.clone().join(queued).await.unwrap().into_inner())
    }

    fn send(&self, request: Request) {
        self.0.unbounded_send(v1::JoinRequest { request: Some(request) }).unwrap();
    }

    async fn assignment(&mut self) -> v1::Assignment {
        match self.1.message().await.unwrap().unwrap().event {
            Some(Event::Assignment(assignment)) => assignment,
            other => panic!("{other:?} is no assignment"),
        }
    }

    /// The code of the refusal, if there is one.
    async fn commit(&mut self, partition: u32, offset: u64) -> Option<String> {
        self.send(Request::Commit(v1::Commit {
            offsets: vec![v1::PartitionOffset { topic: "t".to_owned(), partition, offset }],
        }));
        match self.1.message().await.unwrap().unwrap().event {
            Some(Event::Committed(committed)) => committed.error.map(|error| error.code),
            other => panic!("{other:?} is no answer to a commit"),
        }
    }
}

fn stub(cluster: &Cluster) -> GroupsClient<tonic::transport::Channel> {
    GroupsClient::new(rpc::channel(&Env::real(), &cluster.broker().address).unwrap())
}

#[tokio::test]
async fn a_commit_counts_until_the_partition_is_given_up_and_a_rebalance_ends_when_the_awaited_member_leaves() {
    let (cluster, _client) = start(2, 20, 20).await;
    let mut first = Bare::join(&stub(&cluster)).await;
    assert_eq!(first.assignment().await.partitions.len(), 2);
    let mut second = Bare::join(&stub(&cluster)).await;
    let halved = first.assignment().await;
    assert_eq!((halved.partitions[0].partition, second.assignment().await.partitions.len()), (0, 0));
    assert_eq!([first.commit(1, 1).await, second.commit(1, 1).await], [None, Some("member_lost".to_owned())]);
    first.send(Request::Accept(v1::Accept { assignment: halved.number }));
    assert_eq!(
        second.assignment().await.partitions,
        [v1::PartitionOffset { topic: "t".to_owned(), partition: 1, offset: 1 }]
    );
    assert_eq!(first.commit(1, 1).await.as_deref(), Some("member_lost"));

    second.send(Request::Leave(v1::Leave {}));
    assert_eq!(first.assignment().await.partitions.len(), 2);
    let mut third = Bare::join(&stub(&cluster)).await;
    assert_eq!((first.assignment().await.partitions.len(), third.assignment().await.partitions.len()), (1, 0));
    // The timeouts are minutes long, so nothing but this can end the rebalance.
    first.send(Request::Leave(v1::Leave {}));
    assert_eq!(third.assignment().await.partitions.len(), 2);
}

#[tokio::test]
async fn a_member_that_polls_cannot_commit_what_it_was_not_sent() {
    let (cluster, client) = start(1, 1, 1).await;
    let mut member = Bare::join(&stub(&cluster)).await;
    member.assignment().await;
    member.send(Request::Poll(v1::Poll {}));
    assert!(matches!(member.1.message().await.unwrap().unwrap().event, Some(Event::Messages(_))));
    assert_eq!([member.commit(0, 2).await, member.commit(0, 1).await], [Some("offset_out_of_range".to_owned()), None]);
    assert_eq!(committed(&client).await, 1);
}

#[tokio::test]
async fn a_thousand_members_that_join_at_once_settle_and_can_be_described_meanwhile() {
    let (cluster, client) = start(300, 0, 1).await;
    let (stub, shares) = (stub(&cluster), Arc::new(Mutex::new(BTreeMap::new())));
    let member = |_| {
        let (stub, shares) = (stub.clone(), shares.clone());
        tidelog_env::spawn(async move {
            let mut member = Bare::join(&stub).await;
            loop {
                let assignment = member.assignment().await;
                shares.lock().unwrap().insert(assignment.member_id, assignment.partitions.len());
                member.send(Request::Accept(v1::Accept { assignment: assignment.number }));
            }
        })
    };
    let _first = member(0);
    until(async || shares.lock().unwrap().len() == 1).await;
    let _others: Vec<_> = (1..1_000).map(member).collect();
    until(async || {
        let group = client.group("g").await.unwrap();
        let busy = shares.lock().unwrap().values().filter(|share| **share == 1).count();
        (group.members.len(), group.rebalancing, busy) == (1_000, false, 300)
    })
    .await;
}
