//! Subscriptions through REST and the command line.

mod bounds;
mod choosing;
mod dead_letters;
mod filters;
mod length;
mod losses;
mod waiting;
mod workers;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, Process, run, run_with_input, wait_for, wait_until};
use crate::steps::first_partition;

/// A subscription of the topic `t`, by REST.
pub(crate) struct Rest<'a> {
    cluster: &'a Cluster,
    path: String,
}

impl<'a> Rest<'a> {
    pub(crate) fn create(cluster: &'a Cluster, name: &str, settings: Value) -> Self {
        Self::of(cluster, "t", name, settings)
    }

    fn of(cluster: &'a Cluster, topic: &str, name: &str, settings: Value) -> Self {
        let path = format!("/v1/topics/{topic}/subscriptions/{name}");
        cluster.broker().put(&path, settings).json(201);
        Self { cluster, path }
    }

    pub(crate) fn post(&self, action: &str, body: Value, status: u16) -> Value {
        self.cluster.broker().post(&format!("{}/{action}", self.path), body).json(status)
    }

    /// What there is now.
    pub(crate) fn receive(&self, max: u32) -> Vec<Value> {
        self.post("receive", json!({"max": max}), 200)["messages"].as_array().unwrap().clone()
    }

    /// Waits for one message.
    pub(crate) fn next(&self) -> Value {
        let answer = self.post("receive", json!({"max": 1, "wait": "20s"}), 200);
        answer["messages"].get(0).expect("no message came").clone()
    }

    pub(crate) fn settle<'b>(&self, action: &str, messages: impl IntoIterator<Item = &'b Value>) {
        self.post(action, json!({"receipts": receipts(messages)}), 204);
    }

    pub(crate) fn describe(&self) -> Value {
        self.cluster.broker().get(&self.path).json(200)
    }

    pub(crate) fn wait_for_count(&self, name: &str, count: u64) {
        wait_until(&format!("{name} to be {count}"), || self.describe()[name] == count);
    }

    fn counts<const N: usize>(&self, names: [&str; N]) -> [u64; N] {
        let described = self.describe();
        names.map(|name| described[name].as_u64().unwrap_or_else(|| panic!("there is no {name} in {described}")))
    }

    fn alter(&self, settings: Value) {
        self.cluster.broker().send("PATCH", &self.path, settings.to_string()).json(200);
    }

    /// Makes dead letters of the next `count` messages.
    fn reject_all(&self, count: u64) {
        let [before] = self.counts(["dead_lettered"]);
        (0..count).for_each(|_| self.settle("reject", [&self.next()]));
        self.wait_for_count("dead_lettered", before + count);
    }

    fn state_of(&self, offset: u64) -> Value {
        self.cluster.broker().get(&format!("{}/partitions/0/messages/{offset}", self.path)).json(200)["state"].clone()
    }
}

pub(crate) fn receipts<'a>(messages: impl IntoIterator<Item = &'a Value>) -> Vec<&'a Value> {
    messages.into_iter().map(|message| &message["receipt"]).collect()
}

pub(crate) fn publish(cluster: &Cluster, messages: Value) {
    cluster.broker().post("/v1/topics/t/messages", messages).json(201);
}

pub(crate) fn bodies(messages: &[Value]) -> Vec<&str> {
    messages.iter().map(|message| message["body"].as_str().unwrap()).collect()
}

/// Has retention remove all that a topic of one partition has stored so far, which ends at `end`.
fn expire_all(cluster: &Cluster, topic: &str, end: u64) {
    let keep_for =
        |time| cluster.broker().send("PATCH", &format!("/v1/topics/{topic}"), json!({"retention": time}).to_string());
    keep_for("1s").json(200);
    wait_until("retention", || first_partition(cluster, topic)["start"] == end);
    keep_for("0s").json(200);
}

fn plain(bodies: &[&str]) -> Value {
    bodies.iter().map(|body| json!({"body": body})).collect()
}

fn with_topic(settings: Value) -> Cluster {
    let cluster = Cluster::dev();
    cluster.create_topic("t", settings);
    cluster
}

