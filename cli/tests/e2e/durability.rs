//! What was confirmed is kept, once and in order, whichever processes die.

use std::io::Write;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tidelog_env::{Env, rpc};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::messages_client::MessagesClient;

use crate::harness::{Cluster, Node, Process, run, run_with_input, wait_for, wait_until};
use crate::steps::retried;

const TOPIC: &str = "orders";
const MESSAGES: &str = "/v1/topics/orders/messages";

/// Numbered lines of varied length.
fn lines(size_bytes: usize) -> Vec<u8> {
    let (mut random, mut text) = (StdRng::seed_from_u64(7), Vec::new());
    for number in 0.. {
        let word = format!(" {:x}", random.random::<u64>());
        writeln!(text, "{number}{}", word.repeat(random.random_range(0..40))).unwrap();
        if text.len() >= size_bytes {
            break;
        }
    }
    text
}

#[track_caller]
fn assert_topic_holds(cluster: &Cluster, text: &[u8]) {
    let consumed = run(&mut cluster.cli(&["consume", TOPIC, "--until-end"])).success().stdout;
    assert_eq!((consumed.len(), Sha256::digest(&consumed)), (text.len(), Sha256::digest(text)));
}

fn fetch(broker: &Node, query: &str) -> Value {
    retried(|| broker.get(&format!("/v1/topics/{TOPIC}/partitions/0/messages?{query}"))).json(200)
}

fn end(cluster: &Cluster) -> u64 {
    fetch(cluster.broker(), "max=1")["end"].as_u64().unwrap()
}

fn bodies(cluster: &Cluster) -> Vec<String> {
    let fetched = fetch(cluster.broker(), "offset=0");
    fetched["messages"].as_array().unwrap().iter().map(|message| message["body"].as_str().unwrap().into()).collect()
}

/// Runs `produce` on `text`, and does `harm` once some of it is stored and before the last of it has been read.
fn produce_despite(cluster: &Cluster, text: &[u8], harm: impl FnOnce()) {
    let before = end(cluster);
    let mut producer = Process::start(&mut cluster.cli(&["produce", TOPIC]));
    let mut stdin = producer.stdin();
    let (early, late) = text.split_at(text.len() / 2);
    // The threads own the pipe and the closure owns the process, so a failure on either side ends the other.
    std::thread::scope(move |scope| {
        let writer = scope.spawn(move || stdin.write_all(early).map(|()| stdin));
        wait_until("the first messages", || !producer.is_running() || end(cluster) > before);
        harm();
        scope.spawn(move || writer.join().unwrap().and_then(|mut stdin| stdin.write_all(late)));
        { producer }.wait().success();
    });
}

#[test]
fn dev_keeps_what_it_confirmed_through_kill_9_and_through_a_graceful_stop() {
    let cluster = Cluster::dev();
    let dev = cluster.broker();
    for (offset, body) in ["placed", "paid", "shipped"].into_iter().enumerate() {
        assert_eq!(dev.post(MESSAGES, json!({"body": body})).json(201)["offset"], offset);
        if offset == 1 {
            dev.stop();
        } else {
            dev.kill();
        }
        dev.restart();
    }
    assert_eq!(bodies(&cluster), ["placed", "paid", "shipped"]);
}

#[test]
fn text_survives_kill_9_of_the_owner_and_a_bookie_and_then_of_everything() {
    let cluster = Cluster::start(3, 3, 3);
    cluster.create_topic(TOPIC, "{}");
    let (text, owner) = (lines(12 << 20), cluster.owner(TOPIC, 0));
    produce_despite(&cluster, &text, || {
        owner.kill();
        cluster.bookies[0].kill();
    });
    assert_topic_holds(&cluster, &text);

    cluster.kill_all();
    cluster.start_all();
    assert_topic_holds(&cluster, &text);
}

#[test]
fn an_owner_that_wakes_from_a_freeze_disturbs_nothing() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic(TOPIC, "{}");
    let (text, owner, other) = (lines(2 << 20), cluster.owner(TOPIC, 0), cluster.non_owner(TOPIC, 0));
    produce_despite(&cluster, &text, || {
        owner.freeze();
        wait_until("the take-over", || {
            let described = retried(|| other.get(&format!("/v1/topics/{TOPIC}"))).json(200);
            described["partitions"][0]["owner"] == other.address
        });
        owner.thaw();
    });
    assert_topic_holds(&cluster, &text);
}

#[test]
fn small_segments_read_back_from_bookies_although_one_is_wiped() {
    let cluster = Cluster::start(1, 3, 1);
    cluster.create_topic(TOPIC, json!({"segment_bytes": "4KiB"}));
    let text = lines(200 << 10);
    let all: Vec<_> = text.split_inclusive(|byte| *byte == b'\n').collect();
    for some in all.chunks(50) {
        run_with_input(&mut cluster.cli(&["produce", TOPIC]), &some.concat()).success();
    }

    // A broker that has just started has nothing in its cache.
    cluster.brokers[0].stop();
    cluster.bookies[1].kill();
    cluster.bookies[1].wipe();
    cluster.start_all();
    assert_topic_holds(&cluster, &text);
    for offset in [0, 49, 50, all.len() / 2, all.len() - 1] {
        let fetched = fetch(cluster.broker(), &format!("offset={offset}&max=1"));
        assert_eq!(fetched["messages"][0]["body"].as_str().unwrap().as_bytes(), all[offset].trim_ascii_end());
    }
}

#[test]
fn a_message_id_is_remembered_through_a_take_over() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic(TOPIC, "{}");
    let publish = |id: &str| {
        retried(|| cluster.broker().post(MESSAGES, json!({"id": id, "body": id}))).json(201)["offset"].clone()
    };
    assert_eq!(["a", "b", "a"].map(publish), [0, 1, 0]);
    cluster.owner(TOPIC, 0).kill();
    assert_eq!(["b", "c", "a"].map(publish), [1, 2, 0]);
    assert_eq!(bodies(&cluster), ["a", "b", "c"]);
}

#[test]
fn a_producers_last_five_batches_get_their_first_offsets_after_a_take_over() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic(TOPIC, "{}");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let publish = |sequence: u32| {
        let request = v1::PublishRequest {
            topic: TOPIC.into(),
            messages: vec![v1::Message { body: Some(sequence.to_string().into()), ..Default::default() }],
            producer: Some(v1::Producer { id: 7, sequence, partitions: 0 }),
            ..Default::default()
        };
        let answer = wait_for("an answer other than \"try again\"", || {
            let answer = runtime.block_on(async {
                let channel = rpc::channel(&Env::real(), &cluster.broker().address).unwrap();
                MessagesClient::new(channel).publish(request.clone()).await
            });
            Some(answer)
                .filter(|answer| !answer.as_ref().is_err_and(|status| status.code() == tonic::Code::Unavailable))
        });
        let result = &answer.unwrap().into_inner().results[0];
        (result.offset.unwrap(), result.duplicate)
    };
    for sequence in 0..5 {
        assert_eq!(publish(sequence), (sequence.into(), false));
    }
    cluster.owner(TOPIC, 0).kill();
    for sequence in 0..6 {
        assert_eq!(publish(sequence), (sequence.into(), sequence < 5));
    }
    assert_eq!(bodies(&cluster), ["0", "1", "2", "3", "4", "5"]);
}
