//! The commands that talk to a cluster: what they print, and how they end.

use std::io::{Read, Write};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};
use tidelog_client::limits;

use crate::harness::{Cluster, Output, Process, Sandbox, run, run_with_input, tidelog, wait_for, wait_until};
use crate::steps::cli;

#[track_caller]
fn command(cluster: &Cluster, line: &str) -> Output {
    run(&mut cli(cluster, line))
}

#[track_caller]
fn json_of(cluster: &Cluster, line: &str) -> Value {
    serde_json::from_slice(&command(cluster, &format!("{line} --json")).success().stdout).unwrap()
}

#[track_caller]
fn produce(cluster: &Cluster, line: &str, input: impl AsRef<[u8]>) -> Output {
    run_with_input(&mut cli(cluster, &format!("produce {line}")), input.as_ref())
}

#[track_caller]
fn everything_in(cluster: &Cluster, topic: &str) -> Vec<u8> {
    command(cluster, &format!("consume {topic} --until-end")).success().stdout
}

#[test]
fn a_topic_is_created_changed_and_deleted() {
    let cluster = Cluster::dev();
    let create = "topic create orders --partitions 2 --retention 30d";
    assert!(command(&cluster, create).success().text().contains("was created with 2 partitions"));
    assert!(command(&cluster, create).success().text().contains("exists with 2 partitions"));
    command(&cluster, "topic create orders --partitions 5").failure(1, &["orders", "exists"]);
    command(&cluster, "topic alter orders --segment-bytes 1MiB").success();
    command(&cluster, "topic grow orders --partitions 3").success();
    command(&cluster, "topic grow orders --partitions 2").failure(1, &["only grow"]);
    produce(&cluster, "orders --partition 2", "paid\n").success();

    let described = json_of(&cluster, "topic describe orders");
    assert_eq!(described, cluster.broker().get("/v1/topics/orders").json(200));
    assert_eq!([&described["retention"], &described["segment_bytes"]], [&json!("30d"), &json!(1 << 20)]);
    assert_eq!(described["partitions"][2]["end"], 1);
    assert!(command(&cluster, "topic describe orders").success().text().contains(&cluster.broker().address));
    assert!(command(&cluster, "topic list").success().text().contains("orders  3"));

    command(&cluster, "topic delete orders").success();
    assert_eq!(json_of(&cluster, "topic list"), json!({ "topics": [] }));
    for line in ["topic delete orders", "topic describe orders", "consume orders"] {
        command(&cluster, line).failure(1, &["\"orders\" does not exist"]);
    }
}

#[test]
fn topic_describe_shows_skew_and_the_hottest_keys() {
    let cluster = Cluster::dev();
    cluster.create_topic("t", json!({"partitions": 12}));
    let messages = ["kafka"; 6].into_iter().chain(["1234"; 2]).map(|key| json!({"key": key, "body": ""}));
    cluster.broker().post("/v1/topics/t/messages", Value::from_iter(messages)).json(201);
    let topic = cluster.broker().get("/v1/topics/t?hot_keys=true").json(200);
    assert_eq!(topic["skew"], 9.0);
    assert_eq!(
        topic["hot_keys"],
        json!([{"key": "kafka", "partition": 4, "share": 0.75}, {"key": "1234", "partition": 0, "share": 0.25}])
    );
    let described = command(&cluster, "topic describe t").success();
    assert!(
        described.text().contains("9.00 times the mean") && described.text().contains("75.0%"),
        "{}",
        described.text()
    );
}

