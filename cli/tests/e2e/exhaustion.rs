//! No number is too large, and no resource too full, for a node to go on serving.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use serde_json::json;

use crate::harness::{
    Cluster, Node, Process, Sandbox, Store, request, run, run_with_input, tidelog, wait_for, wait_until,
};
use crate::steps::{cli, offload, retried};

/// At each of these, some type of integer or of time ends.
const NUMBERS: [&str; 4] = ["4294967295", "9223372036854775807", "18446744073709551614", "18446744073709551615"];
const DURATIONS: [&str; 4] =
    ["9223372036854775807ms", "9223372036854775807s", "18446744073709551615s", "18446744073709551615s1000ms"];

#[test]
fn no_number_or_duration_in_a_request_ends_the_broker() {
    let cluster = Cluster::dev();
    let broker = cluster.broker();
    cluster.create_topic("t", "{}");
    broker.put("/v1/topics/t/subscriptions/s", json!({"mode": "fifo"})).json(201);
    broker.post("/v1/topics/t/messages", json!([{"key": "k", "body": "1"}, {"body": "2"}])).json(201);
    // Each `#` is a number, and each `@` a duration. Paths start after that of the topic.
    let requests = r##"
        GET /partitions/0/messages?wait=@
        GET /partitions/0/messages?offset=#
        GET /partitions/0/messages?offset=#&group=g
        GET /partitions/0/messages?max=#&max_bytes=#
        POST /messages {"body":"","ttl":"@"}
        POST /messages {"body":"","delay":"@"}
        POST /messages {"body":"","headers":{"tidelog-deliver-at":"#"}}
        PATCH / {"retention":"@"}
        PATCH / {"segment_age":"@"}
        PATCH / {"retention_bytes":#}
        PUT /partitions/0/offsets/g {"committed":#}
        PATCH /subscriptions/s {"ttl":"@"}
        PATCH /subscriptions/s {"backoff":"@"}
        PATCH /subscriptions/s {"max_length":#,"overflow":"reject"}
        PUT /subscriptions/later {"from":#}
        POST /subscriptions/s/receive {"wait":"@"}
        POST /subscriptions/s/nack {"receipts":["0-0-0"],"delay":"@"}
        POST /subscriptions/s/extend {"receipts":["0-0-0"],"visibility_timeout":"@"}
        POST /subscriptions/s/ack {"receipts":["0-#-0"],"cumulative":true}
        POST /subscriptions/s/cancel {"partition":0,"offsets":[#]}
        POST /subscriptions/s/seek {"to":#}
        GET /subscriptions/s/partitions/0/messages/#"##;
    for template in requests.trim().lines() {
        for (number, duration) in NUMBERS.into_iter().zip(DURATIONS) {
            let line = template.trim().replace('#', number).replace('@', duration);
            let (method, rest) = line.split_once(' ').unwrap();
            let (path, body) = rest.split_once(' ').unwrap_or((rest, ""));
            let reply = broker.send(method, format!("/v1/topics/t{path}").trim_end_matches('/'), body);
            assert!(reply.status < 500, "{line}: {}", reply.text);
        }
        broker.post("/v1/topics/t/messages", json!({"body": "still there"})).json(201);
    }
    let refusal = broker.get("/v1/topics/t/partitions/0/messages?wait=18446744073709551615s1000ms").json(400);
    assert!(refusal["error"]["message"].as_str().unwrap().contains("too long"), "{refusal}");

    run(&mut cli(&cluster, &format!("consume t --until-end --timeout {}", DURATIONS[2]))).success();
    run(&mut cli(&cluster, &format!("consume t --timeout {}", DURATIONS[3]))).failure(2, &["too long"]);
}

/// Lowers the node's limit to the usual default, and connects to `port` more often than that allows.
fn flood(node: &Node, port: &str) -> Vec<TcpStream> {
    const OPEN_FILES: u64 = 1_024;
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    node.process().limit(Resource::Nofile, OPEN_FILES);
    let held = (0..OPEN_FILES + 50).map(|_| TcpStream::connect(port).unwrap()).collect();
    node.process().wait_for_stderr("open files");
    held
}

/// Goes on publishing, through a connection from before, more than fits in one file of a bookie.
fn assert_publishes_through(cluster: &Cluster, flood: impl FnOnce() -> Vec<Vec<TcpStream>>) {
    cluster.create_topic("t", json!({"replicas": 1, "segment_bytes": "1MiB"}));
    let end = || retried(|| cluster.broker().get("/v1/topics/t")).json(200)["partitions"][0]["end"].take();
    let mut producer = Process::start(&mut cli(cluster, "produce t"));
    let mut input = producer.stdin();
    input.write_all(b"first\n").unwrap();
    wait_until("the first message", || end() == 1);

    let held = flood();
    input.write_all(format!("{}\n", "x".repeat(100_000)).repeat(100).as_bytes()).unwrap();
    drop(input);
    producer.wait().success();
    drop(held);
    cluster.nodes().for_each(|node| node.wait_for_ok("/readyz"));
    wait_until("the end", || end() == 101);
}

#[test]
fn dev_keeps_storing_while_connections_ask_for_every_file_descriptor() {
    let cluster = Cluster::plan_dev().with_flag("dev", "--max-disk", "64MiB").started();
    let dev = cluster.broker();
    assert_publishes_through(&cluster, || vec![flood(dev, &dev.kafka), flood(dev, &dev.address)]);
}

#[test]
fn every_role_keeps_storing_while_connections_ask_for_every_file_descriptor() {
    let cluster = Cluster::plan(1, 1, 1).with_flag("bookie", "--max-disk", "64MiB").started();
    assert_publishes_through(&cluster, || cluster.nodes().map(|node| flood(node, &node.address)).collect());
}

#[test]
fn a_replay_goes_on_when_the_disk_of_the_cache_refuses_writes() {
    let cluster = Cluster::plan(1, 1, 1);
    let (store, cache) = (Store::folder(&cluster.sandbox), cluster.sandbox.path("cache"));
    let flags = [("--cache-dir", cache.as_str()), ("--cache-size", "64MiB"), ("--cache-memory", "8MiB")];
    let cluster = flags
        .into_iter()
        .chain([("--tail-cache-size", "0")])
        .fold(cluster, |cluster, (flag, value)| cluster.with_flag("broker", flag, value));
    let cluster = cluster.with_store(store.url()).started();
    cluster.create_topic("t", json!({"replicas": 1}));
    let text: String = (0..300).map(|number| format!("{number}{}\n", "x".repeat(100_000))).collect();
    run_with_input(&mut cli(&cluster, "produce t"), text.as_bytes()).success();
    offload(&cluster, "t");

    cluster.broker().process().limit(Resource::Fsize, 64 << 10);
    assert!(run(&mut cli(&cluster, "consume t --until-end --timeout 20s")).success().text() == text);
    cluster.broker().process().wait_for_stderr("the cache's disk has failed");
}

/// A process whose output goes where the harness would never send it.
struct Unheard(Child);

impl Drop for Unheard {
    fn drop(&mut self) {
        drop((self.0.kill(), self.0.wait()));
    }
}

#[test]
fn dev_serves_and_stops_whether_its_output_is_closed_full_or_never_read() {
    let (mut unread, stuck) = std::io::pipe().unwrap();
    let closed = std::io::pipe().unwrap().1;
    let full = File::options().write(true).open("/dev/full").unwrap();
    let outputs: [std::os::fd::OwnedFd; 3] = [stuck.into(), closed.into(), full.into()];
    for output in outputs {
        let sandbox = Sandbox::new();
        let address = sandbox.address();
        let mut command = tidelog(["dev", "--listen", &address, "--kafka-listen", "off", "--exit-with-stdin"]);
        command.args(["--data-dir", &sandbox.path("data")]).env_remove("TIDELOG_LOG").stdin(Stdio::piped());
        let mut dev = Unheard(command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap());
        wait_until("dev", || request(&address, "GET", "/readyz", b"").is_ok_and(|reply| reply.status == 200));
        // Each is a line of the audit log, and together they are more than a pipe holds.
        for _ in 0..400 {
            request(&address, "DELETE", &format!("/v1/topics/{}", "t".repeat(200)), b"").unwrap().json(404);
        }
        request(&address, "POST", "/v1/topics/t/messages", br#"{"body":"paid"}"#).unwrap().json(201);
        kill_process(Pid::from_child(&dev.0), Signal::TERM).unwrap();
        assert!(wait_for("dev to stop", || dev.0.try_wait().unwrap()).success());
    }
    let mut logged = String::new();
    unread.read_to_string(&mut logged).unwrap();
    assert!((1..400).contains(&logged.matches("delete topic").count()), "the pipe was to fill up: {logged}");
}
