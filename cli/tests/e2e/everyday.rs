//! The command line's answers to everyday questions, and its care with what destroys data.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, Output, run, run_with_input, tool};
use crate::steps::{cli, first_partition};

#[track_caller]
fn text_of(cluster: &Cluster, arguments: &str) -> String {
    run(&mut cli(cluster, arguments)).success().text().to_owned()
}

fn publish(cluster: &Cluster, messages: impl IntoIterator<Item = Value>) {
    cluster.broker().post("/v1/topics/orders/messages", Value::from_iter(messages)).json(201);
}

#[test]
fn flags_give_messages_their_headers_id_and_schedule() {
    let cluster = Cluster::dev();
    let produce = |flags: &str, lines: &str| {
        run_with_input(&mut cli(&cluster, &format!("produce jobs {flags}")), lines.as_bytes())
    };
    let flags = "--header type=a=b --header type= --id job-1 --delay 1h --priority 7 --ttl 2h";
    produce(flags, "remind\n").success();
    produce(flags, "remind\n").success();
    let stored: Value = serde_json::from_str(&text_of(&cluster, "consume jobs --until-end --json")).unwrap();
    assert_eq!(
        [&stored["headers"], &stored["id"], &stored["priority"]],
        [&json!({"type": ["a=b", ""]}), &json!("job-1"), &json!(7)]
    );
    let time = |field: &str| stored[field].as_str().unwrap().parse::<tidelog_proto::Timestamp>().unwrap().0;
    assert_eq!(
        ((time("deliver_at") - time("timestamp") + 30_000) / 60_000, time("expires_at") - time("deliver_at")),
        (60, 7_200_000)
    );

    produce("--id job-2", "one\ntwo\n").failure(1, &["line 2", "an id is for one message", "The 1 message before it"]);
    produce("--header type", "").failure(2, &["NAME=VALUE"]);
    produce("--delay 999d", "").failure(2, &["`delay` must be at most"]);
}