fn fetch(cluster: &Cluster, topic: &str) -> Vec<Value> {
    let answer = cluster.broker().get(&format!("/v1/topics/{topic}/partitions/0/messages")).json(200);
    answer["messages"].as_array().unwrap().clone()
}

#[test]
fn a_receipt_settles_its_own_delivery_and_no_other() {
    let cluster = with_topic(json!({"partitions": 3}));
    let queue = Rest::create(&cluster, "s", json!({"visibility_timeout": "300ms"}));
    publish(&cluster, json!({"body": "a", "key": "k"}));
    let (first, second) = (queue.next(), queue.next());
    assert_eq!([&first["attempt"], &second["attempt"], &second["key"]], [&json!(1), &json!(2), &json!("k")]);
    let second = wait_for("an extension in time", || {
        let held = queue.next();
        let body = json!({"receipts": [held["receipt"]], "visibility_timeout": "1h"});
        (cluster.broker().post(&format!("{}/extend", queue.path), body).status == 204).then_some(held)
    });
    assert_eq!(queue.post("ack", json!({"receipts": [first["receipt"]]}), 200), json!({"stale": [first["receipt"]]}));
    assert_eq!((queue.describe()["in_flight"].as_u64(), queue.receive(9).len()), (Some(1), 0));
    queue.settle("ack", [&second]);
    queue.post("nack", json!({"receipts": [second["receipt"]]}), 200);
    assert_eq!((&queue.describe()["backlog"], &queue.describe()["acked"]), (&json!(0), &json!(1)));
}

#[test]
fn bad_requests_are_refused_with_their_cause() {
    let cluster = with_topic(json!({}));
    let queue = Rest::create(&cluster, "s", json!({}));
    Rest::create(&cluster, "keyed", json!({"mode": "key_shared"}));
    cluster.broker().put(&queue.path, json!({})).json(200);
    let refusals = [
        ("PUT", "t/subscriptions/s", json!({"mode": "fifo"}), 409, "settings"),
        ("PATCH", "t/subscriptions/s", json!({"mode": "fifo"}), 409, "`mode`"),
        ("PUT", "t/subscriptions/n", json!({"mode": "lifo"}), 400, "key_shared"),
        ("PUT", "t/subscriptions/n", json!({"visibilty_timeout": "1s"}), 400, "visibilty_timeout"),
        ("PUT", "t/subscriptions/n", json!({"visibility_timeout": "0s"}), 400, "visibility_timeout"),
        ("PUT", "t/subscriptions/n", json!({"on_exhausted": "block_key"}), 400, "fifo"),
        ("PUT", "t/subscriptions/n", json!({"dead_letter_topic": "t"}), 400, "dead_letter_topic"),
        ("PUT", "t/subscriptions/a%20b", json!({}), 400, "a b"),
        ("PUT", "u/subscriptions/n", json!({}), 404, "\"u\""),
        ("POST", "t/subscriptions/n/receive", json!({}), 404, "\"n\""),
        ("POST", "t/subscriptions/s/receive", json!({"max": 1_000_000}), 400, "10000"),
        ("POST", "t/subscriptions/keyed/receive", json!({}), 409, "stream"),
        ("POST", "t/subscriptions/s/ack", json!({"receipts": ["x"]}), 400, "receipt"),
        ("POST", "t/subscriptions/s/nack", json!({"receipts": ["0-0-0"], "delay": "999d"}), 400, "delay"),
        ("POST", "t/subscriptions/s/seek", json!({}), 400, "to"),
    ];
    for (method, path, body, status, cause) in refusals {
        let error = cluster.broker().send(method, &format!("/v1/topics/{path}"), body.to_string()).json(status);
        assert!(error["error"]["message"].as_str().unwrap().contains(cause), "{path} {body}: {error}");
    }
    let strangers = json!(["0-0-0", "4294967295-18446744073709551615-ff"]);
    assert_eq!(queue.post("ack", json!({"receipts": strangers}), 200)["stale"], strangers);
}

