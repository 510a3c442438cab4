//! Transactions through REST, the Rust client and the command line, as `docs/transactions.md` describes them.

use std::time::Duration;

use serde_json::{Value, json};
use tidelog_client::{Actions, Client, ErrorCode, Message, Transactor, TransactorOptions};
use tidelog_proto::Offset;
use tokio::runtime::Runtime;

use crate::harness::{Cluster, Reply, run, wait_until};
use crate::steps::{cli, first_partition, offload, retried};
use crate::subscriptions::{Rest, bodies, publish, receipts};

fn with_topics(cluster: Cluster) -> Cluster {
    ["t", "u"].iter().for_each(|topic| cluster.create_topic(topic, json!({"partitions": 1})));
    cluster
}

fn connect(runtime: &Runtime, cluster: &Cluster) -> Client {
    runtime.block_on(Client::connect(cluster.servers())).unwrap()
}

async fn named(client: &Client, name: &str) -> Transactor {
    client.transactor(TransactorOptions::default().name(name).timeout(Duration::from_secs(600))).await.unwrap()
}

/// The bodies that a reader gets from `offset` on.
#[track_caller]
fn read(cluster: &Cluster, topic: &str, offset: u64) -> Vec<String> {
    let path = format!("/v1/topics/{topic}/partitions/0/messages?offset={offset}");
    let fetched = retried(|| cluster.broker().get(&path)).json(200);
    bodies(fetched["messages"].as_array().unwrap()).into_iter().map(str::to_owned).collect()
}

#[track_caller]
fn wait_to_read(cluster: &Cluster, topic: &str, expected: &[&str]) {
    wait_until(&format!("{expected:?} in {topic}"), || read(cluster, topic, 0).len() >= expected.len());
    assert_eq!(read(cluster, topic, 0), expected);
}

fn listed(cluster: &Cluster) -> Value {
    retried(|| cluster.broker().get("/v1/transactions")).json(200)["transactions"].take()
}

fn code(reply: Reply, status: u16) -> Value {
    reply.json(status)["error"]["code"].take()
}

#[test]
fn one_request_publishes_acks_and_commits_all_or_nothing() {
    let cluster = with_topics(Cluster::start(1, 3, 2));
    let queue = Rest::create(&cluster, "s", json!({"visibility_timeout": "10m"}));
    publish(&cluster, json!({"body": "order"}));
    let job = queue.next();
    let transact = |second_topic: &str| {
        let request = json!({
            "publish": [{"topic": "u", "messages": [{"body": "bill"}]}, {"topic": second_topic, "messages": {"body": "mail"}}],
            "ack": [{"topic": "t", "subscription": "s", "receipts": receipts([&job])}],
            "commit": [{"group": "audit", "offsets": [{"topic": "t", "partition": 0, "offset": 1}]}],
        });
        retried(|| cluster.broker().post("/v1/transactions", &request))
    };

    assert_eq!(code(transact("missing"), 404), "topic_not_found");
    assert_eq!((&queue.describe()["in_flight"], &first_partition(&cluster, "u")["end"]), (&json!(1), &json!(0)));
    assert_eq!(transact("u").json(200)["published"].as_array().unwrap().len(), 2);
    wait_to_read(&cluster, "u", &["bill", "mail"]);
    queue.wait_for_count("acked", 1);
    wait_until("the offset", || cluster.broker().get("/v1/topics/t/partitions/0/offsets/audit").status == 200);

    assert_eq!(code(transact("u"), 409), "stale_receipt");
    cluster.broker().post("/v1/topics/u/messages", json!({"body": "last"})).json(201);
    wait_to_read(&cluster, "u", &["bill", "mail", "last"]);
}

