//! Subscriptions while workers and brokers fail, and while the topic grows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use tidelog_client::{Client, ConsumerOptions, Job, Message, Outcome, ProducerOptions, Queue, WorkerOptions};
use tidelog_env::{Env, rpc};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::subscriptions_client::SubscriptionsClient;
use tidelog_proto::wire::v1::work_request::Request;
use tidelog_proto::wire::v1::work_response::Event;
use tokio::runtime::Runtime;
use tokio::time::{sleep, timeout};

use crate::harness::{Cluster, Process, run_with_input, wait_for, wait_until};
use crate::steps::number_lines;
use crate::subscriptions::{Rest, bodies, publish, receipts};

fn cluster(partitions: u32) -> Cluster {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("t", json!({"partitions": partitions}));
    cluster
}

fn produce_numbers(cluster: &Cluster, count: u32) {
    run_with_input(&mut cluster.cli(&["produce", "t"]), number_lines(0..count).as_bytes()).success();
}

fn replace_owner(cluster: &Cluster) {
    let owner = cluster.owner("t", 0);
    owner.kill();
    owner.restart();
}

fn connect(runtime: &Runtime, cluster: &Cluster) -> (Client, Queue) {
    let client = runtime.block_on(Client::connect(cluster.servers())).unwrap();
    let queue = client.queue("t", "s").unwrap();
    (client, queue)
}

fn number(job: &Job) -> u64 {
    str::from_utf8(job.message.body.as_ref().unwrap()).unwrap().parse().unwrap()
}

#[test]
fn exactly_the_unacknowledged_half_returns_after_the_owner_dies() {
    let (cluster, runtime) = (cluster(1), Runtime::new().unwrap());
    let rest = Rest::create(&cluster, "s", json!({"visibility_timeout": "10m"}));
    produce_numbers(&cluster, 100_000);
    let (_client, queue) = connect(&runtime, &cluster);
    let first = runtime.block_on(async {
        let worker = queue.worker(WorkerOptions::default().prefetch(100_000)).await.unwrap();
        for _ in 0..100_000 {
            let job = worker.next().await.unwrap();
            if number(&job).is_multiple_of(2) {
                worker.settle(&job, Outcome::Ack);
            }
        }
        assert_eq!(worker.flush().await.unwrap(), 0);
        worker
    });
    cluster.owner("t", 0).kill();
    runtime.block_on(first.close()).unwrap();

    let mut returned = Vec::new();
    wait_until("the others", || {
        returned.extend(rest.receive(10_000).iter().map(|message| message["offset"].as_u64().unwrap()));
        returned.len() >= 50_000
    });
    returned.sort_unstable();
    assert!(returned.into_iter().eq((1..100_000).step_by(2)));
    assert_eq!((&rest.describe()["backlog"], &rest.describe()["acked"]), (&json!(50_000), &json!(50_000)));
}

#[test]
fn attempts_and_receipts_survive_the_owner() {
    let cluster = cluster(1);
    let queue = Rest::create(&cluster, "s", json!({"backoff": "0s", "visibility_timeout": "10m"}));
    produce_numbers(&cluster, 1);
    for attempt in 1..=5 {
        let message = queue.next();
        assert_eq!(message["attempt"], attempt);
        if attempt == 4 {
            replace_owner(&cluster);
        }
        queue.settle("nack", [&message]);
        if attempt == 2 {
            replace_owner(&cluster);
        }
    }
    queue.wait_for_count("dead_lettered", 1);
}

#[test]
fn state_survives_in_a_queue_log_that_is_trimmed_to_its_open_segment() {
    let cluster = cluster(1);
    let queue = Rest::create(&cluster, "s", json!({"backoff": "0s", "max_attempts": 0, "visibility_timeout": "10m"}));
    produce_numbers(&cluster, 1);
    queue.settle("nack", [&queue.next()]);
    // The new owner starts a segment, and these rounds are enough for a checkpoint in it.
    cluster.owner("t", 0).kill();
    (0..250).for_each(|_| queue.settle("nack", [&queue.next()]));
    cluster.brokers.iter().filter(|broker| !broker.is_running()).for_each(|broker| broker.restart());
    cluster.owner("t", 0).kill();
    assert_eq!(queue.next()["attempt"], 252);
}