#[test]
fn wrong_usage_exits_with_2_and_needs_no_broker() {
    let nobody = Sandbox::new().address();
    let cases = [
        ("topic create a/b", "not a valid topic name"),
        ("topic create t --replicas 2", "1, 3 or 5"),
        ("topic alter t", "name a setting"),
        ("produce t --key-field id", "--format"),
        ("produce t --acks all", "majority, one or none"),
        ("consume t --from yesterday", "not a position"),
        ("consume t --server http://host", "HOST:PORT"),
        ("bench --size 9MiB", "at most 8 MiB"),
    ];
    for (line, cause) in cases {
        assert!(run(tidelog(line.split(' ')).env("TIDELOG_SERVER", &nobody)).failure(2, &[cause]).stdout.is_empty());
    }
}

#[test]
fn a_missing_broker_or_file_is_named() {
    let sandbox = Sandbox::new();
    let (nobody, nothing) = (sandbox.address(), sandbox.path("nothing"));
    run(&mut tidelog(["topic", "list", "--server", &nobody])).failure(1, &["no broker answers", &nobody]);
    run(&mut tidelog(["produce", "t", &nothing, "--server", &nobody])).failure(1, &["cannot read", &nothing]);
}

#[test]
fn lines_come_back_byte_for_byte_under_every_codec() {
    let cluster = Cluster::dev();
    let mut text: Vec<u8> = (0..30_000).flat_map(|number| format!("line {number} of many\n").into_bytes()).collect();
    text.extend(b"\n \ncaf\xe9 \0\n");
    let file = cluster.sandbox.write("lines.txt", &text);
    for codec in ["none", "lz4", "zstd"] {
        let summary = json_of(&cluster, &format!("produce {codec} {file} --keep-blank-lines --compression {codec}"));
        assert_eq!(summary["published"], 30_003);
        assert!(everything_in(&cluster, codec) == text, "{codec}");
    }
}

#[test]
fn files_as_people_save_them_give_the_messages_of_clean_ones() {
    let cluster = Cluster::dev();
    let utf_16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let expected = "{\"id\":\"007\",\"to\":\"Zoë\"}\n{\"id\":\"8\",\"to\":\"Li\"}\n";
    let saved = format!("\u{feff}{}", expected.trim_end().replace('\n', "\r\n\r\n"));
    let sheet = "\u{feff}Orders;\r\n;\r\nid;to\r\n007;Zoë\r\n8;Li";
    for (format, input) in [("lines", utf_16(&saved)), ("jsonl", saved.into_bytes()), ("csv", utf_16(sheet))] {
        let produced = produce(&cluster, &format!("{format} --format {format}"), input).success();
        assert!(produced.stdout.is_empty() && produced.stderr.contains("skipped 1 blank line"), "{}", produced.stderr);
        assert_eq!(everything_in(&cluster, format), expected.as_bytes(), "{format}");
    }
}

