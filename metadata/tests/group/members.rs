//! Forming a group, restarting it and replacing its members.

use tidelog_metadata::NodeRole::Bookie;
use tidelog_metadata::{Command, MetadataClient, MetadataConfig, Outcome, Report, RunError, StoreError};
use tidelog_proto::{Error, ErrorCode, Release};

use crate::harness::{Group, catalog_where, create, decide, eventually, leader, register, registration};

/// Makes enough entries and changes for a snapshot and a purge, and leaves a catalog of several pieces.
async fn outgrow_the_log(client: &MetadataClient) {
    for number in 0..70 {
        decide(client, create(&format!("small-{number}"), 1)).await.unwrap();
    }
    for name in ["a", "b", "c", "d"] {
        decide(client, create(name, 10_000)).await.unwrap();
        if name < "c" {
            let topic = client.catalog().topic_named(name).unwrap().id;
            decide(client, Command::erase(topic)).await.unwrap();
        }
    }
    let topic = client.catalog().topic_named("c").unwrap().id;
    decide(client, Command::erase(topic)).await.unwrap();
    decide(client, create("e", 10_000)).await.unwrap();
}

async fn replace(client: &MetadataClient, old_id: u64, new_id: u64, address: &str) -> Result<(), Error> {
    Ok(client.replace_member(old_id, new_id, address).await?)
}

#[tokio::test]
async fn a_single_node_comes_back_on_another_address_with_its_snapshot_and_log() {
    let (mut group, client) = Group::formed(1).await;
    let _bookie = register(&client, 100, Bookie).await;
    outgrow_the_log(&client).await;
    eventually(async || (group.metric(1, "purged_index").await > 0).then_some(())).await;
    decide(&client, create("after-the-snapshot", 1)).await.unwrap();
    let before = client.catalog();

    group.crash(1).await;
    group.bind(1).await;
    group.start(1);
    let client = group.client().await;
    let after = client.catalog();
    assert_eq!(after.counters(), before.counters());
    assert!(after.topics().eq(before.topics()) && after.partitions().eq(before.partitions()));
    assert_eq!(client.members(), group.peers);
}

#[tokio::test]
async fn a_member_that_missed_the_purged_log_catches_up_from_a_snapshot() {
    let (mut group, client) = Group::formed(3).await;
    let _bookie = register(&client, 100, Bookie).await;
    let lagging = leader(&client).await % 3 + 1;
    group.crash(lagging).await;
    let missed = group.metric(leader(&client).await, "log_index").await + 1;
    outgrow_the_log(&client).await;
    eventually(async || (group.metric(leader(&client).await, "purged_index").await > missed).then_some(())).await;

    group.start(lagging);
    eventually(async || (group.metric(lagging, "partitions").await == 20_070).then_some(())).await;
    group.stop(lagging).await;
    group.start(lagging);
    eventually(async || (group.metric(lagging, "partitions").await == 20_070).then_some(())).await;
}

#[tokio::test]
async fn a_group_forms_in_any_order_and_survives_the_crash_of_all() {
    let mut group = Group::plan(3).await;
    for id in [3, 1, 2] {
        group.start(id);
        assert_eq!(group.metric(3, "topics").await, 0);
    }
    let client = group.client().await;
    let _bookie = register(&client, 100, Bookie).await;
    decide(&client, create("orders", 2)).await.unwrap();

    for id in 1..=3 {
        group.crash(id).await;
    }
    (1..=3).for_each(|id| group.start(id));
    assert!(group.client().await.catalog().topic_named("orders").is_some());
    decide(&group.client().await, create("later", 1)).await.unwrap();
    catalog_where(&client, |catalog| catalog.topic_named("later").is_some()).await;
}

#[tokio::test]
async fn a_leader_that_stops_has_a_successor_before_it_returns() {
    let (mut group, client) = Group::formed(3).await;
    let all_up = async || client.status().await.ok().filter(|status| status.members.iter().all(|member| member.up));
    eventually(all_up).await;
    let stopping = leader(&client).await;
    let term = group.metric(stopping, "term").await;
    group.stop(stopping).await;
    assert!(group.metric(stopping % 3 + 1, "term").await > term);
}

#[tokio::test]
async fn a_wiped_node_never_votes_and_can_replace_its_former_self() {
    // The founder, and one that is not.
    for id in [1, 3] {
        let (mut group, client) = Group::formed(3).await;
        let _bookie = register(&client, 100, Bookie).await;
        group.wipe(id).await;
        group.start(id);
        let refused = group.ended(id).await.unwrap_err();
        assert!(matches!(refused, RunError::NotAMember { .. }) && refused.to_string().contains("replace-metadata"));

        group.start_with(id, MetadataConfig { join: true, ..group.config(id) });
        replace(&client, id, id, &group.peers[&id]).await.unwrap();
        group.crash(2).await;
        assert_eq!(decide(&client, create("needs-its-vote", 1)).await, Ok(Outcome::Done));
    }
}

#[tokio::test]
async fn the_leader_is_replaced_online_and_a_repeat_changes_nothing() {
    for size in [1, 3] {
        let (mut group, client) = Group::formed(size).await;
        let _bookie = register(&client, 100, Bookie).await;
        let old = leader(&client).await;
        group.peers.remove(&old);
        group.bind(9).await;
        group.start_with(9, MetadataConfig { join: true, ..group.config(9) });

        for _ in 0..2 {
            replace(&client, old, 9, &group.peers[&9]).await.unwrap();
        }
        group.stop(old).await;
        assert_eq!(decide(&client, create("orders", 1)).await, Ok(Outcome::Done));
        let members = eventually(async || client.status().await.ok()).await.members;
        assert!(members.iter().map(|member| &member.id).eq(group.peers.keys()), "{members:?}");
        assert!(members.iter().all(|member| member.voter));
    }
}

