//! Groups while members and brokers fail, and while the topic grows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc;
use rustix::process::Signal;
use serde_json::{Value, json};
use tidelog_client::{Client, GroupOptions, Message, ProcessOptions, ProducerOptions, Received};
use tidelog_env::{Env, rpc};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::messages_client::MessagesClient;
use tidelog_proto::wire::v1::publish_stream_response::Outcome;
use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::harness::{Cluster, Process, run, wait_for, wait_until};
use crate::steps::cli;

/// Enough that each of twelve partitions has some.
const KEYS: u64 = 100;

/// Messages whose body is a counter that rises by one for each key.
#[derive(Default)]
struct KeyedLoad {
    sent: AtomicU64,
    is_over: AtomicBool,
}

impl KeyedLoad {
    fn next(&self, source: &str, number: &mut u64) -> Option<(String, String)> {
        let message = (!self.is_over.load(Relaxed))
            .then(|| (format!("{source}-{}", *number % KEYS), (*number / KEYS).to_string()))?;
        *number += 1;
        self.sent.fetch_add(1, Relaxed);
        Some(message)
    }

    async fn by_producer(self: Arc<Self>, servers: Vec<String>) {
        let producer = Client::connect(servers).await.unwrap().producer("t", ProducerOptions::default()).await.unwrap();
        let mut number = 0;
        while let Some((key, counter)) = self.next("client", &mut number) {
            producer.send(Message::new(counter).with_key(key)).await.unwrap();
            if number % 10 == 0 {
                sleep(Duration::from_millis(10)).await;
            }
        }
        producer.flush().await.unwrap();
    }

    /// The broker routes these, and several requests are under way at once.
    async fn by_stream(self: Arc<Self>, server: String) {
        let (requests, queued) = mpsc::unbounded();
        let mut stub = MessagesClient::new(rpc::channel(&Env::real(), &server).unwrap());
        let sending = async move {
            let mut number = 0;
            loop {
                let messages = std::iter::from_fn(|| self.next("stub", &mut number)).take(7);
                let messages = messages.map(|(key, counter)| v1::Message {
                    key: Some(key.into()),
                    body: Some(counter.into()),
                    ..Default::default()
                });
                let publish =
                    v1::PublishRequest { topic: "t".to_owned(), messages: messages.collect(), ..Default::default() };
                if publish.messages.is_empty() {
                    return;
                }
                requests.unbounded_send(v1::PublishStreamRequest { publish: Some(publish) }).unwrap();
                sleep(Duration::from_millis(10)).await;
            }
        };
        let checking = async {
            let mut answers = stub.publish_stream(queued).await.unwrap().into_inner();
            while let Some(answer) = answers.next().await {
                let outcome = answer.unwrap().outcome;
                assert!(
                    matches!(&outcome, Some(Outcome::Published(it)) if it.results.iter().all(|it| it.error.is_none())),
                    "{outcome:?}"
                );
            }
        };
        futures::join!(sending, checking);
    }
}

#[test]
fn a_lagging_group_sees_every_key_in_order_while_its_topic_grows_from_three_to_eight() {
    let (cluster, runtime, load) = (Cluster::start(1, 3, 2), Runtime::new().unwrap(), Arc::<KeyedLoad>::default());
    cluster.create_topic("t", json!({"partitions": 3}));
    let client = runtime.block_on(Client::connect(cluster.servers())).unwrap();
    let publishing = [
        runtime.spawn(load.clone().by_producer(cluster.servers())),
        runtime.spawn(load.clone().by_stream(cluster.servers().remove(0))),
    ];

    // One old partition lags far behind, so a member that went ahead in another would be seen.
    let (counters, is_held) = (Arc::new(Mutex::new(BTreeMap::<_, Vec<u64>>::new())), Arc::new(AtomicBool::new(true)));
    let _members = [(); 3].map(|()| {
        let (counters, is_held, client) = (counters.clone(), is_held.clone(), client.clone());
        let handler = move |Received { partition, offset, message, .. }: Received| {
            let (counters, is_held) = (counters.clone(), is_held.clone());
            async move {
                while partition == 1 && offset.0 == 400 && is_held.load(Relaxed) {
                    sleep(Duration::from_millis(10)).await;
                }
                let counter = str::from_utf8(&message.body.unwrap()).unwrap().parse()?;
                counters.lock().unwrap().entry(message.key).or_default().push(counter);
                Ok::<_, std::num::ParseIntError>(())
            }
        };
        let member = runtime.block_on(client.join("g", ["t"], GroupOptions::default())).unwrap();
        runtime.spawn(member.process(ProcessOptions::default(), handler, std::future::pending()))
    });
    wait_until("a backlog behind the message that is held", || {
        cluster.broker().get("/v1/topics/t").json(200)["partitions"][1]["end"].as_u64() > Some(800)
    });
    run(&mut cluster.cli(&["topic", "grow", "t", "--partitions", "8"])).success();
    wait_until("the group to wait in the new partitions", || {
        let group = cluster.broker().get("/v1/groups/g").json(200);
        (3..8)
            .map(|number| &group["partitions"][number])
            .all(|it| it["waits_for_growth"] == true && it["lag"].as_u64() > Some(100))
    });
    is_held.store(false, Relaxed);
    load.is_over.store(true, Relaxed);
    publishing.into_iter().for_each(|task| runtime.block_on(task).unwrap());

    wait_until("the group to catch up", || cluster.broker().get("/v1/groups/g").json(200)["lag"] == 0);
    let counters = counters.lock().unwrap();
    assert_eq!(counters.values().map(Vec::len).sum::<usize>() as u64, load.sent.load(Relaxed));
    for (key, seen) in counters.iter() {
        assert!(seen.iter().copied().eq(0..seen.len() as u64), "{key:?}: {seen:?}");
    }
}