#[test]
fn an_open_transaction_is_seen_holding_its_partition_back_and_an_operator_aborts_it() {
    let (cluster, runtime) = (with_topics(Cluster::dev()), Runtime::new().unwrap());
    let (client, queue) = (connect(&runtime, &cluster), Rest::create(&cluster, "s", json!({})));
    let explain = |offset| {
        cluster.broker().get(&format!("/v1/topics/t/subscriptions/s/partitions/0/messages/{offset}")).json(200)
    };
    let mut transactor = runtime.block_on(named(&client, "checkout"));
    let mut transaction = runtime.block_on(transactor.begin()).unwrap();
    runtime.block_on(transaction.publish("t", [Message::new("open")])).unwrap();
    publish(&cluster, json!({"body": "plain"}));

    assert_eq!((read(&cluster, "t", 0), queue.receive(10)), (vec![], vec![]));
    let id = listed(&cluster)[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(first_partition(&cluster, "t")["holdup"]["transaction"], id);
    assert_eq!((&explain(1)["state"], &explain(1)["transaction"]), (&json!("waits_for_transaction"), &json!(id)));
    for command in ["transaction list --topic t", "topic describe t"] {
        assert!(run(&mut cli(&cluster, command)).success().text().contains(&id), "{command}");
    }
    assert!(!run(&mut cli(&cluster, "transaction list --topic u")).success().text().contains(&id));
    let is_one = |line: &str| line.starts_with("tidelog_broker_open_transactions") && line.ends_with(" 1.0");
    wait_until("the metric", || cluster.broker().get("/metrics").text.lines().any(is_one));

    run(&mut cli(&cluster, &format!("transaction abort {id}"))).success();
    assert_eq!(runtime.block_on(transaction.commit()).unwrap_err().code, ErrorCode::TransactionAborted);
    wait_to_read(&cluster, "t", &["plain"]);
    assert_eq!((&explain(0)["state"], &explain(2)["state"]), (&json!("aborted"), &json!("marker")));
    assert_eq!((&queue.describe()["backlog"], &queue.next()["body"]), (&json!(1), &json!("plain")));

    runtime.block_on(async {
        let mut next = transactor.begin().await.unwrap();
        next.publish("t", [Message::new("again")]).await.unwrap();
        next.commit().await.unwrap();
    });
    wait_to_read(&cluster, "t", &["plain", "again"]);
}

#[test]
fn a_fenced_and_an_expired_producer_are_each_told_so_and_leave_nothing() {
    let (cluster, runtime) = (with_topics(Cluster::dev()), Runtime::new().unwrap());
    let client = connect(&runtime, &cluster);
    let brief = TransactorOptions::default().timeout(Duration::from_secs(2));
    let (mut earlier, mut slow) =
        runtime.block_on(async { (named(&client, "checkout").await, client.transactor(brief).await.unwrap()) });
    runtime.block_on(async {
        let mut zombie = earlier.begin().await.unwrap();
        zombie.publish("t", [Message::new("fenced")]).await.unwrap();
        named(&client, "checkout").await;
        assert_eq!(zombie.publish("t", [Message::new("late")]).await.unwrap_err().code, ErrorCode::ProducerFenced);
        assert_eq!(zombie.commit().await.unwrap_err().code, ErrorCode::ProducerFenced);
    });

    let mut expiring = runtime.block_on(slow.begin()).unwrap();
    runtime.block_on(expiring.publish("t", [Message::new("expired")])).unwrap();
    publish(&cluster, json!({"body": "plain"}));
    wait_to_read(&cluster, "t", &["plain"]);
    assert_eq!(runtime.block_on(expiring.commit()).unwrap_err().code, ErrorCode::TransactionExpired);
}

#[test]
fn an_open_transaction_outlives_every_node_and_an_aborted_one_stays_hidden_in_the_bucket() {
    let (cluster, runtime) = (with_topics(Cluster::dev()), Runtime::new().unwrap());
    let client = connect(&runtime, &cluster);
    let mut transactor = runtime.block_on(named(&client, "checkout"));
    let both = |body| Actions::default().publish("t", [Message::new(body)]).publish("u", [Message::new(body)]);
    let transaction = runtime.block_on(async {
        let mut aborted = transactor.begin().await.unwrap();
        aborted.step(both("aborted")).await.unwrap();
        aborted.abort().await.unwrap();
        let mut open = transactor.begin().await.unwrap();
        open.step(both("committed").commit_offset("audit", "t", 0, Offset(0))).await.unwrap();
        open
    });
    cluster.kill_all();
    cluster.start_all();
    assert_eq!((read(&cluster, "t", 0), &listed(&cluster)[0]["name"]), (vec![], &json!("checkout")));
    runtime.block_on(transaction.commit()).unwrap();
    ["t", "u"].iter().for_each(|topic| wait_to_read(&cluster, topic, &["committed"]));

    offload(&cluster, "t");
    cluster.kill_all();
    cluster.start_all();
    (0..3).for_each(|offset| assert_eq!(read(&cluster, "t", offset), ["committed"]));
    let late = Rest::create(&cluster, "s", json!({"from": "earliest"}));
    assert_eq!((&late.describe()["backlog"], &late.next()["body"]), (&json!(1), &json!("committed")));
}
