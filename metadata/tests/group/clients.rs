//! What brokers and bookies can count on.

use futures::future::join_all;
use tidelog_metadata::NodeRole::{Bookie, Broker};
use tidelog_metadata::{Command, MetadataClient, MetadataError, Outcome, Refusal, Report};
use tidelog_proto::wire::metadata::v1 as pb;
use tidelog_proto::{Error, ErrorCode, LogKind, NodeId, TopicSettings};
use tokio::sync::watch;

use crate::harness::{Group, catalog_where, create, decide, eventually, in_time, leader, register, registration};

#[tokio::test]
async fn a_command_shows_in_the_callers_catalog_at_once_and_in_every_other_after_a_sync() {
    for size in [1, 3, 5] {
        let (group, client) = Group::formed(size).await;
        let one_address = [group.peers[&size].clone()];
        let other = in_time(MetadataClient::connect(&group.env, &one_address)).await.unwrap();
        assert_eq!(other.members(), group.peers);
        let _bookie = register(&client, 100, Bookie).await;

        assert_eq!(decide(&client, create("orders", 3)).await, Ok(Outcome::Done));
        assert_eq!(client.catalog().topic_named("orders").unwrap().partitions.len(), 3);
        assert!(eventually(async || other.sync().await.ok()).await.topic_named("orders").is_some());
    }
}

#[tokio::test]
async fn concurrent_commands_share_proposals_and_each_gets_its_own_verdict() {
    let (group, client) = Group::formed(1).await;
    let _bookie = register(&client, 100, Bookie).await;
    let command = |number: u32| match number % 3 {
        0 => create(&format!("bad name {number}"), 1),
        1 => Command::CreateTopic {
            name: "t".into(),
            settings: TopicSettings { replicas: 2, ..Default::default() },
            token: 1,
            kafka: Default::default(),
        },
        _ => create(&format!("topic-{number}"), 1),
    };
    let verdicts = join_all((0..300).map(|number| decide(&client, command(number)))).await;
    for (number, verdict) in verdicts.into_iter().enumerate() {
        let expected = [Err(ErrorCode::InvalidArgument), Err(ErrorCode::InvalidArgument), Ok(Outcome::Done)];
        assert_eq!(verdict.map_err(|error| Error::from(error).code), expected[number % 3]);
    }
    assert_eq!(group.metric(1, "topics").await, 100);
    assert!(group.metric(1, "proposals_total").await < 30);
}

#[tokio::test]
async fn a_dropped_broker_loses_its_partitions_in_the_proposal_that_marks_it_down() {
    let (_group, client) = Group::formed(3).await;
    let _bookie = register(&client, 100, Bookie).await;
    let (first, _second) = (register(&client, 1, Broker).await, register(&client, 2, Broker).await);
    decide(&client, create("orders", 8)).await.unwrap();
    let owned = client.catalog().partitions().find(|partition| partition.owner == Some(NodeId(1))).unwrap().clone();

    drop(first);
    let catalog = catalog_where(&client, |catalog| !catalog.node(NodeId(1)).unwrap().up).await;
    assert!(catalog.partitions().all(|partition| partition.owner != Some(NodeId(1))));
    let id = owned.next_segment(LogKind::Messages);
    let late = Command::OpenSegment { id, epoch: owned.epoch, ensemble: vec![NodeId(100)] };
    assert_eq!(decide(&client, late).await, Err(Refusal::Deposed.into()));
}

#[tokio::test]
async fn a_silent_node_is_down_although_its_stream_is_open() {
    let (group, client) = Group::formed(1).await;
    let channel = tidelog_env::rpc::channel(&group.env, &group.peers[&1]).unwrap();
    let first = pb::HeartbeatRequest { registration: Some(registration(1, Broker).into()), ..Default::default() };
    let then_silence = futures::StreamExt::chain(futures::stream::iter([first]), futures::stream::pending());
    let _open = pb::metadata_client::MetadataClient::new(channel).heartbeat(then_silence).await.unwrap();
    catalog_where(&client, |catalog| catalog.node(NodeId(1)).is_some_and(|broker| !broker.up)).await;
}

#[tokio::test]
async fn reports_reach_the_status_and_only_what_matters_reaches_the_catalog() {
    let (_group, client) = Group::formed(1).await;
    let (report, reports) = watch::channel(Report { writable: true, free_bytes: 100 << 30, ..Report::default() });
    let _bookie = client.register(registration(100, Bookie), reports).unwrap();
    catalog_where(&client, |catalog| catalog.node(NodeId(100)).is_some()).await;

    report.send_modify(|report| (report.free_bytes, report.missing_copies) = (95 << 30, 7));
    eventually(async || {
        client.status().await.ok()?.reports.get(&NodeId(100)).copied().filter(|r| r.missing_copies == 7)
    })
    .await;
    report.send_modify(|report| report.writable = false);
    let catalog = catalog_where(&client, |catalog| !catalog.node(NodeId(100)).unwrap().writable).await;
    assert_eq!(catalog.node(NodeId(100)).unwrap().free_bytes, 100 << 30);
}

