//! Three zones with a delay between them, in which nodes have names and can move to new addresses.
//!
//! Each node has a network namespace, and each zone a bridge and a subnet. This process routes between them, and is itself
//! in the first. Packets that leave a zone pass through a tunnel device, where they are held, since not every kernel has
//! `netem`. As for a [`Network`](crate::Network), the namespaces for network and mounts must be private.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::time::Instant;
use tun_tap::{Iface, Mode};

use crate::network::{assert_private, host, ip};
use crate::{Cluster, Node, run};

const ZONES: usize = 3;

/// The start of each address, which goes on with the zone. The range is set aside for benchmarks.
const NETWORK: &str = "198.18";

const FIRST_NODE: usize = 11;
const PACKET_BYTES: usize = 1500;

/// The router. A process can have only one.
pub struct Zones {
    /// In the place of `/etc/hosts`.
    names: File,
    places: RefCell<Vec<Place>>,
    crossed_bytes: Arc<AtomicU64>,
}

struct Place {
    name: String,
    zone: usize,
    /// The last part of its address.
    number: usize,
}

impl Zones {
    /// Like [`Cluster::plan`], with a node of each role in each zone.
    pub fn plan(round_trip: Duration) -> (Self, Cluster) {
        assert_private();
        let crossed_bytes = hold_packets(round_trip / 2);
        route_between_zones();
        let mut addresses = (0..).map(|number| format!("node{number}.test:7650"));
        let mut cluster = Cluster::plan_at(|_| addresses.next().unwrap(), ZONES, ZONES, ZONES);
        let path = cluster.sandbox.write("hosts", "");
        run(Command::new("mount").args(["--bind", &path, "/etc/hosts"])).success();

        let mut places = Vec::new();
        for (index, node) in cluster.nodes_mut().enumerate() {
            let (name, zone, number) = (host(&node.address).to_owned(), 1 + index % ZONES, FIRST_NODE + index);
            let link = format!("link add {name} type veth peer name eth0 netns {name}");
            ip(&[], &format!("netns add {name}\n{link}\nlink set {name} master zone{zone} up"));
            node.namespace = Some(format!("/run/netns/{name}"));
            node.set_flag("--listen", "[::]:7650");
            if node.role() != "metadata" {
                node.set_flag("--advertise", &node.address.clone());
            }
            if node.role() == "broker" {
                node.kafka = format!("{name}:9092");
                node.set_flag("--kafka-listen", "[::]:9092");
                node.set_flag("--kafka-advertise", &node.kafka.clone());
            }
            places.push(Place { name, zone, number });
        }
        places.iter().for_each(Place::take_address);
        let zones =
            Self { names: File::options().write(true).open(path).unwrap(), places: places.into(), crossed_bytes };
        zones.update_names();
        (zones, cluster)
    }

    /// The size of all packets that have gone from one zone to another, with their headers.
    pub fn crossed_bytes(&self) -> u64 {
        self.crossed_bytes.load(Relaxed)
    }

    /// Gives a node that is not running a new address. Its name keeps the old one until [`Zones::update_names`].
    pub fn move_node(&self, node: &Node) {
        let mut places = self.places.borrow_mut();
        let number = places.iter().map(|place| place.number).max().unwrap() + 1;
        let place = places.iter_mut().find(|place| place.name == host(&node.address)).unwrap();
        place.number = number;
        place.take_address();
    }

    /// Has every name lead to its node. The file keeps its length, so no lookup finds it cut short.
    pub fn update_names(&self) {
        let line = |Place { name, zone, number }: &Place| format!("{NETWORK}.{zone}.{number:<3} {name}\n");
        let lines = String::from_iter(self.places.borrow().iter().map(line));
        self.names.write_all_at(lines.as_bytes(), 0).unwrap();
    }
}

impl Place {
    fn take_address(&self) {
        let Self { name, zone, number } = self;
        let address = format!("address flush dev eth0\naddress add {NETWORK}.{zone}.{number}/24 dev eth0");
        let route = format!("route add default via {NETWORK}.{zone}.1");
        ip(&["-netns", name], &format!("link set lo up\nlink set eth0 up\n{address}\n{route}"));
    }
}

/// Makes the device `tunnel`, which gives each packet back after `delay`, and counts their bytes. Its threads end with the process.
fn hold_packets(delay: Duration) -> Arc<AtomicU64> {
    let crossed_bytes = Arc::<AtomicU64>::default();
    let counted = crossed_bytes.clone();
    let entrance = Arc::new(Iface::without_packet_info("tunnel", Mode::Tun).expect("/dev/net/tun can be opened"));
    let (exit, (held, due)) = (entrance.clone(), mpsc::sync_channel::<(Instant, Vec<u8>)>(1 << 16));
    let take = move || {
        loop {
            let mut packet = vec![0; PACKET_BYTES];
            let length = entrance.recv(&mut packet).unwrap();
            packet.truncate(length);
            counted.fetch_add(length as u64, Relaxed);
            held.send((Instant::now() + delay, packet)).unwrap();
        }
    };
    let give = move || {
        for (at, packet) in due {
            std::thread::sleep(at.saturating_duration_since(Instant::now()));
            exit.send(&packet).unwrap();
        }
    };
    std::thread::Builder::new().name("tunnel-in".to_owned()).spawn(take).unwrap();
    std::thread::Builder::new().name("tunnel-out".to_owned()).spawn(give).unwrap();
    crossed_bytes
}

/// What is bound for another zone goes into the tunnel, even if it is for this process. What comes out goes its usual way.
fn route_between_zones() {
    // Linux forwards no packet that it has matched to a socket early, as it would the answers to this process.
    let settings = [
        ("ip_forward", 1),
        ("ip_early_demux", 0),
        ("conf/all/rp_filter", 0),
        ("conf/tunnel/rp_filter", 0),
        ("conf/all/accept_local", 1),
    ];
    for (setting, value) in settings {
        std::fs::write(format!("/proc/sys/net/ipv4/{setting}"), value.to_string()).unwrap();
    }
    let mut commands =
        vec!["link set tunnel up txqueuelen 10000\nrule add pref 20 lookup local\nrule delete pref 0".to_owned()];
    for zone in 1..=ZONES {
        commands.push(format!("link add zone{zone} up type bridge\naddress add {NETWORK}.{zone}.1/24 dev zone{zone}"));
        let others = (1..=ZONES).filter(|other| *other != zone).map(|other| format!("zone{other}"));
        for from in others.chain((zone != 1).then(|| "lo".to_owned())) {
            commands.push(format!("rule add pref 10 iif {from} to {NETWORK}.{zone}.0/24 lookup 100"));
        }
        // The kernel must still know its own address in the zone, when it checks a packet's sender.
        commands.push(format!("rule add pref 5 iif lo to {NETWORK}.{zone}.1 lookup local"));
    }
    commands.push(format!("route add default dev tunnel src {NETWORK}.1.1 table 100"));
    ip(&[], &commands.join("\n"));
}
