//! The length limit is the whole subscription's, however its messages are spread.

use super::*;

fn numbered(numbers: std::ops::Range<u32>, partition: Option<u32>) -> Value {
    numbers.map(|number| json!({"body": number.to_string(), "partition": partition})).collect()
}

fn on_three_brokers(partitions: u32) -> Cluster {
    let cluster = Cluster::start(1, 1, 3);
    cluster.create_topic("t", json!({"partitions": partitions, "replicas": 1}));
    cluster
}

#[test]
fn nothing_is_dropped_under_the_limit_by_a_growth_or_in_one_busy_partition() {
    let cluster = with_topic(json!({}));
    let queue = Rest::create(&cluster, "s", json!({"max_length": 1_000}));
    publish(&cluster, numbered(0..800, None));
    run(&mut cluster.cli(&["topic", "grow", "t", "--partitions", "10"])).success();
    assert_eq!(queue.counts(["backlog", "overflowed"]), [800, 0]);
    publish(&cluster, numbered(800..1_000, None));
    assert_eq!(queue.counts(["backlog", "overflowed"]), [1_000, 0]);
}

#[test]
fn over_the_limit_the_oldest_of_all_partitions_go() {
    let cluster = on_three_brokers(6);
    let queue = Rest::create(&cluster, "s", json!({"max_length": 12, "dead_letter_overflowed": true}));
    for (round, partition) in (0..).zip([5, 0, 3, 1, 0]) {
        publish(&cluster, numbered(4 * round..4 * round + 4, Some(partition)));
    }
    wait_until("the limit to be kept with nobody looking", || {
        cluster.broker().get("/v1/topics/t.s.dlq").status == 200 && fetch(&cluster, "t.s.dlq").len() == 8
    });
    let mut kept: Vec<u32> = bodies(&queue.receive(99)).iter().map(|body| body.parse().unwrap()).collect();
    kept.sort_unstable();
    assert_eq!((kept, queue.counts(["overflowed"])), (Vec::from_iter(8..20), [8]));
}

#[test]
fn publishes_are_refused_at_the_limit_and_not_before_whichever_broker_has_them() {
    let cluster = on_three_brokers(10);
    let queue = Rest::create(&cluster, "s", json!({"max_length": 100, "overflow": "reject"}));
    let offer = |count, partition| cluster.broker().post("/v1/topics/t/messages", numbered(0..count, Some(partition)));
    (0..9).for_each(|partition| _ = offer(11, partition).json(201));
    assert_eq!(offer(2, 9).json(429)["error"]["code"], "subscription_full");
    offer(1, 9).json(201);
    (0..10).for_each(|partition| _ = offer(1, partition).json(429));
    queue.settle("ack", &queue.receive(30));
    offer(30, 4).json(201);
    assert_eq!(queue.counts(["backlog"]), [100]);
}

#[test]
fn publishers_that_race_at_one_broker_fill_the_limit_exactly() {
    let cluster = with_topic(json!({"partitions": 4}));
    let queue = Rest::create(&cluster, "s", json!({"max_length": 60, "overflow": "reject"}));
    let address = &cluster.broker().address;
    let is_taken = |_: &u32| {
        crate::harness::request(address, "POST", "/v1/topics/t/messages", br#"{"body": "a"}"#).unwrap().status == 201
    };
    let taken: usize = std::thread::scope(|scope| {
        let publishers = [(); 6].map(|()| scope.spawn(|| (0..20).filter(is_taken).count()));
        publishers.into_iter().map(|publisher| publisher.join().unwrap()).sum()
    });
    assert_eq!((taken, queue.counts(["backlog"])), (60, [60]));
}

#[test]
fn a_full_subscription_refuses_neither_a_repeat_nor_what_its_filter_leaves_out() {
    let cluster = with_topic(json!({}));
    Rest::create(&cluster, "s", json!({"max_length": 2, "overflow": "reject", "filter": {"key": "eu"}}));
    let message = |key, id| json!({"body": "", "key": key, "id": id});
    publish(&cluster, json!([message("us", "1"), message("us", "2"), message("us", "3"), message("eu", "4")]));
    publish(&cluster, json!([message("eu", "4"), message("eu", "5")]));
    publish(&cluster, json!([message("eu", "5"), message("us", "6")]));
    cluster.broker().post("/v1/topics/t/messages", message("eu", "7")).json(429);
}

#[test]
fn a_redrive_waits_for_room_and_drops_nothing() {
    for overflow in ["drop_oldest", "reject"] {
        let cluster = with_topic(json!({"partitions": 2}));
        let queue = Rest::create(&cluster, "s", json!({"overflow": overflow}));
        publish(&cluster, numbered(0..5, Some(0)));
        publish(&cluster, numbered(5..10, Some(1)));
        queue.reject_all(10);
        publish(&cluster, numbered(10..13, Some(1)));
        queue.alter(json!({"max_length": 5}));

        assert_eq!(queue.post("redrive", json!({}), 200), json!({"redriven": 10}));
        queue.wait_for_count("stuck", 8);
        assert_eq!(queue.counts(["ready", "moving", "dead_lettered"]), [5, 8, 0]);
        let handle = |_| Some(queue.next()).inspect(|message| queue.settle("ack", [message]));
        let mut seen: Vec<u32> =
            (0..13).filter_map(handle).map(|it| it["body"].as_str().unwrap().parse().unwrap()).collect();
        seen.sort_unstable();
        assert_eq!((seen, queue.counts(["backlog", "overflowed"])), (Vec::from_iter(0..13), [0, 0]));
        wait_until("the letters to leave their topic", || first_partition(&cluster, "t.s.dlq")["start"] == 10);
    }
}

#[test]
fn subscriptions_that_overflow_into_each_other_come_to_rest_and_lose_nothing() {
    let cluster = with_topic(json!({}));
    cluster.create_topic("u", json!({}));
    let settings = |target| json!({"max_length": 1, "dead_letter_overflowed": true, "dead_letter_topic": target});
    let (one, other) = (Rest::create(&cluster, "s", settings("u")), Rest::of(&cluster, "u", "s", settings("t")));
    cluster.broker().post("/v1/topics/u/messages", json!({"body": "a"})).json(201);
    publish(&cluster, plain(&["b", "c"]));
    one.wait_for_count("stuck", 1);
    assert_eq!(["t", "u"].map(|topic| fetch(&cluster, topic).len()), [2, 1]);
    other.settle("ack", [&other.next()]);
    assert_eq!([&other.next()["body"], &one.next()["body"]], ["b", "c"]);

    let expiring = json!({"ttl": "1s", "dead_letter_expired": true});
    one.alter(expiring.clone());
    let refused = cluster.broker().send("PATCH", &other.path, expiring.to_string()).json(409);
    assert!(refused["error"]["message"].as_str().unwrap().contains("for ever"), "{refused}");
}

#[test]
fn a_file_that_is_larger_than_the_limit_fills_the_queue_with_its_first_lines() {
    let cluster = with_topic(json!({}));
    let queue = Rest::create(&cluster, "s", json!({"max_length": 100, "overflow": "reject"}));
    let lines: Vec<_> = (1..=1_000).map(|number| number.to_string()).collect();
    let produced = run_with_input(&mut cluster.cli(&["produce", "t"]), lines.join("\n").as_bytes());
    produced.failure(1, &["line 101", "max_length"]);
    assert_eq!(bodies(&queue.receive(999)), lines[..100]);
}
