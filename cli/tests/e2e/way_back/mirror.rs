//! `tidelog mirror` between two Tidelogs. Kafka as the source is among the tests of that door.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tidelog_checker::Load;

use super::{everything, json_of, produce, receive, succeed};
use crate::harness::{Cluster, Process, Sandbox, Store, Traffic, request, run, run_with_input, wait_until};
use crate::steps::{cli, first_partition, number_lines, offload};

fn from(source: &Cluster, topics: &str) -> String {
    format!("--from {} --topics {topics}", source.servers().join(","))
}

fn ends(cluster: &Cluster, topic: &str) -> Vec<u64> {
    let reply = cluster.broker().get(&format!("/v1/topics/{topic}"));
    let partitions = if reply.status == 200 { reply.json(200)["partitions"].take() } else { json!([]) };
    partitions.as_array().unwrap().iter().map(|it| it["end"].as_u64().unwrap_or(0)).collect()
}

fn commits(cluster: &Cluster, group: &str) -> Vec<u64> {
    let reply = cluster.broker().get(&format!("/v1/groups/{group}"));
    let partitions = if reply.status == 200 { reply.json(200)["partitions"].take() } else { json!([]) };
    partitions.as_array().unwrap().iter().map(|it| it["committed"].as_u64().unwrap()).collect()
}

#[test]
fn a_standby_that_is_killed_under_load_takes_over_when_its_source_is_lost() {
    let (east, west) = (Cluster::start(1, 3, 2), Cluster::start(1, 3, 2));
    east.create_topic("orders", json!({"partitions": 3}));
    let traffic = Traffic::start(Load { burst: 20, ..Traffic::light(&east, "orders") });
    let mut group = Process::start(&mut cli(&east, "consume orders --group billing --json"));
    let (flags, metrics) = (from(&east, "*"), west.sandbox.address());
    let copied = || ends(&west, "orders").iter().sum::<u64>();
    let mirror = || Process::start(&mut cli(&west, &format!("mirror {flags} --metrics-listen {metrics}")));
    for round in 0..4 {
        let (_killed_when_dropped, before) = (mirror(), copied());
        wait_until("the copy to grow", || copied() > before + 300);
        if round == 1 {
            west.brokers[1].kill();
            succeed(&east, "topic grow orders --partitions 4");
        }
    }
    let _mirror = mirror();
    wait_until("the group to be copied", || commits(&west, "billing").iter().filter(|it| **it > 0).count() == 4);
    let page = request(&metrics, "GET", "/metrics", b"").unwrap();
    assert!(
        page.metric("tidelog_mirror_lag_offsets{topic=\"orders\"}").is_some()
            && page.metric("tidelog_mirror_copied_messages_total") > Some(0.0)
    );
    run_with_input(&mut cli(&west, "produce orders"), b"no\n")
        .failure(1, &["is a mirror of orders (id 1) in Tidelog", "cut over"]);
    run(&mut cli(&west, &format!("mirror cut-over {flags}")))
        .failure(1, &["\"billing\" still has members", "nothing has been cut over"]);

    east.nodes().for_each(|node| node.freeze());
    assert_eq!(succeed(&west, "mirror cut-over --source-is-lost --topics *").text(), "topic orders takes publishes\n");
    let (copy, copied_ends, copied_commits) =
        (everything(&west, "orders"), ends(&west, "orders"), commits(&west, "billing"));
    east.nodes().for_each(|node| node.thaw());
    traffic.wait_for_progress();
    traffic.finish().unwrap();

    // The copy is a prefix of what the checker has approved, and the source's return adds nothing to it.
    let place = |it: &Value| (it["partition"].as_u64().unwrap() as usize, it["offset"].as_u64().unwrap());
    let before = |limits: &[u64], all: Vec<Value>| {
        Vec::from_iter(all.into_iter().filter(|it| place(it).1 < limits[place(it).0]))
    };
    assert!(copy == before(&copied_ends, everything(&east, "orders")) && copy == everything(&west, "orders"));
    let places = |lines: &str| {
        BTreeSet::from_iter(lines.lines().filter_map(|line| Some(place(&serde_json::from_str(line).ok()?))))
    };
    let (read, rest) =
        (places(&group.stdout()), places(succeed(&west, "consume orders --group billing --until-end --json").text()));
    let (earlier, later): (BTreeSet<_>, _) =
        copy.iter().map(place).partition(|(partition, offset)| *offset < copied_commits[*partition]);
    assert!(earlier.is_subset(&read) && rest == later && group.is_running());
    produce(&west, "orders", "yes\n");
}

