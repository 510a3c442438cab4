//! kcat beside REST: the same messages, partitions and offsets, from every tier.

use bytes::Bytes;
use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use serde_json::{Value, json};
use tidelog_proto::batch::{Batch, Compression};

use super::wire::{Wire, fetching, text};
use super::{consume, kcat, messages, produce, python};
use crate::harness::{Cluster, Node, Process, run, tidelog, wait_until};
use crate::steps::{first_partition, grpcurl, number_lines, offload};

const CODECS: [&str; 5] = ["none", "gzip", "snappy", "lz4", "zstd"];

#[test]
fn each_codec_is_stored_as_it_came_and_read_the_same_by_rest_and_after_compaction() {
    let (cluster, body) = (Cluster::dev(), "paid ".repeat(200));
    for (codec, compression) in CODECS.into_iter().zip(Compression::ALL) {
        cluster.create_topic(codec, json!({"compact": true}));
        let flags = format!("-t {codec} -K : -H by=a -H by=b -X linger.ms=500 -X compression.codec={codec}");
        produce(&cluster, &flags, &format!("a:old\nb:{body}\na:new\n"));

        let read = messages(&cluster, codec, 0);
        let shown: Vec<_> = read.iter().map(|read| json!([read["key"], read["body"], read["headers"]])).collect();
        let headers = json!({"by": ["a", "b"]});
        assert_eq!(shown, [("a", "old"), ("b", &body), ("a", "new")].map(|(key, body)| json!([key, body, headers])));
        let natively = run(&mut cluster.cli(&["consume", codec, "--until-end"])).success();
        assert_eq!(natively.text(), format!("old\n{body}\nnew\n"));
        let fetched = Wire::to(cluster.broker()).call(11, &fetching(codec, &[0]));
        let records: Bytes = fetched.responses[0].partitions[0].records.clone().unwrap();
        assert_eq!(Batch::parse(records).unwrap().compression(), Ok(compression));
        offload(&cluster, codec);
    }
    for codec in CODECS {
        wait_until("the compaction", || messages(&cluster, codec, 0).len() == 2);
        let expected = format!("1,b,{body},by=a,by=b\n2,a,new,by=a,by=b\n");
        assert_eq!(consume(&cluster, &format!("-t {codec} -f %o,%k,%s,%h\\n")), expected);
    }
}

#[test]
fn a_full_queue_is_a_policy_to_kafka_and_no_unknown_error() {
    let cluster = Cluster::dev();
    produce(&cluster, "-t orders", "first\n");
    let full = json!({"max_length": 1, "overflow": "reject"});
    cluster.broker().put("/v1/topics/orders/subscriptions/s", full).json(201);
    let input = cluster.sandbox.write("input", "second\n");
    run(&mut kcat(&cluster, &format!("-P -t orders -l {input}"))).failure(1, &["Policy violation"]);
}

#[test]
fn kcat_reads_what_rest_has_published_and_both_put_a_key_in_one_partition() {
    let cluster = Cluster::start(1, 1, 2);
    cluster.create_topic("orders", json!({"partitions": 12, "replicas": 1}));
    let keys = || (0..60).map(|number| format!("order-{}", "7".repeat(number % 5) + &number.to_string()));
    let published: Vec<_> = keys().map(|key| json!({"key": key, "body": "rest"})).collect();
    let placed = cluster.broker().post("/v1/topics/orders/messages", json!(published)).json(201);
    let lines: String = keys().map(|key| format!("{key}:kcat\n")).collect();
    produce(&cluster, "-t orders -K : -X partitioner=murmur2_random", &lines);

    let mut expected: Vec<_> = (keys().zip(placed.as_array().unwrap()))
        .flat_map(|(key, placed)| ["kcat", "rest"].map(|door| format!("{key},{},{door}", placed["partition"])))
        .collect();
    let mut read: Vec<_> = consume(&cluster, "-t orders -f %k,%p,%s\\n").lines().map(str::to_owned).collect();
    expected.sort();
    read.sort();
    assert_eq!(read, expected);
}

