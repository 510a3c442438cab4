//! Groups through REST and the command line.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, Process, run, run_with_input, wait_for, wait_until};
use crate::steps::{cli, number_lines};

fn with_lines(settings: Value, lines: std::ops::Range<u32>) -> Cluster {
    let cluster = Cluster::dev();
    cluster.create_topic("t", settings);
    produce(&cluster, lines);
    cluster
}

fn produce(cluster: &Cluster, lines: std::ops::Range<u32>) {
    run_with_input(&mut cluster.cli(&["produce", "t"]), number_lines(lines).as_bytes()).success();
}

fn consume(cluster: &Cluster, flags: &[&str]) -> String {
    run(cluster.cli(&["consume", "t", "--group", "g"]).args(flags)).success().text().to_owned()
}

fn group(cluster: &Cluster) -> Value {
    cluster.broker().get("/v1/groups/g").json(200)
}

#[test]
fn rest_commits_and_reads_offsets_unless_a_member_holds_the_partition() {
    let cluster = with_lines(json!({}), 0..9);
    let (broker, path) = (cluster.broker(), "/v1/topics/t/partitions/0/offsets/g");
    broker.get(path).json(404);
    broker.put(path, json!({"committed": 6})).json(204);
    let offset = broker.get(path).json(200);
    assert_eq!((&offset["committed"], &offset["lag"]), (&json!(6), &json!(3)));
    assert!(offset["lag_seconds"].as_f64() > Some(0.0) && offset["time_left"].is_string(), "{offset}");
    assert_eq!(broker.get("/v1/groups").json(200)["groups"][0]["topics"], json!(["t"]));

    let refusals = [
        (path, json!({"committed": 10}), 416, "offset_out_of_range"),
        (path, json!({"committed": -1}), 400, "invalid_argument"),
        (path, json!({"commited": 1}), 400, "invalid_argument"),
        (path, json!({}), 400, "invalid_argument"),
        ("/v1/topics/t/partitions/1/offsets/g", json!({"committed": 0}), 404, "partition_not_found"),
        ("/v1/topics/u/partitions/0/offsets/g", json!({"committed": 0}), 404, "topic_not_found"),
        ("/v1/topics/t/partitions/0/offsets/a%0Ab", json!({"committed": 0}), 400, "invalid_argument"),
    ];
    for (path, body, status, code) in refusals {
        assert_eq!(broker.put(path, &body).json(status)["error"]["code"], code, "{path} {body}");
    }

    let mut member = Process::start(&mut cluster.cli(&["consume", "t", "--group", "g"]));
    assert_eq!(member.wait_for_stdout("8\n"), number_lines(6..9));
    broker.put(path, json!({"committed": 1})).json(409);
    broker.post("/v1/groups/g/seek", json!({"to": "earliest"})).json(409);
    broker.send("DELETE", "/v1/groups/g", "").json(409);
    member.signal(Signal::TERM);
    member.wait().success();
    assert_eq!(broker.get(path).json(200)["committed"], 9);
    broker.send("DELETE", "/v1/groups/g", "").json(204);
    assert_eq!(broker.get("/v1/groups/g").json(404)["error"]["code"], "group_not_found");
}

#[test]
fn consume_commits_exactly_what_it_printed() {
    let cluster = with_lines(json!({}), 0..10);
    assert_eq!(consume(&cluster, &["--count", "3"]), number_lines(0..3));
    assert_eq!(consume(&cluster, &["--count", "4", "--from", "latest"]), number_lines(3..7));
    cluster.broker().kill();
    cluster.start_all();
    assert_eq!([(); 2].map(|()| consume(&cluster, &["--until-end"])), [number_lines(7..10), String::new()]);

    // Whatever cannot be written is not committed.
    produce(&cluster, 10..12);
    let mut full = cluster.cli(&["consume", "t", "--group", "g"]);
    assert_eq!(full.stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap().status.code(), Some(1));
    let mut closed = cluster.cli(&["consume", "t", "--group", "g"]).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(BufReader::new(closed.stdout.take().unwrap()).lines().nth(1).unwrap().unwrap(), "11");
    produce(&cluster, 12..15);
    assert!(closed.wait().unwrap().success());
    assert_eq!(consume(&cluster, &["--until-end"]), number_lines(12..15));
}