#[test]
fn dead_letters_name_their_origin_and_return_to_their_subscription_alone() {
    let cluster = with_topic(json!({}));
    let queue = Rest::create(&cluster, "s", json!({"max_attempts": 2, "backoff": "0s"}));
    let other = Rest::create(&cluster, "other", json!({}));
    publish(&cluster, json!([{"body": "a", "key": "k", "id": "one", "ttl": "1h"}, {"body": "b"}]));
    (0..2).for_each(|_| queue.settle("nack", [&queue.next()]));
    queue.wait_for_count("dead_lettered", 1);
    queue.post("reject", json!({"receipts": [queue.next()["receipt"]], "reason": "unreadable"}), 204);
    queue.wait_for_count("dead_lettered", 2);

    let dead = fetch(&cluster, "t.s.dlq");
    let header = |place: usize, name: &str| dead[place]["headers"][format!("tidelog-dead-{name}")].as_str().unwrap();
    assert_eq!(["topic", "partition", "offset", "attempts"].map(|name| header(0, name)), ["t", "0", "0", "2"]);
    assert_eq!((bodies(&dead), header(1, "reason")), (vec!["a", "b"], "rejected: unreadable"));
    assert_eq!([&dead[0]["key"], &dead[0]["id"], &dead[0]["expires_at"]], [&json!("k"), &Value::Null, &Value::Null]);

    assert_eq!(queue.post("redrive", json!({}), 200), json!({"redriven": 2}));
    let again = [queue.next(), queue.next()];
    assert_eq!((bodies(&again), &again[0]["attempt"]), (vec!["a", "b"], &json!(1)));
    assert_eq!((bodies(&other.receive(9)), bodies(&fetch(&cluster, "t"))), (vec!["a", "b"], vec!["a", "b"]));
    assert_eq!((&other.describe()["backlog"], &queue.describe()["dead_lettered"]), (&json!(2), &json!(0)));
}

#[test]
fn a_redrive_empties_the_dead_letter_topic_only_of_its_own_letters() {
    let cluster = with_topic(json!({}));
    publish(&cluster, json!({"body": "a"}));
    let reject = |queue: &Rest<'_>| {
        queue.settle("reject", [&queue.next()]);
        queue.wait_for_count("dead_lettered", 1);
    };
    let first = Rest::create(&cluster, "s", json!({}));
    reject(&first);
    first.post("redrive", json!({}), 200);
    assert_eq!(first_partition(&cluster, "t.s.dlq")["start"], 1);
    reject(&first);
    cluster.broker().send("DELETE", &first.path, "").json(204);
    let second = Rest::create(&cluster, "s", json!({}));
    reject(&second);
    assert_eq!(second.post("redrive", json!({}), 200), json!({"redriven": 1}));
    assert_eq!(first_partition(&cluster, "t.s.dlq")["start"], 1);
}

#[test]
fn priority_filter_and_delay_decide_what_is_next_and_explain_says_why() {
    let cluster = with_topic(json!({}));
    let settings = json!({"mode": "fifo", "on_exhausted": "block_key", "filter": {"key": {"prefix": "eu-"}}});
    let queue = Rest::create(&cluster, "s", settings);
    publish(
        &cluster,
        json!([
            {"body": "first", "key": "eu-1"},
            {"body": "behind", "key": "eu-1", "priority": 9},
            {"body": "later", "key": "eu-2", "delay": "300d"},
            {"body": "foreign", "key": "us-1"},
            {"body": "urgent", "key": "eu-3", "priority": 5},
        ]),
    );
    let states = || (0..6).map(|offset| queue.state_of(offset)).collect::<Vec<_>>();
    assert_eq!(states(), ["ready", "behind", "delayed", "filtered", "ready", "unpublished"]);
    let peeked = run(&mut cluster.cli(&["subscription", "peek", "t", "s"])).success();
    assert!(peeked.text().contains("urgent") && !peeked.text().contains("foreign"), "{}", peeked.text());

    let held = queue.receive(9);
    assert_eq!((bodies(&held), &held[0]["attempt"]), (vec!["urgent", "first"], &json!(1)));
    queue.settle("reject", &held[1..]);
    run(&mut cluster.cli(&["subscription", "cancel", "t", "s", "--offset", "2"])).success();
    run(&mut cluster.cli(&["subscription", "cancel", "t", "s", "--offset", "4"])).failure(1, &["holds it"]);
    assert_eq!(states()[..5], ["blocked", "behind", "settled", "filtered", "in_flight"]);
    let explained = run(&mut cluster.cli(&["subscription", "explain", "t", "s", "--offset", "1"])).success();
    assert!(explained.text().contains("offset 0"), "{}", explained.text());
    run(&mut cluster.cli(&["subscription", "redrive", "t", "s"])).success();
    assert_eq!(bodies(&queue.receive(9)), ["first"]);
}