#[test]
fn null_and_empty_and_repeated_headers_survive_between_kafka_and_grpc() {
    let cluster = Cluster::dev();
    let grpc = |method: &str, request: Value| -> Value {
        serde_json::from_str(grpcurl(&["-d", &request.to_string(), &cluster.broker().address, method]).text()).unwrap()
    };
    let headers = json!([{"name": "by", "value": "YQ=="}, {"name": "by", "value": ""}, {"name": "by"}]);
    let sent = json!([{"key": "aw==", "headers": headers}, {"body": "", "timestamp": "1970-01-01T00:00:01Z"}]);
    grpc("tidelog.v1.Messages/Publish", json!({"topic": "orders", "messages": sent}));
    assert_eq!(consume(&cluster, "-t orders -c 1 -f %K,%S,%h"), "1,-1,by=a,by=,by=NULL");
    assert_eq!(consume(&cluster, "-t orders -o 1 -f %K,%S,%T"), "-1,0,1000");

    produce(&cluster, "-t orders -K : -Z -H by=a -H by= -H by", "k:\n");
    let read = &grpc("tidelog.v1.Messages/Fetch", json!({"topic": "orders"}))["messages"][2];
    assert_eq!((&read["key"], read.get("body"), &read["headers"]), (&json!("aw=="), None, &headers));
}

#[test]
fn a_consumer_reaches_the_end_over_offsets_that_have_no_messages() {
    let cluster = Cluster::dev();
    cluster.create_topic("state", json!({"compact": true, "tombstone_grace": "0s"}));
    for (key, body) in [("a", json!("old")), ("b", json!("gone")), ("a", json!("new")), ("b", Value::Null)] {
        cluster.broker().post("/v1/topics/state/messages", json!({"key": key, "body": body})).json(201);
    }
    offload(&cluster, "state");
    wait_until("the compaction", || messages(&cluster, "state", 0).len() == 1);
    // `-e` ends kcat only once its position is the high watermark.
    assert_eq!(consume(&cluster, "-t state -f %o,%s\\n"), "2,new\n");
    assert_eq!(consume(&cluster, "-t state -o 3"), "");

    run(&mut kcat(&cluster, "-G billing -e -X auto.offset.reset=earliest state")).success();
    assert_eq!(cluster.broker().get("/v1/topics/state/partitions/0/offsets/billing").json(200)["committed"], 4);
    run(&mut python(&cluster, "with_aiokafka", "the_end_is_reached_over_a_gap")).success();
}

#[test]
fn deleted_records_stay_deleted_through_a_take_over_tiering_and_recovery_from_the_bucket() {
    let plan = Cluster::plan(1, 1, 1);
    let store = format!("file://{}", plan.sandbox.path("store"));
    std::fs::create_dir(plan.sandbox.path("store")).unwrap();
    let cluster = plan.with_store(&store).started();
    cluster.create_topic("orders", json!({"replicas": 1}));
    produce(&cluster, "-t orders", &number_lines(0..10));
    offload(&cluster, "orders");
    produce(&cluster, "-t orders", &number_lines(10..20));

    let delete_before = |offset| {
        let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
        let topics = vec![DeleteRecordsTopic::default().with_name(text("orders")).with_partitions(partitions)];
        let response = Wire::to(cluster.broker()).call(1, &DeleteRecordsRequest::default().with_topics(topics));
        (response.topics[0].partitions[0].error_code, response.topics[0].partitions[0].low_watermark)
    };
    assert_eq!([15, 3, 21, -7].map(delete_before), [(0, 15), (0, 15), (1, -1), (1, -1)]);
    cluster.broker().get("/v1/topics/orders/partitions/0/messages?offset=14").json(416);
    cluster.brokers[0].kill();
    cluster.brokers[0].restart();
    produce(&cluster, "-t orders", &number_lines(20..25));
    offload(&cluster, "orders");
    assert_eq!(consume(&cluster, "-t orders"), number_lines(15..25));

    let recover =
        |flags: &[&str]| run(tidelog(["cluster", "recover", "--store", &store, "--json"]).args(flags)).success();
    wait_until("a snapshot to have the start", || {
        recover(&["--dry-run"]).text().replace(' ', "").contains("\"start\":15")
    });
    cluster.kill_all();
    cluster.metadata.iter().chain(&cluster.bookies).for_each(Node::wipe);
    recover(&[]);
    cluster.start_all();
    // The end now lies a trillion offsets further on.
    assert_eq!(consume(&cluster, "-t orders"), number_lines(15..25));
    assert_eq!(first_partition(&cluster, "orders")["start"], 15);
}

