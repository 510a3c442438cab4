//! A byte that is flipped on any hop is found before its message is delivered. The disk's turn is in the bookie's own tests.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use crate::harness::{Cluster, Node, Output, Process, run, run_with_input};
use crate::steps::{cli, first_partition};

/// It stands once in the message.
const MARK: &[u8] = b"pay 100 to";

/// How many more times the mark is to be changed, on the way to some nodes and on the way from them.
#[derive(Clone, Default)]
struct Flips {
    inward: Arc<AtomicU32>,
    outward: Arc<AtomicU32>,
}

impl Flips {
    /// Puts a proxy before a node, and has the node advertise that under `flag`.
    fn before(&self, node: &mut Node, flag: &str, address: &str) {
        node.set_flag(flag, address);
        let (listener, target, flips) = (TcpListener::bind(address).unwrap(), node.address.clone(), self.clone());
        in_background(move || {
            for caller in listener.incoming().flatten() {
                let Ok(node) = TcpStream::connect(&target) else { continue };
                pass_on(&caller, &node, &flips.inward);
                pass_on(&node, &caller, &flips.outward);
            }
        });
    }
}

fn in_background(job: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().spawn(job).unwrap();
}

fn pass_on(from: &TcpStream, to: &TcpStream, left: &Arc<AtomicU32>) {
    let (mut from, mut to, left) = (from.try_clone().unwrap(), to.try_clone().unwrap(), left.clone());
    in_background(move || {
        let mut buffer = vec![0; 1 << 20];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if let Some(at) = buffer[..count].windows(MARK.len()).position(|bytes| bytes == MARK)
                && left.try_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok()
            {
                buffer[at + 4] = b'9';
            }
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        drop(to.shutdown(Shutdown::Both));
    });
}

#[track_caller]
fn with_flips<T>(left: &AtomicU32, count: u32, step: impl FnOnce() -> T) -> T {
    left.store(count, SeqCst);
    let outcome = step();
    assert_eq!(left.load(SeqCst), 0, "the message has not come that way");
    outcome
}

#[test]
fn a_flipped_byte_is_found_on_every_hop() {
    let mut cluster = Cluster::plan(1, 3, 1).with_flag("broker", "--tail-cache-size", "0");
    let (at_broker, at_bookies) = (Flips::default(), Flips::default());
    at_broker.before(&mut cluster.brokers[0], "--advertise-client", &cluster.sandbox.address());
    cluster.bookies.iter_mut().for_each(|bookie| at_bookies.before(bookie, "--advertise", &cluster.sandbox.address()));
    let cluster = cluster.started();
    run(&mut cli(&cluster, "topic create orders")).success();
    run(&mut cli(&cluster, "subscription create orders bank")).success();
    run(&mut cli(&cluster, "subscription create orders ledger --mode fifo")).success();
    // So large that no hop copies it.
    let line = [MARK, &[b'.'; 200_000], b"\n"].concat();
    let produce = || run_with_input(&mut cli(&cluster, "produce orders"), &line);
    let consume = || -> Output { run(&mut cli(&cluster, "consume orders --until-end")) };

    with_flips(&at_broker.inward, 1, produce).failure(1, &["checksum"]);
    assert_eq!(first_partition(&cluster, "orders")["end"], 0);
    // Were it stored as it has come, no copy would be good.
    with_flips(&at_bookies.inward, 3, produce).success();
    assert!(with_flips(&at_bookies.outward, 1, consume).success().stdout == line);
    assert!(with_flips(&at_broker.outward, 1, consume).failure(1, &["damaged"]).stdout.is_empty());
    // The first gets a run, and the second a single message.
    for subscription in ["bank", "ledger"] {
        let mut command = cli(&cluster, &format!("work orders {subscription} -- head -c 10"));
        let work = || Process::start(&mut command).wait_for_stdout(" to");
        assert_eq!(with_flips(&at_broker.outward, 1, work).as_bytes(), MARK);
    }
}

#[test]
fn a_flipped_byte_is_found_between_two_brokers() {
    let (mut cluster, between) = (Cluster::plan(1, 3, 2), Flips::default());
    for broker in &mut cluster.brokers {
        broker.set_flag("--advertise-client", &broker.address.clone());
        // Between zones, a fetch's bytes would come from a bookie.
        broker.set_flag("--zone", "zone-1");
        between.before(broker, "--advertise", &cluster.sandbox.address());
    }
    let cluster = cluster.started();
    run(&mut cli(&cluster, "topic create orders")).success();
    run(&mut cli(&cluster, "subscription create orders bank")).success();
    let (forwarder, body) = (cluster.non_owner("orders", 0), str::from_utf8(MARK).unwrap());
    let publish = || forwarder.post("/v1/topics/orders/messages", json!({"body": body}));
    let fetch = || forwarder.get("/v1/topics/orders/partitions/0/messages?offset=0");
    let receive = || forwarder.post("/v1/topics/orders/subscriptions/bank/receive", json!({"wait": "1m"}));

    assert!(with_flips(&between.inward, 1, publish).json(400).to_string().contains("checksum"));
    assert_eq!(first_partition(&cluster, "orders")["end"], 0);
    publish().json(201);
    assert_eq!(with_flips(&between.outward, 1, fetch).json(200)["messages"][0]["body"], body);
    assert_eq!(with_flips(&between.outward, 1, receive).json(200)["messages"][0]["body"], body);
}
