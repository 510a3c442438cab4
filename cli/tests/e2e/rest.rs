//! The REST API, as `docs/rest.md` describes it.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Cluster, Node, Reply, request, wait_until};

const TOPIC: &str = "/v1/topics/orders";
const PUBLISH: &str = "/v1/topics/orders/messages";
const FETCH: &str = "/v1/topics/orders/partitions/0/messages";

/// Asserts an error's status and code, and that its message names the `cause`.
#[track_caller]
fn assert_refused(reply: Reply, status: u16, code: &str, cause: &str) {
    let error = &reply.json(status)["error"];
    assert_eq!(error["code"], code, "{error}");
    assert!(error["message"].as_str().unwrap().contains(cause), "{cause:?} is missing from {error}");
}

#[track_caller]
fn bodies(broker: &Node, query: &str) -> Value {
    let fetched = broker.get(&format!("{FETCH}?{query}")).json(200);
    fetched["messages"].as_array().unwrap().iter().map(|message| message["body"].clone()).collect()
}

/// Starts a publish by hand, for what an HTTP library would not send.
fn start_publish(broker: &Node, framing: &str) -> TcpStream {
    let mut connection = TcpStream::connect(&broker.address).unwrap();
    write!(connection, "POST {PUBLISH} HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n\r\n").unwrap();
    connection
}

fn read_status(connection: &mut TcpStream) -> String {
    let mut line = [0; "HTTP/1.1 200".len()];
    connection.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line["HTTP/1.1 ".len()..]).into_owned()
}