#[test]
fn no_message_overtakes_one_of_its_key_that_was_nacked_with_a_delay() {
    let cluster = with_topic(json!({}));
    let queue = Rest::create(&cluster, "s", json!({"mode": "fifo"}));
    publish(&cluster, json!([{"body": "1", "key": "k"}, {"body": "2", "key": "k"}]));
    queue.post("nack", json!({"receipts": [queue.next()["receipt"]], "delay": "500ms"}), 204);
    let again = queue.next();
    assert_eq!((&again["body"], queue.receive(9).len()), (&json!("1"), 0));
    queue.settle("ack", [&again]);
    assert_eq!(queue.next()["body"], "2");
}

#[test]
fn a_time_to_live_counts_from_when_the_message_is_due() {
    let cluster = with_topic(json!({}));
    let own = Rest::create(&cluster, "own", json!({}));
    let short = Rest::create(&cluster, "short", json!({"ttl": "2s"}));
    let idle = Rest::create(&cluster, "idle", json!({"dead_letter_expired": true}));
    publish(&cluster, json!({"body": "a", "delay": "4s", "ttl": "3s"}));
    assert_eq!([&short.next()["body"], &own.next()["body"]], ["a", "a"]);
    idle.wait_for_count("dead_lettered", 1);
    assert_eq!(fetch(&cluster, "t.idle.dlq")[0]["headers"]["tidelog-dead-reason"], "expired");
}

#[test]
fn a_length_limit_drops_the_oldest_or_refuses_publishes() {
    let cluster = with_topic(json!({}));
    let dropping = Rest::create(&cluster, "dropping", json!({"max_length": 2}));
    let refusing = Rest::create(&cluster, "refusing", json!({"max_length": 3, "overflow": "reject"}));
    publish(&cluster, plain(&["a", "b", "c"]));
    let refused = cluster.broker().post("/v1/topics/t/messages", json!({"body": "d"})).json(429);
    assert_eq!(refused["error"]["code"], "subscription_full");
    assert_eq!((bodies(&dropping.receive(9)), &dropping.describe()["overflowed"]), (vec!["b", "c"], &json!(1)));
    refusing.settle("ack", [&refusing.next()]);
    publish(&cluster, json!({"body": "d"}));
}

#[test]
fn seek_replays_and_purge_skips() {
    let cluster = with_topic(json!({}));
    publish(&cluster, plain(&["a", "b", "c"]));
    let queue = Rest::create(&cluster, "s", json!({"from": "latest", "at_most_once": true}));
    assert!(queue.receive(9).is_empty());
    queue.post("seek", json!({"to": "earliest"}), 204);
    assert_eq!((bodies(&queue.receive(9)), &queue.describe()["backlog"]), (vec!["a", "b", "c"], &json!(0)));
    run(&mut cluster.cli(&["subscription", "seek", "t", "s", "--to", "1", "--partition", "0"])).success();
    assert_eq!(queue.next()["body"], "b");
    assert_eq!(run(&mut cluster.cli(&["subscription", "purge", "t", "s"])).success().text(), "dropped 1 message\n");
    assert!(queue.receive(9).is_empty());
    run(&mut cluster.cli(&["subscription", "delete", "t", "s"])).success();
    run(&mut cluster.cli(&["subscription", "describe", "t", "s"])).failure(1, &["\"s\""]);
}

