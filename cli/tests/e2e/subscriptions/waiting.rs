//! Messages that wait: how they are counted, and that they are in nobody's way.

use super::*;

#[test]
fn ready_counts_only_what_a_worker_can_get() {
    let cluster = with_topic(json!({}));
    let queue = Rest::create(&cluster, "s", json!({"mode": "fifo"}));
    publish(&cluster, ["k", "k", "k", "other"].map(|key| json!({"body": "", "key": key})).into_iter().collect());
    assert_eq!(queue.counts(["ready", "behind", "backlog"]), [2, 2, 4]);
    let next = cluster.broker().get(&format!("{}/peek?max=2", queue.path)).json(200);
    assert_eq!([&next["messages"][0]["key"], &next["messages"][1]["key"]], ["k", "other"]);
    let held = queue.receive(9);
    assert_eq!(queue.counts(["ready", "behind", "in_flight"]), [0, 2, 2]);
    queue.settle("ack", &held);
    let explained = cluster.broker().get(&format!("{}/partitions/0/messages/0", queue.path)).json(200);
    assert_eq!((&explained["state"], &explained["attempts"]), (&json!("settled"), &Value::Null));
}

#[test]
fn messages_that_were_nacked_for_long_hold_up_none_that_is_ready() {
    let cluster = with_topic(json!({"partitions": 200}));
    let queue = Rest::create(&cluster, "s", json!({}));
    publish(&cluster, (0..2_001).map(|number| json!({"body": number.to_string(), "partition": 0})).collect());
    for _ in 0..2 {
        let held = queue.receive(1_000);
        assert_eq!(held.len(), 1_000);
        queue.post("nack", json!({"receipts": receipts(&held), "delay": "1h"}), 204);
    }
    assert_eq!(bodies(&queue.receive(9)), ["2000"]);
}

#[test]
fn a_change_of_the_time_to_live_holds_for_messages_that_have_been_tried() {
    let cluster = with_topic(json!({}));
    let spared = Rest::create(&cluster, "s", json!({"ttl": "5s"}));
    let shortened = Rest::create(&cluster, "other", json!({}));
    publish(&cluster, json!({"body": "a"}));
    for queue in [&spared, &shortened] {
        queue.settle("release", [&queue.next()]);
    }
    spared.alter(json!({"ttl": "0s"}));
    shortened.alter(json!({"ttl": "6s"}));
    shortened.wait_for_count("expired", 1);
    assert_eq!(bodies(&spared.receive(9)), ["a"]);
}

#[test]
fn keys_that_wait_for_a_growth_are_not_gathered_again_while_nothing_is_settled() {
    let log = vec![("TIDELOG_LOG", "tidelog_broker_engine::queue::holdovers=debug".to_owned())];
    let cluster = Cluster::plan_dev().with_variables(log).started();
    cluster.create_topic("t", json!({}));
    let queue = Rest::create(&cluster, "s", json!({"mode": "fifo"}));
    let keyed = || (0..20).map(|key| json!({"key": key.to_string(), "body": ""})).collect();
    publish(&cluster, keyed());
    run(&mut cluster.cli(&["topic", "grow", "t", "--partitions", "4"])).success();
    publish(&cluster, keyed());

    let lines_with = |text| cluster.broker().process().stderr().matches(text).count();
    wait_until("a look that finds nothing new", || lines_with("is_outdated=false") > 0);
    let (gathered, looked) = (lines_with("is_outdated=true"), lines_with("is_outdated=false"));
    wait_until("three more", || lines_with("is_outdated=false") >= looked + 3);
    assert_eq!(lines_with("is_outdated=true"), gathered);
    queue.settle("ack", &queue.receive(99));
    queue.wait_for_count("ready", 20);
}