#[test]
fn a_broker_without_a_kafka_port_is_reached_through_one_that_has() {
    let mut cluster = Cluster::plan(1, 1, 2);
    cluster.brokers[1].set_flag("--kafka-listen", "off");
    cluster.brokers[1].kafka = cluster.brokers[0].kafka.clone();
    cluster.start_all();
    cluster.create_topic("orders", json!({"partitions": 2, "replicas": 1}));
    assert_ne!(cluster.owner("orders", 0).address, cluster.owner("orders", 1).address);
    for number in [0, 1] {
        produce(&cluster, &format!("-t orders -p {number} -X enable.idempotence=true"), &number_lines(0..100));
        assert_eq!(consume(&cluster, &format!("-t orders -p {number}")), number_lines(0..100));
    }
}

#[test]
fn local_gives_each_broker_a_kafka_port_and_a_restart_keeps_its_id() {
    let cluster = Cluster::dev();
    let brokers = |cluster: &Cluster| {
        serde_json::from_str::<Value>(run(&mut kcat(cluster, "-L -J")).success().text()).unwrap()["brokers"].take()
    };
    let before = brokers(&cluster);
    assert_eq!(before[0]["name"], cluster.bootstrap());
    cluster.brokers[0].kill();
    cluster.brokers[0].restart();
    assert_eq!(brokers(&cluster), before);

    let (listen, kafka, data) = (cluster.sandbox.address(), cluster.sandbox.address(), cluster.sandbox.path("local"));
    let mut command = tidelog(["local", "--json", "--metadata-nodes", "1", "--bookies", "1", "--brokers", "2"]);
    let mut local = Process::start(command.args(["--listen", &listen, "--kafka-listen", &kafka, "--data-dir", &data]));
    let printed: Value = serde_json::from_str(&local.wait_for_stdout("\n")).unwrap();
    let listed = run(&mut kcat(&cluster, &format!("-L -b {kafka}"))).success();
    let addresses: Vec<_> = printed["kafka"].as_str().unwrap().split(',').collect();
    assert!(addresses.len() == 2 && addresses.iter().all(|address| listed.text().contains(address)), "{addresses:?}");
}

#[test]
fn what_kcat_produces_with_each_codec_is_worked_off_a_subscription_by_its_headers() {
    let (cluster, body) = (Cluster::dev(), "paid ".repeat(200));
    let (broker, queue) = (cluster.broker(), "/v1/topics/jobs/subscriptions/workers");
    cluster.create_topic("jobs", "{}");
    broker.put(queue, "{}").json(201);
    // The first is never due, and the second has expired.
    produce(&cluster, "-t jobs -H tidelog-deliver-at=99999999999999", "later\n");
    produce(&cluster, "-t jobs -H tidelog-expires-at=1", "stale\n");
    for (priority, codec) in CODECS.into_iter().enumerate() {
        let flags = format!("-t jobs -k {codec} -H tidelog-priority={priority} -X compression.codec={codec}");
        produce(&cluster, &flags, &format!("{body}\n"));
    }
    for codec in CODECS.into_iter().rev() {
        let received = broker.post(&format!("{queue}/receive"), json!({"max": 1, "wait": "60s"})).json(200);
        let job = &received["messages"][0];
        assert_eq!((&job["key"], &job["body"]), (&json!(codec), &json!(body)));
        broker.post(&format!("{queue}/ack"), json!({"receipts": [job["receipt"]]})).json(204);
    }
    assert_eq!(broker.post(&format!("{queue}/receive"), json!({"max": 10})).json(200)["messages"], json!([]));
}