#[test]
fn a_group_that_starts_at_the_end_remembers_where_that_was() {
    let cluster = with_lines(json!({"partitions": 3}), 0..10);
    assert_eq!(consume(&cluster, &["--from", "latest", "--until-end"]), "");
    produce(&cluster, 10..12);
    assert_eq!(consume(&cluster, &["--from", "latest", "--until-end"]), number_lines(10..12));
}

#[test]
fn seek_moves_a_group_to_an_edge_an_offset_or_a_time_and_a_dry_run_does_not() {
    let cluster = with_lines(json!({}), 0..5);
    let later = cluster.broker().post("/v1/topics/t/messages", json!({"body": "5"})).json(201);
    assert_eq!(later["offset"], 5);
    let time =
        cluster.broker().get("/v1/topics/t/partitions/0/messages?offset=5").json(200)["messages"][0]["timestamp"]
            .clone();
    let seek = |flags: &[&str]| run(cluster.cli(&["group", "seek", "g"]).args(flags));
    seek(&["--to", "latest"]).failure(1, &["group \"g\" does not exist"]);
    seek(&["--to", "latest", "--topic", "t"]).success();

    let dry = seek(&["--to", "earliest", "--dry-run"]).success();
    assert_eq!(dry.text(), "TOPIC  PARTITION  FROM  TO  SKIPS  REPEATS\nt      0          6     0   0      6\n");
    assert_eq!(consume(&cluster, &["--until-end"]), "");
    for (to, from) in [("earliest", 0), ("4", 4), (time.as_str().unwrap(), 5)] {
        seek(&["--to", to]).success();
        assert_eq!(consume(&cluster, &["--until-end"]), number_lines(from..6), "{to}");
    }
    seek(&["--to", "7"]).failure(1, &["partition 0", "ends at 6"]);
    seek(&["--to", "yesterday"]).failure(2, &["not a position"]);
}

#[test]
fn a_group_that_retention_has_overtaken_is_told_how_much_it_missed() {
    let cluster = with_lines(json!({}), 0..10);
    consume(&cluster, &["--count", "3"]);
    let retain =
        |time: &str| cluster.broker().send("PATCH", "/v1/topics/t", json!({"retention": time}).to_string()).json(200);
    retain("1s");
    wait_until("retention to remove the messages", || group(&cluster)["missed"] == 7);
    retain("1h");
    produce(&cluster, 10..12);
    let described = run(&mut cluster.cli(&["group", "describe", "g"])).success();
    assert!(described.text().contains("missed 7 messages") && described.text().contains("59m"), "{}", described.text());
    let fetched = cluster.broker().get("/v1/topics/t/partitions/0/messages?offset=3&group=g").json(416);
    assert_eq!(fetched["error"]["code"], "messages_missed");

    let output = run(&mut cluster.cli(&["consume", "t", "--group", "g", "--until-end"])).success();
    assert!(output.stderr.contains("retention removed 7 unread messages"), "{}", output.stderr);
    assert_eq!((output.text(), &group(&cluster)["missed"]), (&*number_lines(10..12), &json!(0)));
}

#[test]
fn an_instance_restarts_without_a_rebalance_and_a_second_one_shuts_the_first_out() {
    let cluster = with_lines(json!({"partitions": 4}), 0..0);
    let start =
        |name: &str| Process::start(cli(&cluster, "consume t --group g --session-timeout 5m --instance").arg(name));
    let holders = |members: usize| {
        wait_for("the group to settle", || {
            let group = Some(cluster.broker().get("/v1/groups/g")).filter(|reply| reply.status == 200)?.json(200);
            let listed = group["members"]
                .as_array()
                .filter(|listed| listed.len() == members && group["rebalancing"] == false)?;
            let member = |partition: &Value| listed.iter().find(|member| member["id"] == partition["member"]).cloned();
            group["partitions"].as_array()?.iter().map(member).collect::<Option<Vec<_>>>()
        })
    };
    let instances = |members: &[Value]| members.iter().map(|member| member["instance"].clone()).collect::<Vec<_>>();
    let (mut first, _other) = (start("a"), start("b"));
    let before = holders(2);
    first.signal(Signal::TERM);
    first.wait().success();
    assert_eq!(instances(&holders(2)), instances(&before));

    let mut second = start("a");
    let after = wait_for("the instance to return", || {
        Some(holders(2)).filter(|now| now.iter().all(|it| it["coordinator"].is_string()) && *now != before)
    });
    assert_eq!(instances(&after), instances(&before));
    let _third = start("a");
    second.wait().failure(1, &["another process has joined as instance \"a\""]);
}
