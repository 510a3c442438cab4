//! A network that can be cut: each node in a network namespace of its own, all on one bridge.
//!
//! The bridge, and so the clients, are in the namespace of this process. That must be a private one, with a private
//! `/run`, as `unshare --net --mount` gives. Then nothing touches the machine's own network, and the kernel removes
//! everything when the last process ends, however it ends.

use std::collections::BTreeSet;
use std::process::Command;

use crate::{Cluster, run, run_with_input};

/// Where this process and the commands that it starts are, for [`Network::drop_packets`].
pub const CLIENT_ADDRESS: &str = "198.18.0.1:0";

/// The start of each address. The range is set aside for benchmarks.
const SUBNET: &str = "198.18.0";

const FIRST_NODE: usize = 11;

/// Packets are dropped on the bridge, so that neither end is told, as when a switch fails.
const FILTER: &str = "
table bridge cuts {
    set pairs { type ipv4_addr . ipv4_addr; }
    chain from_nodes { type filter hook prerouting priority 0; ip saddr . ip daddr @pairs drop; }
    chain from_clients { type filter hook output priority 0; ip saddr . ip daddr @pairs drop; }
}
";

/// The bridge. A process can have only one.
pub struct Network(());

impl Network {
    /// Like [`Cluster::plan`], with each node behind a link of its own.
    pub fn plan(metadata_nodes: usize, bookies: usize, brokers: usize) -> (Self, Cluster) {
        assert_private();
        let bridge = "link set lo up\nlink add hub type bridge\nlink set hub up";
        ip(&[], &format!("{bridge}\naddress add {}/24 dev hub", host(CLIENT_ADDRESS)));
        nft(FILTER);

        let mut addresses = (FIRST_NODE..).map(|number| format!("{SUBNET}.{number}:7650"));
        let mut cluster = Cluster::plan_at(|_| addresses.next().unwrap(), metadata_nodes, bookies, brokers);
        let nodes = cluster.nodes_mut();
        for (number, node) in nodes.enumerate() {
            let name = format!("node{number}");
            let link = format!("link add {name} type veth peer name eth0 netns {name}\nlink set {name} master hub up");
            ip(&[], &format!("netns add {name}\n{link}"));
            let address = format!("address add {}/24 dev eth0", host(&node.address));
            ip(&["-netns", &name], &format!("link set lo up\nlink set eth0 up\n{address}"));
            node.set_variables(&[("TIDELOG_INSECURE", "true".to_owned())]);
            node.namespace = Some(format!("/run/netns/{name}"));
        }
        (Self(()), cluster)
    }

    /// From now on drops every packet from the first address of a pair to the second, and no other. It is one step.
    pub fn drop_packets<'a>(&self, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) {
        let element = |(from, to)| format!("add element bridge cuts pairs {{ {} . {} }}\n", host(from), host(to));
        let elements: BTreeSet<_> = pairs.into_iter().map(element).collect();
        nft(&format!("flush set bridge cuts pairs\n{}", String::from_iter(elements)));
    }
}

pub(crate) fn assert_private() {
    let links = run(Command::new("ip").args(["-oneline", "link", "show", "up"])).success();
    assert!(
        links.text().lines().all(|link| link.contains("LOOPBACK")),
        "this network namespace is in use; run under `unshare --net --mount`"
    );
}

pub(crate) fn host(address: &str) -> &str {
    address.rsplit_once(':').expect("an address is HOST:PORT").0
}

pub(crate) fn ip(options: &[&str], commands: &str) {
    run_with_input(Command::new("ip").args(options).args(["-batch", "-"]), format!("{commands}\n").as_bytes())
        .success();
}

fn nft(commands: &str) {
    run_with_input(Command::new("nft").args(["--file", "-"]), commands.as_bytes()).success();
}