#[test]
fn a_topic_changed_through_one_broker_shows_through_another() {
    let cluster = Cluster::start(1, 1, 2);
    let (first, second) = (&cluster.brokers[0], &cluster.brokers[1]);
    let settings = json!({"partitions": 2, "replicas": 1, "retention": "90m", "segment_bytes": "1MiB"});
    assert_refused(first.post(PUBLISH, json!({"body": "early"})), 404, "topic_not_found", "orders");
    assert_refused(first.put(TOPIC, ""), 409, "not_enough_bookies", "3");
    let created = first.put(TOPIC, &settings).json(201);
    assert_eq!((&created["retention"], &created["segment_bytes"]), (&json!("90m"), &json!(1 << 20)));
    assert_eq!(second.put(TOPIC, &settings).json(200)["id"], created["id"]);
    assert_refused(second.put(TOPIC, json!({"replicas": 1, "partitions": 5})), 409, "topic_exists", "orders");

    first.send("PATCH", TOPIC, r#"{"partitions": 3}"#).json(200);
    assert_eq!(
        second.post(PUBLISH, json!({"body": "a", "partition": 2})).json(201),
        json!({"partition": 2, "offset": 0})
    );
    assert_refused(second.send("PATCH", TOPIC, r#"{"partitions": 1}"#), 409, "conflict", "only grow");
    for broker in [first, second] {
        let partitions = broker.get(TOPIC).json(200)["partitions"].take();
        assert_eq!([0, 1, 2].map(|number| partitions[number]["end"].as_u64()), [Some(0), Some(0), Some(1)]);
        assert_eq!(broker.get("/v1/topics").json(200)["topics"][0]["partitions"][2]["owner"], partitions[2]["owner"]);
    }

    first.send("DELETE", TOPIC, "").json(204);
    assert_refused(second.get(TOPIC), 404, "topic_not_found", "orders");
    assert_eq!(second.get("/v1/topics").json(200), json!({"topics": []}));
    first.put(TOPIC, &settings).json(201);
    assert_eq!(first.post(PUBLISH, json!({"body": "b", "partition": 1})).json(201)["offset"], 0);
}

#[test]
fn topics_and_groups_are_listed_whole_or_by_the_page() {
    let cluster = Cluster::dev();
    let broker = cluster.broker();
    for name in ["c", "a", "b"] {
        broker.put(&format!("/v1/topics/{name}"), "").json(201);
        broker.put(&format!("/v1/topics/{name}/partitions/0/offsets/{name}"), json!({"committed": 0})).json(204);
    }
    for kind in ["topics", "groups"] {
        let names = |query: &str| -> Value {
            let listed = broker.get(&format!("/v1/{kind}{query}")).json(200);
            listed[kind].as_array().unwrap().iter().map(|item| item["name"].clone()).collect()
        };
        let pages = ["", "?max=2", "?max=2&after=b", "?after=c"].map(names);
        assert_eq!(pages, [json!(["a", "b", "c"]), json!(["a", "b"]), json!(["c"]), json!([])]);
        assert_refused(broker.get(&format!("/v1/{kind}?max=0")), 400, "invalid_argument", "`max`");
    }
}

#[test]
fn a_message_comes_back_as_it_was_published() {
    let cluster = Cluster::dev();
    let broker = cluster.broker();
    let timestamp = "2026-01-31T12:00:00.250Z";
    let mut messages = [
        json!({"key": "clé", "body": "a\n\"b\"", "headers": {"one": "1", "many": ["x", null, {"base64": "/w=="}]}}),
        json!({"key_base64": "/wA=", "body_base64": "gIE=", "headers": {}, "id": "m-1", "priority": 9}),
        json!({"key": "", "body": null, "headers": {}}),
    ];
    for (offset, message) in messages.iter_mut().enumerate() {
        message["timestamp"] = timestamp.into();
        assert_eq!(broker.post(PUBLISH, &message).json(201), json!({"partition": 0, "offset": offset}));
        (message["partition"], message["offset"]) = (0.into(), offset.into());
    }
    assert_eq!(broker.get(FETCH).json(200), json!({"messages": messages, "next_offset": 3, "end": 3}));

    broker.post(PUBLISH, r#"{"body": {"total": 1.10}}"#).json(201);
    assert_eq!(bodies(broker, "offset=3"), json!([r#"{"total": 1.10}"#]));
}

#[test]
fn an_array_is_spread_by_key_and_answered_in_order() {
    let cluster = Cluster::dev();
    cluster.create_topic("orders", json!({"partitions": 12}));
    let messages = ["kafka", "1234", "kafka"].map(|key| json!({"key": key, "body": key}));
    let places = [(4, 0), (0, 0), (4, 1)].map(|(partition, offset)| json!({"partition": partition, "offset": offset}));
    assert_eq!(cluster.broker().post(PUBLISH, json!(messages)).json(201), json!(places));

    let [first, second] = [(); 2].map(|()| cluster.broker().post(PUBLISH, r#"[{"body": 1}, {"body": 2}]"#).json(201));
    assert_eq!(first[0]["partition"], first[1]["partition"]);
    assert_ne!(first[0]["partition"], second[0]["partition"]);
}

#[test]
fn a_repeated_id_is_stored_once_also_across_a_take_over() {
    let cluster = Cluster::start(1, 1, 2);
    cluster.create_topic("orders", json!({"replicas": 1}));
    let broker = cluster.non_owner("orders", 0);
    let [a, b] = ["a", "b"].map(|id| json!({"id": id, "body": id}));
    broker.post(PUBLISH, &a).json(201);
    let repeated = |offset| json!({"partition": 0, "offset": offset, "duplicate": true});
    let answer = broker.post(PUBLISH, json!([a, b, b])).json(201);
    assert_eq!(answer, json!([repeated(0), {"partition": 0, "offset": 1}, repeated(1)]));

    cluster.owner("orders", 0).kill();
    assert_eq!(cluster.owner("orders", 0).post(PUBLISH, &b).json(201), repeated(1));
    assert_eq!(bodies(broker, ""), json!(["a", "b"]));
}

#[test]
fn weaker_acks_promise_less_and_store_the_same() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("orders", "{}");
    let broker = cluster.non_owner("orders", 0);
    let publish = |acks| broker.post(&format!("{PUBLISH}?acks={acks}"), json!({"body": acks}));
    assert_eq!(publish("one").json(201), json!({"partition": 0, "offset": 0}));
    assert_eq!(publish("none").json(202), json!({"partition": 0}));
    // Until the first message is confirmed, offset 1 is past the end.
    assert_eq!(bodies(broker, "offset=0&max=1&wait=1m"), json!(["one"]));
    assert_eq!(bodies(broker, "offset=1&wait=1m"), json!(["none"]));
    assert_eq!(publish("majority").json(201), json!({"partition": 0, "offset": 2}));
}

#[test]
fn a_fetch_starts_where_it_is_told_and_keeps_to_its_limits() {
    let cluster = Cluster::dev();
    let broker = cluster.broker();
    for batch in [[1, 2, 3], [4, 5, 6]] {
        let messages = batch.map(|hour| json!({"body": hour, "timestamp": format!("2026-01-31T0{hour}:00:00Z")}));
        broker.post(PUBLISH, json!(messages)).json(201);
    }
    let cases = [
        ("offset=2&max=3", json!(["3", "4", "5"])),
        ("offset=earliest&max_bytes=1", json!(["1"])),
        ("offset=latest", json!([])),
        ("offset=6&wait=10ms", json!([])),
        ("time=2026-01-31T04:30:00Z", json!(["5", "6"])),
        ("time=2026-01-31T03:00:00+01:00&max=1", json!(["2"])),
        ("time=2030-01-01T00:00:00Z", json!([])),
    ];
    for (query, expected) in cases {
        assert_eq!(bodies(broker, query), expected, "{query}");
    }
    let error = &broker.get(&format!("{FETCH}?offset=7")).json(416)["error"];
    assert_eq!([&error["code"], &error["start"], &error["end"]], [&json!("offset_out_of_range"), &json!(0), &json!(6)]);
}

#[test]
fn an_answer_stays_under_four_mebibytes_or_holds_one_message() {
    let cluster = Cluster::dev();
    let broker = cluster.broker();
    // Each of these bytes takes six in JSON.
    let escaped = json!({"body": "\u{1}".repeat(256 << 10)});
    broker.post(PUBLISH, json!([escaped, escaped, escaped, {"body": "x".repeat(8 << 20)}])).json(201);
    for (offset, next_offset) in [(0, 2), (2, 3), (3, 4)] {
        assert_eq!(broker.get(&format!("{FETCH}?offset={offset}")).json(200)["next_offset"], next_offset);
    }
}

#[test]
fn a_waiting_fetch_is_answered_by_the_next_message() {
    let cluster = Cluster::start(1, 1, 2);
    cluster.create_topic("orders", json!({"replicas": 1}));
    let address = &cluster.non_owner("orders", 0).address;
    std::thread::scope(|scope| {
        // From the latest offset, only a message that is published while it waits can answer it.
        let waiting = scope.spawn(|| request(address, "GET", &format!("{FETCH}?offset=latest&wait=5m"), b""));
        wait_until("the fetch to be answered", || {
            cluster.broker().post(PUBLISH, json!({"body": "awaited"})).json(201);
            waiting.is_finished()
        });
        assert_eq!(waiting.join().unwrap().unwrap().json(200)["messages"][0]["body"], "awaited");
    });
}

#[test]
fn a_bad_publish_names_its_cause_and_leaves_nothing_behind() {
    let cluster = Cluster::dev();
    let broker = cluster.broker();
    let after_a_good_one = |bad: &str| format!(r#"[{{"key": "k", "body": "good"}}, {bad}]"#);
    let nested = format!(r#"{{"body": {}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let oversized = json!({"body": "x".repeat((8 << 20) + 1)}).to_string();
    let cases = [
        (r#"{"body": "cut"#, 400, "invalid_argument", "not valid JSON"),
        (r#"{"bdoy": "x"}"#, 400, "invalid_argument", "message 1: unknown field \"bdoy\"; did you mean `body`?"),
        (r#"{"body": "x", "priority": 10}"#, 400, "invalid_argument", "`priority` must be 0 to 9"),
        (r#"{"body": "x", "partition": 1}"#, 404, "partition_not_found", "not 1"),
        (&nested, 400, "invalid_argument", "nested more than 128 levels"),
        (&oversized, 413, "too_large", "the limit is 8 MiB"),
    ];
    let refuse_all = || {
        for (bad, status, code, cause) in cases {
            assert_refused(broker.post(PUBLISH, after_a_good_one(bad)), status, code, cause);
        }
    };
    refuse_all();
    assert_eq!(broker.get("/v1/topics").json(200), json!({"topics": []}));

    cluster.create_topic("orders", "{}");
    refuse_all();
    broker.send("PATCH", TOPIC, r#"{"compact": true}"#).json(200);
    assert_refused(broker.post(PUBLISH, after_a_good_one(r#"{"body": 1}"#)), 400, "invalid_argument", "needs a key");
    assert_eq!(broker.post(PUBLISH, json!({"key": "k", "body": "first"})).json(201)["offset"], 0);
}

#[test]
fn a_bad_path_query_or_method_gets_a_json_error() {
    let cluster = Cluster::dev();
    let broker = cluster.broker();
    cluster.create_topic("orders", "");
    let invalid = |reply, cause| assert_refused(reply, 400, "invalid_argument", cause);
    invalid(broker.put("/v1/topics/a%20b", ""), "not a valid topic name");
    invalid(broker.post("/v1/topics/..%2Fup/messages", json!({"body": 1})), "not a valid topic name");
    invalid(broker.get("/v1/topics/%ff"), "not UTF-8");
    invalid(broker.put("/v1/topics/other", json!({"partition": 2})), "did you mean `partitions`?");
    invalid(broker.post(&format!("{PUBLISH}?acks=all"), json!({"body": 1})), "majority, one or none");
    invalid(broker.get("/v1/topics/orders/partitions/first/messages"), "the partition");
    let queries = [
        ("ofset=1", "did you mean `offset`?"),
        ("max=1&max=2", "appears twice"),
        ("offset=-1", "`offset`"),
        ("max=0", "1 to 100000 messages"),
        ("wait=5", "not a duration"),
        ("offset=0&time=2026-01-31T00:00:00Z", "not both"),
    ];
    for (query, cause) in queries {
        invalid(broker.get(&format!("{FETCH}?{query}")), cause);
    }
    assert_refused(broker.get("/v1/topics/orders/partitions/1/messages"), 404, "partition_not_found", "0 to 0");
    assert_refused(broker.get("/v1/topic"), 404, "not_found", "/v1/topic");
    let wrong_method = broker.get(PUBLISH);
    assert_eq!(wrong_method.headers["allow"], "POST");
    assert_refused(wrong_method, 405, "method_not_allowed", "GET");
}

#[test]
fn a_route_does_nothing_if_it_is_sent_what_it_would_not_heed() {
    let cluster = Cluster::dev();
    let broker = cluster.broker();
    broker.post(PUBLISH, json!({"body": 1})).json(201);
    broker.put("/v1/topics/orders/partitions/0/offsets/g", json!({"committed": 1})).json(204);
    let invalid = |reply, cause| assert_refused(reply, 400, "invalid_argument", cause);
    for (method, path) in
        [("DELETE", "/v1/topics/orders"), ("DELETE", "/v1/groups/g"), ("POST", "/v1/topics/orders/offload")]
    {
        invalid(broker.send(method, path, r#"{"dry_run": true}"#), "unknown field");
        invalid(broker.send(method, &format!("{path}?dry_run=true"), ""), "unknown query parameter");
    }
    invalid(broker.post("/v1/groups/g/seek", json!({"to": 0, "topic": "orders", "partitions": []})), "is empty");
    assert_eq!(broker.get("/v1/topics/orders/partitions/0/offsets/g").json(200)["committed"], 1);
    broker.send("DELETE", "/v1/groups/g", "{}").json(204);
}

#[test]
fn an_oversized_or_compressed_request_is_refused_however_it_is_sent() {
    let cluster = Cluster::dev();
    let broker = cluster.broker();
    assert_refused(broker.post(PUBLISH, " ".repeat(48 << 20)), 413, "too_large", "32 MiB");
    assert_eq!(read_status(&mut start_publish(broker, "Content-Length: 999999999999")), "413");
    assert_eq!(read_status(&mut start_publish(broker, "Content-Length: 9\r\nContent-Encoding: gzip")), "400");

    for (mebibytes, status) in [(33, "413"), (3, "201")] {
        let mut chunked = start_publish(broker, "Transfer-Encoding: chunked");
        let padding = format!("100000\r\n{}\r\n", " ".repeat(1 << 20)).repeat(mebibytes);
        chunked.write_all((padding + "a\r\n{\"body\":1}\r\n0\r\n\r\n").as_bytes()).unwrap();
        assert_eq!(read_status(&mut chunked), status);
    }
    assert_eq!(bodies(broker, ""), json!(["1"]));
}

#[test]
fn stalled_uploads_hold_up_no_small_publish_and_lose_their_room() {
    let cluster = Cluster::dev();
    let broker = cluster.broker();
    let large = || start_publish(broker, "Content-Length: 33554432\r\nExpect: 100-continue");
    let mut stalled = [large(), large()];
    assert_eq!(stalled.each_mut().map(read_status), ["100", "100"]);
    let mut waiting = large();
    broker.post(PUBLISH, json!({"body": "x".repeat(1 << 20)})).json(201);
    assert_eq!(read_status(&mut waiting), "429");

    for mut connection in stalled {
        let mut answer = String::new();
        connection.read_to_string(&mut answer).unwrap();
        assert!(answer.contains("the request stalled"), "{answer}");
    }
    assert_eq!(read_status(&mut large()), "100");
}

#[test]
fn the_cluster_tells_what_is_wrong_even_without_metadata() {
    let cluster = Cluster::start(1, 3, 1);
    cluster.create_topic("orders", "{}");
    let describe = || cluster.broker().get("/v1/cluster").json(200);
    let healthy = describe();
    assert_eq!((&healthy["problems"], healthy["nodes"].as_array().unwrap().len()), (&json!([]), 5));

    cluster.bookies[0].kill();
    let down = format!("{} is down", cluster.bookies[0].address);
    wait_until("the bookie to be reported", || describe()["problems"].to_string().contains(&down));
    cluster.metadata[0].kill();
    assert!(describe()["problems"][0].as_str().unwrap().starts_with("metadata has no leader"));
    assert_eq!(cluster.broker().get("/v1/topics").json(200)["topics"][0]["name"], "orders");
}