#[test]
fn retention_waits_for_what_a_subscription_has_not_settled() {
    let cluster = with_topic(json!({"retention": "1s", "segment_age": "1s"}));
    let holding = Rest::create(&cluster, "holding", json!({}));
    let careless = Rest::create(&cluster, "careless", json!({"holds_retention": false}));
    publish(&cluster, json!({"body": "a"}));
    let partition = || first_partition(&cluster, "t");
    wait_until("the topic to name who holds it back", || partition()["held_by"] == json!(["holding"]));
    cluster.create_topic("unheld", json!({"retention": "1s", "segment_age": "1s"}));
    cluster.broker().post("/v1/topics/unheld/messages", json!({"body": "later"})).json(201);
    wait_until("retention to pass a later message", || first_partition(&cluster, "unheld")["start"] == 1);
    assert_eq!(partition()["start"], 0);
    holding.settle("ack", [&holding.next()]);
    wait_until("retention", || partition()["start"] == 1);
    careless.wait_for_count("removed", 1);
}

#[test]
fn a_topic_can_drop_what_every_subscription_has_settled() {
    let cluster = with_topic(json!({"drop_settled": true, "segment_age": "1s"}));
    let queue = Rest::create(&cluster, "s", json!({}));
    publish(&cluster, json!({"body": "a"}));
    queue.settle("ack", [&queue.next()]);
    wait_until("the message to go", || first_partition(&cluster, "t")["start"] == 1);
}

#[test]
fn work_gives_each_body_to_a_command_and_settles_by_its_exit_status() {
    let cluster = with_topic(json!({}));
    run(&mut cluster.cli(&["subscription", "create", "t", "s", "--mode", "fifo", "--backoff", "0s"])).success();
    let messages = ["$(echo no); `false`", "flaky", "poison"].map(|body| json!({"body": body, "key": "a 'key'"}));
    publish(&cluster, json!(messages));
    let work = |rest: &[&str]| run(cluster.cli(&["work", "t", "s"]).args(rest));
    work(&["--", "/no/such/program"]).failure(1, &["/no/such/program"]);

    let script = r#"body=$(cat); echo "$TIDELOG_MESSAGE_KEY $TIDELOG_MESSAGE_ATTEMPT $body"
        case "$body $TIDELOG_MESSAGE_ATTEMPT" in "flaky 1") exit 1;; poison*) exit 65;; esac"#;
    let output = work(&["--concurrency", "4", "--until-empty", "--", "sh", "-c", script]).success();
    assert_eq!(output.text(), "a 'key' 1 $(echo no); `false`\na 'key' 1 flaky\na 'key' 2 flaky\na 'key' 1 poison\n");
    let described = run(&mut cluster.cli(&["subscription", "describe", "t", "s"])).success();
    assert!(described.text().contains("2 acked"), "{}", described.text());
    assert_eq!(bodies(&fetch(&cluster, "t.s.dlq")), ["poison"]);
}

#[test]
fn work_keeps_a_message_beyond_its_visibility_timeout_and_finishes_it_on_a_signal() {
    let cluster = with_topic(json!({}));
    let queue = Rest::create(&cluster, "s", json!({"visibility_timeout": "2s"}));
    run_with_input(&mut cluster.cli(&["produce", "t"]), b"a\nb\n").success();
    let mut worker = Process::start(cluster.cli(&["work", "t", "s"]).args(["--", "sh", "-c", "cat; sleep 5"]));
    worker.wait_for_stdout("a");
    worker.signal(Signal::TERM);
    assert_eq!(worker.wait().success().text(), "a");
    let left = queue.receive(9);
    assert_eq!((bodies(&left), &left[0]["attempt"]), (vec!["b"], &json!(1)));
}

#[test]
fn bench_drains_what_it_has_published() {
    let cluster = Cluster::dev();
    let output =
        run(&mut cluster.cli(&["bench", "--duration", "1s", "--partitions", "2", "--drain", "--json"])).success();
    let report: Value = serde_json::from_str(output.text()).unwrap();
    assert_eq!(report["drain"]["acked"], report["stored"].as_u64().unwrap() + 2);
}