#[test]
fn only_the_message_that_crashes_its_workers_becomes_a_dead_letter() {
    let (cluster, runtime) = (cluster(1), Runtime::new().unwrap());
    let rest = Rest::create(&cluster, "s", json!({}));
    produce_numbers(&cluster, 101);
    let open = v1::Open {
        topic: "t".into(),
        subscription: "s".into(),
        credit: Some(v1::Credit { messages: 101, bytes: 0 }),
        ..Default::default()
    };
    let mut stub = SubscriptionsClient::new(
        runtime.block_on(async { rpc::channel(&Env::real(), &cluster.servers()[0]).unwrap() }),
    );
    let mut crashes = 0;
    while rest.describe()["acked"] != 100 || rest.describe()["dead_lettered"] != 1 {
        assert!(crashes <= 5 && rest.describe()["dead_lettered"].as_u64() <= Some(1), "{crashes}: {}", rest.describe());
        let work = async {
            let (requests, queued) = futures::channel::mpsc::unbounded();
            let send = |request| requests.unbounded_send(v1::WorkRequest { request: Some(request) }).unwrap();
            send(Request::Open(open.clone()));
            let mut events = stub.work(queued).await.unwrap().into_inner();
            while let Ok(event) = timeout(Duration::from_secs(2), events.message()).await {
                let Some(Event::Received(received)) = event.unwrap().unwrap().event else { continue };
                for v1::Delivery { message, receipt, .. } in received.deliveries {
                    if message.unwrap().offset == 0 {
                        return 1;
                    }
                    send(Request::Settle(v1::Settlement {
                        action: v1::Action::Ack.into(),
                        receipts: vec![receipt],
                        ..Default::default()
                    }));
                }
            }
            0
        };
        crashes += runtime.block_on(work);
        rest.wait_for_count("in_flight", 0);
    }
    assert_eq!(crashes, 5);
}

#[test]
fn what_a_frozen_worker_holds_returns_though_the_owner_dies_too() {
    let cluster = cluster(1);
    let queue = Rest::create(&cluster, "s", json!({"visibility_timeout": "3s"}));
    produce_numbers(&cluster, 20);
    let mut worker = Process::start(cluster.cli(&["work", "t", "s"]).args(["--concurrency", "20", "--", "sleep", "5"]));
    queue.wait_for_count("in_flight", 20);
    worker.signal(Signal::STOP);
    replace_owner(&cluster);
    for _ in 0..20 {
        queue.post("ack", json!({"receipts": receipts([&queue.next()])}), 204);
    }
    queue.wait_for_count("backlog", 0);
}

#[test]
fn a_standby_takes_over_an_exclusive_subscription_and_a_temporary_one_goes_with_its_workers() {
    let (cluster, runtime) = (cluster(3), Runtime::new().unwrap());
    let (client, queue) = connect(&runtime, &cluster);
    let settings =
        tidelog_client::SubscriptionChange { mode: Some("exclusive".parse().unwrap()), ..Default::default() };
    let options = WorkerOptions::default().temporary(settings);
    let [active, standby] = [(); 2].map(|()| runtime.block_on(queue.worker(options.clone())).unwrap());
    publish(&cluster, (0..6).map(|number| json!({"body": number.to_string(), "key": "k"})).collect());
    runtime.block_on(async {
        let job = active.next().await.unwrap();
        assert!(timeout(Duration::from_millis(300), standby.next()).await.is_err());
        active.settle(&job, Outcome::Ack);
        active.close().await.unwrap();
        for expected in 1..6 {
            let job = standby.next().await.unwrap();
            assert_eq!((number(&job), job.attempt), (expected, 1));
        }
        standby.close().await.unwrap();
    });
    wait_until("the subscription to go", || runtime.block_on(client.subscriptions("t")).unwrap().is_empty());
}

#[test]
fn a_key_waits_for_its_old_partition_after_the_topic_has_grown() {
    let cluster = cluster(1);
    let queue = Rest::create(&cluster, "s", json!({"mode": "fifo", "visibility_timeout": "10m"}));
    let round =
        |body: &str| publish(&cluster, (0..16).map(|key| json!({"body": body, "key": key.to_string()})).collect());
    let gather = |count: usize| {
        let mut all = Vec::new();
        wait_for("messages", || {
            all.extend(queue.receive(99));
            (all.len() >= count).then(|| all.clone())
        })
    };
    round("old");
    cluster.broker().send("PATCH", "/v1/topics/t", json!({"partitions": 4}).to_string()).json(200);
    round("new");
    let old = gather(16);
    assert_eq!(bodies(&old), ["old"; 16]);
    queue.settle("ack", &old[8..]);
    let keys = |messages: &[Value]| messages.iter().map(|it| it["key"].to_string()).collect::<BTreeSet<_>>();
    assert_eq!(keys(&gather(8)), keys(&old[8..]));
    replace_owner(&cluster);
    assert_eq!(queue.receive(99), [Value::Null; 0]);
    queue.settle("ack", &old[..8]);
    assert_eq!(keys(&gather(8)), keys(&old[..8]));
}

const KEYS: u64 = 40;
const MESSAGES: u64 = 1_000;