#[test]
fn a_bad_line_stops_the_input_after_all_before_it_is_published() {
    let cluster = Cluster::dev();
    let too_long = format!("1\n2\n{}\n4\n", "3".repeat(limits::MESSAGE_BYTES + 1));
    let cases = [
        ("lines", too_long.as_str(), "line 3: it is longer", "1\n2\n"),
        ("jsonl", "1\n2\n{oops}\n4\n", "line 3: it is not valid JSON", "1\n2\n"),
        ("csv", "a\n1\n2\n\"3\n4\n", "line 4: the quote", "{\"a\":\"1\"}\n{\"a\":\"2\"}\n"),
    ];
    for (format, input, cause, published) in cases {
        produce(&cluster, &format!("{format} --format {format}"), input)
            .failure(1, &[cause, "The 2 messages before it were published"]);
        assert_eq!(everything_in(&cluster, format), published.as_bytes());
    }
    command(&cluster, "topic create table --compact").success();
    produce(&cluster, "table", "keyless\n").failure(1, &["line 1", "needs a key", "Nothing before it"]);
    cluster.create_topic("short", r#"{"max_message_bytes": 5}"#);
    produce(&cluster, "short", "a\ntoo long\nb\n").failure(1, &["line 2", "max_message_bytes", "The 1 message before"]);
    assert_eq!(everything_in(&cluster, "short"), b"a\n");
}

#[test]
fn consume_starts_and_stops_where_it_is_told() {
    let cluster = Cluster::dev();
    command(&cluster, "topic create t --partitions 12").success();
    produce(&cluster, "t --format csv --key-field k", "k,n\nkafka,0\n1234,1\nkafka,2\nkafka,3\n").success();

    let one = json_of(&cluster, "consume t --partition 4 --from 1 --count 1");
    assert_eq!(
        [&one["key"], &one["offset"], &one["body"]],
        [&json!("kafka"), &json!(1), &json!(r#"{"k":"kafka","n":"2"}"#)]
    );
    let lines =
        |flags: &str| command(&cluster, &format!("consume t --until-end {flags}")).success().text().lines().count();
    let cases = ["--partition 0", "--partition 0,4", "--from latest", "--from 2000-01-01T00:00:00Z", "--count 0"];
    assert_eq!(cases.map(lines), [1, 4, 0, 4, 0]);
    command(&cluster, "consume t --partition 4 --from 9").failure(1, &["offset 9 is out of range", "ends at 3"]);
    command(&cluster, "consume t --partition 12").failure(1, &["partitions 0 to 11"]);
}

#[test]
fn a_line_reaches_a_waiting_consumer_while_the_input_stays_open() {
    let cluster = Cluster::dev();
    cluster.create_topic("t", "{}");
    let [mut producer, mut consumer] =
        ["produce", "consume"].map(|verb| Process::start(&mut cluster.cli(&[verb, "t"])));
    let mut typing = producer.stdin();
    for line in ["a\n", "b\n"] {
        typing.write_all(line.as_bytes()).unwrap();
        consumer.wait_for_stdout(line);
    }
    drop(typing);
    assert_eq!(producer.wait().success().stderr, "");
}

#[test]
fn a_closed_pipe_ends_consume_quietly() {
    let cluster = Cluster::dev();
    produce(&cluster, "t", "far more than a pipe holds\n".repeat(50_000)).success();
    let mut consumer = cluster.cli(&["consume", "t"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    consumer.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    wait_for("consume to end", || consumer.try_wait().unwrap());
    let ended = consumer.wait_with_output().unwrap();
    assert_eq!((ended.status.code(), ended.stderr), (Some(0), Vec::new()));
}

#[test]
fn cluster_status_exits_with_1_while_a_node_is_down() {
    let cluster = Cluster::start(1, 3, 1);
    wait_until("a healthy cluster", || command(&cluster, "cluster status").status.success());
    assert_eq!(json_of(&cluster, "cluster status")["nodes"].as_array().unwrap().len(), 5);
    cluster.bookies[0].kill();
    let degraded = wait_for("a degraded cluster", || {
        Some(command(&cluster, "cluster status")).filter(|status| !status.status.success())
    });
    let degraded = degraded.failure(1, &["degraded"]);
    let row = degraded.text().lines().find(|row| row.contains(&cluster.bookies[0].address)).unwrap();
    assert!(row.contains("down"), "{row}");
}

#[test]
fn bench_counts_what_is_stored_and_leaves_no_topic_behind() {
    let cluster = Cluster::dev();
    for flags in ["--partitions 3 --size 10", "--in-flight 1", "--rate 100", "--acks none --compression lz4"] {
        let report = json_of(&cluster, &format!("bench --duration 300ms {flags}"));
        assert!(report["confirmed"].as_u64() > Some(0) && report["confirmed"] == report["stored"], "{report}");
    }
    let mut interrupted = Process::start(&mut cli(&cluster, "bench --duration 1h --rate 10"));
    wait_until("the temporary topic", || json_of(&cluster, "topic list") != json!({ "topics": [] }));
    interrupted.signal(Signal::INT);
    interrupted.wait().failure(1, &["interrupted"]);
    assert_eq!(json_of(&cluster, "topic list"), json!({ "topics": [] }));
}