#[test]
fn a_cut_over_leaves_both_sides_alike_whatever_gaps_the_source_has() {
    let sandbox = Sandbox::new();
    let store = Store::folder(&sandbox);
    let start = || Cluster::plan_dev().with_store(store.url()).started();
    let (lost, west) = (start(), Cluster::dev());
    lost.create_topic("shop.prices", json!({"compact": true, "tombstone_grace": "3d"}));
    let prices = (0..200).map(|it| json!({"item": if it % 3 == 0 { it } else { 1 }, "price": it}).to_string() + "\n");
    produce(&lost, "shop.prices --format jsonl --key-field item", &String::from_iter(prices));
    produce(&lost, "shop.orders", &number_lines(0..10));
    ["shop.prices", "shop.orders"].into_iter().for_each(|topic| offload(&lost, topic));
    wait_until("the compaction", || everything(&lost, "shop.prices").len() == 68);
    lost.kill_all();
    succeed(&lost, &format!("cluster recover --store {}", store.url()));
    let east = start();
    let urgent = json!({"body": "urgent", "id": "order-7", "priority": 5, "headers": {"type": "paid"}});
    east.broker()
        .post("/v1/transactions", json!({"publish": [{"topic": "shop.orders", "messages": [urgent]}]}))
        .json(200);
    succeed(&east, "consume shop.orders --group billing --count 4");
    produce(&east, "other", "left out\n");

    let flags = from(&east, "shop.*");
    let status = || json_of(&west, &format!("mirror status {flags}"))["topics"].take();
    assert_eq!((&status()[0]["state"], status().as_array().unwrap().len()), (&json!("not_begun"), 2));
    let mut mirror = Process::start(&mut cli(&west, &format!("mirror {flags}")));
    wait_until("the copies to catch up", || status().as_array().unwrap().iter().all(|it| it["lag"] == 0));
    succeed(&west, "subscription create shop.orders mail");
    let done = json_of(&west, &format!("mirror cut-over {flags}"));
    assert_eq!(done, json!({"topics": ["shop.orders", "shop.prices"], "groups": ["billing"], "groups_left_alone": []}));
    mirror.wait().success();

    west.kill_all();
    west.start_all();
    for topic in ["shop.orders", "shop.prices"] {
        let facts = |cluster| {
            let described = json_of(cluster, &format!("topic describe {topic}"));
            (
                everything(cluster, topic),
                ends(cluster, topic),
                ["messages", "compact", "tombstone_grace"].map(|it| described[it].clone()),
            )
        };
        assert_eq!(facts(&west), facts(&east));
    }
    assert_eq!(
        succeed(&west, "consume shop.orders --group billing --until-end").text(),
        number_lines(4..10) + "urgent\n"
    );
    assert_eq!(receive(&west, "shop.orders/mail", 100).0.join("\n") + "\n", format!("urgent\n{}", number_lines(0..10)));
    let again = west.broker().post("/v1/topics/shop.orders/messages", json!({"body": "urgent", "id": "order-7"}));
    assert_eq!(again.json(201)["duplicate"], true);
}

#[test]
fn a_mirror_never_mixes_its_source_with_anything_else() {
    let (east, west) = (Cluster::dev(), Cluster::dev());
    let mirror = |flags: String| run(&mut cli(&west, &format!("mirror {flags}")));
    produce(&east, "orders", "east\n");
    produce(&west, "orders", "west\n");
    mirror(from(&east, "orders")).failure(1, &["topic \"orders\" has had messages of its own"]);
    mirror(from(&east, "order")).failure(1, &["the source has no topic \"order\""]);
    mirror(from(&west, "orders")).failure(1, &["the source is the cluster that is copied to"]);
    mirror("--topics orders".to_owned()).failure(2, &["--from or --from-kafka"]);
    mirror(format!("--topics orders --from-kafka {}", east.broker().address)).failure(1, &["the source", "is a Kafka"]);

    let flags = format!("{} --prefix east.", from(&east, "orders"));
    let mut running = Process::start(&mut cli(&west, &format!("mirror {flags}")));
    wait_until("the copy", || ends(&west, "east.orders") == [1]);
    succeed(&east, "topic delete orders");
    produce(&east, "orders", "other\nmessages\n");
    running.wait_for_stderr("has been copied from orders (id 1)");
    assert_eq!(json_of(&west, &format!("mirror status {flags}"))["topics"][0]["state"], "other_source");
    assert_eq!(succeed(&west, "consume east.orders --until-end").text(), "east\n");
}

#[test]
fn keys_keep_their_order_in_the_copy_of_a_topic_that_has_grown() {
    let (east, west) = (Cluster::dev(), Cluster::dev());
    for (round, partitions) in (0..).zip([2, 5, 6]) {
        produce(&east, "orders --key d", &number_lines(round * 300..(round + 1) * 300));
        succeed(&east, &format!("topic grow orders --partitions {partitions}"));
    }
    produce(&east, "orders --key d", "900\n");
    succeed(&west, "topic create wide.orders --partitions 6");
    let cut_over =
        |prefix: &str| run(&mut cli(&west, format!("mirror cut-over {} {prefix}", from(&east, "orders")).trim_end()));
    cut_over("--prefix wide.").failure(1, &["keys would lose their order"]);
    cut_over("").success();
    assert_eq!(succeed(&west, "consume orders --group billing --until-end").text(), number_lines(0..901));
    succeed(&west, "subscription create orders mail --mode fifo");
    assert_eq!(succeed(&west, "work orders mail --count 4 -- cat").text(), "0123");
}

#[test]
fn a_cut_over_leaves_no_delayed_message_and_no_copy_behind() {
    let (east, west) = (Cluster::dev(), Cluster::dev());
    let mirror = |action: &str| run(&mut cli(&west, &format!("mirror {action} {}", from(&east, "job*"))));
    east.create_topic("jobs", json!({"drop_settled": true, "segment_age": "1s"}));
    succeed(&east, "subscription create jobs mail");
    east.broker()
        .post("/v1/topics/jobs/messages", json!([{"body": "later", "delay": "1h"}, {"body": "now"}]))
        .json(201);
    succeed(&east, "work jobs mail --count 1 -- cat");
    wait_until("the message to be set aside", || first_partition(&east, "jobs")["start"] == 2);
    mirror("cut-over").failure(1, &["keeps delayed messages from offset 0"]);

    succeed(&east, "topic delete jobs");
    assert!(mirror("status").success().text().contains("mirror of a deleted topic"));
    mirror("cut-over").failure(1, &["\"jobs\"", "--source-is-lost"]);
}