/// What all workers have seen. A message's body is its number, and its key that number modulo [`KEYS`].
#[derive(Default)]
struct Witness {
    /// Those that a worker has acked or given up, which may or may not have counted.
    finished: BTreeSet<u64>,
    acked: BTreeSet<u64>,
    confirmed: BTreeSet<u64>,
    attempts: BTreeMap<u64, u32>,
    crashes: u32,
    faults: Vec<String>,
}

/// Takes one job at a time, and crashes, nacks or rejects at random.
async fn work_badly(queue: Queue, is_keyed: bool, witness: Arc<Mutex<Witness>>) {
    let random = Env::real().random;
    loop {
        // One at a time, so that no job that this worker has lost can wait here while another worker acks it.
        let worker = queue.worker(WorkerOptions::default().prefetch(1)).await.unwrap();
        loop {
            let job = worker.next().await.unwrap();
            let (number, dice) = (number(&job), random.next_u64() % 100);
            {
                let mut seen = witness.lock().unwrap();
                let latest = seen.attempts.insert(number, job.attempt).unwrap_or(0);
                if seen.confirmed.contains(&number) && job.attempt > latest {
                    seen.faults.push(format!("{number} came again after its ack was confirmed"));
                }
                if is_keyed && number >= KEYS && !seen.finished.contains(&(number - KEYS)) {
                    seen.faults.push(format!("{number} overtook {}", number - KEYS));
                }
                seen.finished.extend((dice >= 20 || job.attempt == 20).then_some(number));
                seen.acked.extend((dice >= 22).then_some(number));
                seen.crashes += u32::from(dice < 4);
            }
            match dice {
                ..4 => break,
                4..20 => worker.settle(&job, Outcome::nack("bad luck")),
                20..22 => worker.settle(&job, Outcome::reject("worse luck")),
                22.. => worker.settle(&job, Outcome::Ack),
            }
            if worker.flush().await.unwrap() == 0 && dice >= 22 {
                witness.lock().unwrap().confirmed.insert(number);
            }
        }
    }
}

fn chaos(mode: &str) {
    let (cluster, runtime, witness) = (cluster(4), Runtime::new().unwrap(), Arc::<Mutex<Witness>>::default());
    let rest = Rest::create(
        &cluster,
        "s",
        json!({"mode": mode, "backoff": "1ms", "max_attempts": 20, "visibility_timeout": "5s"}),
    );
    let (client, queue) = connect(&runtime, &cluster);
    let workers = [(); 20].map(|()| runtime.spawn(work_badly(queue.clone(), mode != "shared", witness.clone())));
    let producer = runtime.block_on(client.producer("t", ProducerOptions::default())).unwrap();
    let publishing = runtime.spawn(async move {
        for number in 0..MESSAGES {
            producer.send(Message::new(number.to_string()).with_key((number % KEYS).to_string())).await.unwrap();
            sleep(Duration::from_millis(2)).await;
        }
        producer.flush().await.unwrap();
    });
    let victims = cluster.brokers.iter().chain(&cluster.bookies[..1]).chain(&cluster.brokers);
    for (round, victim) in (1..).zip(victims) {
        wait_until("progress", || witness.lock().unwrap().finished.len() >= round * 150);
        victim.kill();
        victim.restart();
    }
    runtime.block_on(publishing).unwrap();
    rest.wait_for_count("backlog", 0);
    assert!(workers.iter().all(|worker| !worker.is_finished()), "a worker has failed");

    let dead = runtime.block_on(async {
        let mut consumer = client.consumer("t.s.dlq", ConsumerOptions::default().until_end(true)).await.unwrap();
        let mut dead = BTreeSet::new();
        while let Some(stored) = consumer.next().await.unwrap() {
            let number: u64 = str::from_utf8(&stored.message.body.unwrap()).unwrap().parse().unwrap();
            assert!(dead.insert(number), "{number} is a dead letter twice");
        }
        dead
    });
    let (seen, counts) = (witness.lock().unwrap(), rest.describe());
    assert_eq!(seen.faults, [""; 0]);
    assert!(seen.crashes > 10 && dead.is_disjoint(&seen.confirmed));
    assert_eq!((0..MESSAGES).find(|number| !seen.acked.contains(number) && !dead.contains(number)), None);
    assert_eq!(
        (&counts["dead_lettered"], &counts["acked"]),
        (&json!(dead.len()), &json!(MESSAGES - dead.len() as u64))
    );
}

#[test]
fn twenty_bad_workers_finish_a_shared_queue_while_nodes_die() {
    chaos("shared");
}

#[test]
fn twenty_bad_workers_finish_a_fifo_queue_in_order_while_nodes_die() {
    chaos("fifo");
}

#[test]
fn twenty_bad_workers_finish_a_key_shared_queue_in_order_while_nodes_die() {
    chaos("key_shared");
}

#[test]
fn twenty_bad_workers_finish_an_exclusive_queue_in_order_while_nodes_die() {
    chaos("exclusive");
}