/// A `tidelog consume` process, and what is known about its output.
struct Printer {
    process: Process,
    /// It was killed or frozen, so it may have printed more than it committed.
    was_hurt: bool,
    /// How many lines it had printed at some moments, with the offsets that were committed before each.
    marks: Vec<(usize, Vec<u64>)>,
}

struct Rota<'a> {
    cluster: &'a Cluster,
    printers: Vec<Printer>,
}

impl Rota<'_> {
    fn group(&self) -> Option<Value> {
        Some(self.cluster.broker().get("/v1/groups/g")).filter(|reply| reply.status == 200).map(|reply| reply.json(200))
    }

    fn committed(&self) -> Vec<u64> {
        let partitions = self.group().and_then(|group| group["partitions"].as_array().cloned());
        partitions.map_or(vec![0; 12], |all| all.iter().map(|it| it["committed"].as_u64().unwrap()).collect())
    }

    fn join(&mut self) {
        let marks = vec![(0, self.committed())];
        let process = Process::start(&mut cli(self.cluster, "consume t --group g --json --session-timeout 3s"));
        self.printers.push(Printer { process, was_hurt: false, marks });
    }

    fn signal(&mut self, printer: usize, signal: Signal) {
        self.printers[printer].was_hurt |= signal != Signal::TERM;
        self.printers[printer].process.signal(signal);
    }

    /// Waits until the group has so many members, and every partition moves on.
    fn settle(&mut self, members: u64) {
        wait_until("the group to settle", || {
            self.group().is_some_and(|it| it["member_count"] == members && it["rebalancing"] == false)
        });
        let before = self.committed();
        wait_until("every partition to move on", || {
            std::iter::zip(self.committed(), &before).all(|(now, before)| now > *before)
        });
        for printer in &mut self.printers {
            printer.marks.push((printer.process.stdout().lines().count(), before.clone()));
        }
    }
}

#[test]
fn twelve_partitions_are_processed_in_key_order_while_members_and_brokers_come_and_go() {
    let (cluster, runtime, load) = (Cluster::start(1, 3, 3), Runtime::new().unwrap(), Arc::<KeyedLoad>::default());
    cluster.create_topic("t", json!({"partitions": 12}));
    let publishing = runtime.spawn(load.clone().by_producer(cluster.servers()));
    let mut rota = Rota { cluster: &cluster, printers: Vec::new() };
    (0..3).for_each(|_| rota.join());
    rota.settle(3);
    for round in 0..2 {
        let [leaving, dying, freezing] = [0, 1, 2].map(|place| 3 * round + place);
        rota.join();
        rota.signal(leaving, Signal::TERM);
        rota.settle(3);
        rota.printers[leaving].process.wait().success();
        cluster.brokers[round].kill();
        rota.signal(dying, Signal::KILL);
        rota.join();
        rota.settle(3);
        cluster.brokers[round].restart();
        rota.signal(freezing, Signal::STOP);
        rota.settle(2);
        cluster.brokers[2].kill();
        rota.signal(freezing, Signal::CONT);
        rota.settle(3);
        cluster.brokers[2].restart();
        rota.join();
        rota.signal(freezing, Signal::KILL);
        rota.settle(3);
    }
    load.is_over.store(true, Relaxed);
    runtime.block_on(publishing).unwrap();
    wait_for("the group to catch up", || rota.group().filter(|group| group["lag"] == 0));

    // By partition and offset: the key, the counter, and how many members printed it that were never hurt.
    let mut printed = BTreeMap::<(u64, u64), (String, u64, usize)>::new();
    for Printer { process, was_hurt, marks } in &mut rota.printers {
        if process.is_running() {
            process.signal(Signal::TERM);
        }
        let (output, mut next) = (process.wait(), BTreeMap::new());
        let whole_lines = output.text().split_inclusive('\n').filter(|line| line.ends_with('\n'));
        for (index, line) in whole_lines.enumerate() {
            let line: Value = serde_json::from_str(line).unwrap();
            let [partition, offset] = ["partition", "offset"].map(|field| line[field].as_u64().unwrap());
            if next.insert(partition, offset + 1) != Some(offset) {
                let (_, committed) = marks.iter().rfind(|(lines, _)| *lines <= index).unwrap();
                assert!(offset >= committed[partition as usize], "{line} was committed before a member started there");
            }
            let (key, counter) =
                (line["key"].as_str().unwrap().to_owned(), line["body"].as_str().unwrap().parse().unwrap());
            let sound_members = &mut printed.entry((partition, offset)).or_insert((key, counter, 0)).2;
            *sound_members += usize::from(!*was_hurt);
            assert!(*sound_members <= 1, "{line} was repeated after a move in good order");
        }
    }
    assert_eq!(printed.len() as u64, load.sent.load(Relaxed));
    let mut counters = BTreeMap::new();
    for (key, counter, _) in printed.values() {
        assert_eq!(counters.insert(key, counter + 1).unwrap_or(0), *counter, "{key}");
    }
    assert_eq!(printed.keys().map(|(partition, _)| partition).collect::<BTreeSet<_>>().len(), 12);
}