#[tokio::test]
async fn commands_watches_and_heartbeats_carry_on_after_the_leader_is_lost() {
    let (mut group, client) = Group::formed(3).await;
    let watcher = group.client().await;
    let _bookie = register(&client, 100, Bookie).await;
    decide(&client, create("before", 1)).await.unwrap();

    let lost = leader(&client).await;
    group.crash(lost).await;
    assert_eq!(decide(&client, create("after", 1)).await, Ok(Outcome::Done));
    let catalog = catalog_where(&watcher, |catalog| catalog.topic_named("after").is_some()).await;
    assert!(catalog.topic_named("before").is_some());
    let status = eventually(async || client.status().await.ok().filter(|status| !status.reports.is_empty())).await;
    let member = status.members.iter().find(|member| member.id == lost).unwrap();
    assert_eq!((member.leader, member.up, member.voter), (false, false, true));
}

#[tokio::test]
async fn without_a_majority_nothing_is_answered_and_the_catalog_stays() {
    let (mut group, client) = Group::formed(3).await;
    let _bookie = register(&client, 100, Bookie).await;
    decide(&client, create("orders", 1)).await.unwrap();
    let survivor = leader(&client).await;
    let others: Vec<_> = (1..=3).filter(|id| *id != survivor).collect();
    for id in &others {
        group.crash(*id).await;
    }

    // The command would change nothing, and still a leader that may have been replaced must not say so.
    let (repeat, read, status) = tokio::join!(client.propose(create("orders", 1)), client.sync(), client.status());
    assert!(matches!(repeat, Err(MetadataError::Unavailable(_) | MetadataError::OutcomeUnknown(_))), "{repeat:?}");
    assert!(matches!(read, Err(MetadataError::Unavailable(_))), "{read:?}");
    assert!(matches!(status, Err(MetadataError::Unavailable(_))), "{status:?}");
    assert!(client.catalog().topic_named("orders").is_some());

    group.start(others[0]);
    assert_eq!(decide(&client, create("later", 1)).await, Ok(Outcome::Done));
}

#[tokio::test]
async fn a_request_from_another_cluster_is_refused() {
    let (group, client) = Group::formed(1).await;
    let channel = tidelog_env::rpc::channel(&group.env, &group.peers[&1]).unwrap();
    let request = pb::ProposeRequest { cluster: client.catalog().counters().cluster.0 ^ 1, commands: Vec::new() };
    let refused = pb::metadata_client::MetadataClient::new(channel).propose(request).await.unwrap_err();
    assert_eq!(Error::from_write(&refused).code, ErrorCode::Conflict);
}

#[tokio::test]
async fn bad_addresses_are_refused_at_once() {
    for addresses in [vec![], vec!["127.0.0.1:1".to_owned(), "no-port".to_owned()]] {
        assert!(MetadataClient::connect(&tidelog_env::Env::real(), &addresses).await.is_err());
    }
}

#[tokio::test]
async fn a_watch_resumes_with_a_difference_if_the_version_is_recent_and_else_from_nothing() {
    let (group, client) = Group::formed(1).await;
    let _bookie = register(&client, 100, Bookie).await;
    let first_piece = async |version| {
        let channel = tidelog_env::rpc::channel(&group.env, &group.peers[&1]).unwrap();
        let mut leader = pb::metadata_client::MetadataClient::new(channel);
        let watch = async || {
            leader
                .watch(pb::WatchRequest { cluster: 0, version, seen: None, as_bookie: false })
                .await
                .ok()?
                .into_inner()
                .message()
                .await
                .ok()?
        };
        eventually(watch).await
    };
    let old = client.catalog().version();
    for name in ["a", "b", "c"] {
        decide(&client, create(name, 10_000)).await.unwrap();
    }
    let recent = client.catalog().version();
    decide(&client, create("small", 1)).await.unwrap();

    let resumed = first_piece(recent).await;
    assert!(!resumed.from_nothing && resumed.changes.len() < 10 && resumed.version > Some(recent));
    let restarted = first_piece(old).await;
    assert!(restarted.from_nothing && restarted.version.is_none(), "a large catalog comes in pieces");
}

#[tokio::test]
async fn a_client_that_missed_too_much_gets_the_whole_catalog_without_what_was_deleted() {
    let (mut group, absent) = Group::formed(1).await;
    let _bookie = register(&absent, 100, Bookie).await;
    decide(&absent, create("deleted", 1)).await.unwrap();
    let topic = absent.catalog().topic_named("deleted").unwrap().id;

    // The node works at an address that the first client does not know, and then comes back.
    group.stop(1).await;
    let home = group.bind(1).await.unwrap();
    group.start(1);
    let present = group.client().await;
    decide(&present, Command::erase(topic)).await.unwrap();
    for name in ["a", "b", "c"] {
        decide(&present, create(name, 10_000)).await.unwrap();
    }
    group.stop(1).await;
    group.place(1, home);
    group.start(1);

    let catalog = catalog_where(&absent, |catalog| catalog.topic(topic).is_none()).await;
    assert!(catalog.topics().eq(present.catalog().topics()) && catalog.partitions().eq(present.catalog().partitions()));
}

#[tokio::test]
async fn dropped_nodes_and_clients_leave_no_task_behind() {
    let (mut group, client) = Group::formed(3).await;
    let bookie = register(&client, 100, Bookie).await;
    let stopping = leader(&client).await;
    group.stop(stopping).await;
    drop((group, client, bookie));
    let runtime = tokio::runtime::Handle::current().metrics();
    eventually(async || (runtime.num_alive_tasks() == 0).then_some(())).await;
}