#[test]
fn consume_picks_by_age_by_place_by_key_and_by_filter() {
    let cluster = Cluster::dev();
    cluster.create_topic("orders", json!({"partitions": 3}));
    publish(&cluster, (0..9).map(|number| {
        let (key, timestamp) = (format!("k{}", number % 2), format!("2020-01-01T00:00:0{number}Z"));
        json!({"partition": number % 3, "key": key, "body": number.to_string(), "timestamp": timestamp, "headers": {"third": (number / 3).to_string()}})
    }));
    publish(&cluster, [json!({"partition": 1, "body": "9"})]);
    for (flags, expected) in [
        ("--from -15m", "9"),
        ("--last 4", "6789"),
        ("--last 2 --partition 0", "36"),
        ("--last 99", "0123456789"),
        ("--key k1", "1357"),
        ("--key k1 --last 2", "57"),
        (r#"--filter {"headers":{"third":"1"}} --key k1"#, "35"),
    ] {
        let output = text_of(&cluster, &format!("consume orders --until-end {flags}"));
        let mut bodies = Vec::from_iter(output.lines());
        bodies.sort_unstable();
        assert_eq!(bodies.concat(), expected, "{flags}");
    }
    run(&mut cli(&cluster, "consume orders --key k1 --group billing")).failure(2, &["--key", "--group"]);
}

#[test]
fn duckdb_reads_what_consume_has_written_as_parquet() {
    let cluster = Cluster::dev();
    publish(
        &cluster,
        [
            json!({"key": "é", "body": "{\"total\": 5}", "headers": {"type": "paid"}, "id": "a", "timestamp": "2020-01-01T00:00:00.123Z"}),
            json!({"key_base64": "/w==", "body_base64": "/gA=", "priority": 3}),
            json!({"key": "gone", "body": null}),
        ],
    );
    let query = |flags: &str, columns: &str| {
        let file = cluster.sandbox.path("orders.parquet");
        text_of(&cluster, format!("consume orders --parquet {file} {flags}").trim_end());
        let script = "import duckdb, sys; print(duckdb.connect(config={'autoinstall_known_extensions': False}).execute(f'select {sys.argv[1]} from read_parquet(?)', sys.argv[2:]).fetchall())";
        run(Command::new(tool("python")).args(["-c", script, columns, &file])).success().text().to_owned()
    };
    assert_eq!(
        query("", "\"offset\", key, key_bytes, body ->> 'total', body_bytes, headers ->> 'type', id, priority"),
        "[(0, 'é', None, '5', None, 'paid', 'a', None), (1, None, b'\\xff', None, b'\\xfe\\x00', None, None, 3), (2, 'gone', None, None, None, None, None, None)]\n"
    );
    assert_eq!(query("--count 1", "epoch_ms(timestamp)"), "[(1577836800123,)]\n");
    assert_eq!(query("--key nobody", "count(*)"), "[(0,)]\n");
    run(&mut cli(&cluster, "consume orders --parquet /dev/null"))
        .failure(1, &["cannot write /dev/null", "no regular file"]);
}

fn with_a_backlog() -> Cluster {
    let cluster = Cluster::dev();
    publish(&cluster, ["a", "b", "c"].map(|body| json!({"body": body})));
    text_of(&cluster, "subscription create orders mail");
    text_of(&cluster, "consume orders --group billing --count 1");
    cluster
}

#[test]
fn lists_show_sizes_backlogs_and_lag() {
    let cluster = with_a_backlog();
    text_of(&cluster, "topic alter orders --retention forever");
    let row = |list: &str| {
        Vec::from_iter(text_of(&cluster, list).lines().nth(1).unwrap().split_whitespace().map(String::from))
    };
    assert_eq!(row("topic list")[..5], ["orders", "1", "1", "forever", "3"]);
    let size_bytes = first_partition(&cluster, "orders")["bookie_bytes"].as_u64().unwrap();
    assert!(size_bytes > 0 && text_of(&cluster, "topic list").contains(&tidelog_proto::units::format_size(size_bytes)));
    assert_eq!(row("subscription list orders")[..4], ["mail", "shared", "3", "0"]);
    assert_eq!(row("group list"), ["billing", "empty", "0", "orders", "2"]);
}

/// Runs a command on a terminal, where `answer` is typed.
fn on_a_terminal(cluster: &Cluster, arguments: &str, answer: &str) -> Output {
    let (command, mut python) = (cli(cluster, arguments), Command::new(tool("python")));
    python.args(["-c", "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"]);
    python.arg(command.get_program()).args(command.get_args());
    python.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    run_with_input(&mut python, answer.as_bytes())
}

#[test]
fn what_destroys_data_has_a_dry_run_and_asks_on_a_terminal() {
    let cluster = with_a_backlog();
    for command in
        ["subscription create orders old", "subscription delete orders old", "topic create old", "topic delete old"]
    {
        text_of(&cluster, command);
    }
    let state = || {
        let get = |path: &str, field: &str| cluster.broker().get(&format!("/v1/{path}")).json(200)[field].take();
        [
            get("topics/orders", "retention"),
            get("topics/orders/subscriptions/mail", "backlog"),
            get("groups/billing", "lag"),
            get("deleted", "deleted"),
        ]
    };
    let before = state();
    for (command, effect) in [
        (
            "topic delete orders",
            "delete topic orders with 3 messages, subscription mail, the offsets of group \"billing\"",
        ),
        ("topic erase old", "erase for good the deleted topic old"),
        ("topic alter orders --retention 1h", "retention from 7d to 1h, which may remove messages"),
        ("subscription delete orders mail --erase", "erase for good subscription mail with a backlog of 3 messages"),
        ("subscription erase orders old", "erase for good the deleted subscription old"),
        ("subscription purge orders mail", "drop 3 messages for good"),
        ("subscription seek orders mail --to latest", "pass over 3 unsettled messages"),
        ("subscription cancel orders mail --offset 1", "cancel the message at offset 1"),
        ("group seek billing --to latest", "SKIPS"),
        ("group delete billing", "the offsets of group \"billing\" in orders"),
    ] {
        let (shown, asked) =
            (text_of(&cluster, &format!("{command} --dry-run")), on_a_terminal(&cluster, command, "\n"));
        assert!(shown.contains(effect), "{shown}");
        assert!(
            [effect, "Go on? [y/N]", "nothing was changed"].iter().all(|it| asked.text().contains(it)),
            "{}",
            asked.text()
        );
        assert_eq!(state(), before, "{command}");
    }
    assert!(
        on_a_terminal(&cluster, "subscription purge orders mail", "y\n")
            .success()
            .text()
            .contains("dropped 3 messages")
    );
    assert!(!on_a_terminal(&cluster, "topic alter orders --retention 30d", "").success().text().contains("Go on"));
    assert!(on_a_terminal(&cluster, "topic delete orders --yes", "").success().text().contains("was deleted"));
}