#[tokio::test]
async fn a_replacement_that_does_not_fit_is_refused() {
    let (mut group, client) = Group::formed(3).await;
    let peers = group.peers.clone();
    group.peers.remove(&3);
    group.bind(9).await;
    group.start_with(9, MetadataConfig { join: true, ..group.config(9) });
    let (stranger, _) = Group::formed(1).await;

    for (old, new, address, code) in [
        (7, 9, group.peers[&9].as_str(), ErrorCode::NotFound),
        (3, 8, &group.peers[&9], ErrorCode::Conflict),
        (3, 2, &peers[&2], ErrorCode::Conflict),
        (3, 1, &stranger.peers[&1], ErrorCode::Conflict),
        (3, 9, "no-port", ErrorCode::InvalidArgument),
    ] {
        assert_eq!(replace(&client, old, new, address).await.unwrap_err().code, code, "{old} {new} {address}");
    }
    assert_eq!(client.members(), peers);
}

#[tokio::test]
async fn a_node_with_a_damaged_log_does_not_start() {
    let (mut group, _) = Group::formed(1).await;
    group.stop(1).await;
    let log = std::fs::File::options().write(true).open(group.dir(1).join("log")).unwrap();
    log.set_len(3 * 4096).unwrap();
    group.start(1);
    assert!(matches!(group.ended(1).await, Err(RunError::Store(StoreError::Damaged { .. }))));
}

#[tokio::test]
async fn settings_that_do_not_fit_the_group_or_the_directory_are_refused() {
    let (mut group, _) = Group::formed(3).await;
    group.stop(1).await;
    let good = group.config(1);
    let only = |ids: &[u64]| ids.iter().map(|id| (*id, good.peers[id].clone())).collect();
    let shared = (1..=3).map(|id| (id, good.peers[&1].clone())).collect();
    for (config, expected) in [
        (MetadataConfig { peers: only(&[1, 2]), ..good.clone() }, "1, 3 or 5"),
        (MetadataConfig { id: 4, ..good.clone() }, "must list this node"),
        (MetadataConfig { peers: shared, ..good.clone() }, "twice"),
        (MetadataConfig { peers: only(&[1]), ..good.clone() }, "formed with 3"),
        (MetadataConfig { id: 2, ..good.clone() }, "belongs to metadata node 1"),
    ] {
        group.start_with(1, config);
        let refused = group.ended(1).await.unwrap_err().to_string();
        assert!(refused.contains(expected), "{refused}");
    }
}

#[tokio::test]
async fn the_format_rises_once_every_node_reads_it_and_an_older_node_is_then_refused() {
    let (mut group, client) = Group::formed(3).await;
    let next = Release { version: "next".to_owned(), format: Release::FORMAT + 1 };
    let old_bookie = register(&client, 1, Bookie).await;
    for id in 1..=3 {
        group.stop(id).await;
        group.start_with(id, MetadataConfig { release: next.clone(), ..group.config(id) });
        group.ready(id).await;
        let upgraded =
            async || Some(client.status().await.ok()?.members.iter().filter(|it| it.version == "next").count());
        eventually(async || upgraded().await.filter(|count| *count as u64 == id)).await;
        decide(&client, create(&format!("side-by-side-{id}"), 1)).await.unwrap();
    }
    decide(&client, Command::RaiseFormat { format: Release::FORMAT + 1 }).await.unwrap();
    assert_eq!(client.catalog().format(), Release::FORMAT);

    drop(old_bookie);
    let report = tokio::sync::watch::channel(Report::default()).1;
    let upgraded = tidelog_metadata::Registration { release: next, ..registration(1, Bookie) };
    let _new_bookie = client.register(upgraded, report).unwrap();
    catalog_where(&client, |catalog| catalog.format() == Release::FORMAT + 1).await;
    group.stop(3).await;
    group.start(3);
    let refusal = group.ended(3).await.unwrap_err().to_string();
    assert!(refusal.contains(&format!("data format {}", Release::FORMAT + 1)), "{refusal}");
}

#[tokio::test]
async fn a_new_cluster_begins_at_the_newest_format_that_its_founders_read() {
    let (_group, client) = Group::formed(1).await;
    assert_eq!((client.catalog().version(), client.catalog().format()), (1, Release::FORMAT));

    let mut mixed = Group::plan(3).await;
    (1..=2).for_each(|id| mixed.start(id));
    let first = Release { version: "first".to_owned(), format: 1 };
    mixed.start_with(3, MetadataConfig { release: first, ..mixed.config(3) });
    mixed.ready(3).await;
    assert_eq!(mixed.client().await.catalog().format(), 1);
}

#[tokio::test]
async fn a_client_that_waits_for_a_leader_keeps_its_connection() {
    let mut group = Group::plan(3).await;
    group.start(1);
    let (address, wait) = ([group.peers[&1].clone()], std::time::Duration::from_millis(900));
    assert!(tokio::time::timeout(wait, MetadataClient::connect(&group.env, &address)).await.is_err());
    assert!(group.connections(1) <= 1);
}
