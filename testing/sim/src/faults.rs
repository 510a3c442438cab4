//! What can be done to a cluster. A fault lasts for as long as its [`Fault`] is kept.

use std::rc::Rc;
use std::time::Duration;

use tidelog_env::disk;
use tidelog_test_disk::{Failure, MemoryDisk};

use crate::bucket::Weather;
use crate::cluster::{CLIENTS, Cluster};
use crate::links::Cut;
use crate::node::{DISK_LATENCY, Node, Role};
use crate::seams::RESOLVER;

/// The most that a message takes on a healthy link.
pub(crate) const LATENCY: Duration = Duration::from_millis(15);

/// Heals when dropped.
#[must_use = "the fault ends when this is dropped"]
#[derive(Default)]
pub(crate) struct Fault(Vec<Box<dyn FnOnce()>>);

impl Fault {
    fn ending_with(heal: impl FnOnce() + 'static) -> Self {
        Self(vec![Box::new(heal)])
    }

    /// Both faults as one.
    pub(crate) fn and(mut self, mut other: Self) -> Self {
        self.0.append(&mut other.0);
        self
    }

    /// Keeps the fault for `duration`.
    pub(crate) async fn lasting(self, duration: Duration) {
        tokio::time::sleep(duration).await;
    }
}

impl FromIterator<Fault> for Fault {
    fn from_iter<I: IntoIterator<Item = Fault>>(faults: I) -> Self {
        faults.into_iter().fold(Self::default(), Self::and)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|heal| heal());
    }
}

impl Cluster {
    /// kill -9: connections close, and what was written is still in the page cache.
    pub(crate) fn kill(&self, node: &Rc<Node>) -> Fault {
        tracing::info!(node.host, "killed");
        self.end_process(node, MemoryDisk::crash_process);
        keep_down(node)
    }

    pub(crate) fn kill_all(&self, role: Role) -> Fault {
        self.all(role).iter().map(|node| self.kill(node)).collect()
    }

    /// The machine falls silent, and what it has not flushed is lost or torn.
    pub(crate) fn cut_power(&self, node: &Rc<Node>) -> Fault {
        tracing::info!(node.host, "loses power");
        self.end_process(node, MemoryDisk::crash);
        self.isolate(node, Cut::Drop).and(keep_down(node))
    }

    /// The node comes back on its old address with an empty disk.
    pub(crate) fn wipe(&self, node: &Rc<Node>) -> Fault {
        tracing::info!(node.host, "wiped");
        self.end_process(node, MemoryDisk::wipe);
        keep_down(node)
    }

    /// SIGTERM.
    pub(crate) fn stop(&self, node: &Rc<Node>) -> Fault {
        tracing::info!(node.host, "told to stop");
        node.lifecycle.borrow().stop();
        keep_down(node)
    }

    /// Nothing gets in or out until the fault ends, and then all arrives late.
    pub(crate) fn freeze(&self, node: &Node) -> Fault {
        self.isolate(node, Cut::Hold)
    }

    pub(crate) fn isolate(&self, node: &Node, cut: Cut) -> Fault {
        self.cut(&node.host, self.hosts_but(node), cut)
    }

    pub(crate) fn cut_from_metadata(&self, node: &Node, cut: Cut) -> Fault {
        self.cut(&node.host, hosts(&self.all(Role::Metadata)), cut)
    }

    pub(crate) fn cut(&self, from: &str, to: impl IntoIterator<Item = String>, cut: Cut) -> Fault {
        let (from, to): (_, Vec<_>) = (from.to_owned(), to.into_iter().filter(|to| to != from).collect());
        tracing::info!(from, ?to, ?cut, "cut");
        to.iter().for_each(|to| self.links.borrow_mut().cut(&from, to, cut));
        let links = self.links.clone();
        Fault::ending_with(move || {
            tracing::info!(from, ?to, ?cut, "mended");
            to.iter().for_each(|to| links.borrow_mut().mend(&from, to, cut));
        })
    }

    /// Messages to and from the node take up to `latency`.
    pub(crate) fn delay(&self, node: &Node, latency: Duration) -> Fault {
        tracing::info!(node.host, ?latency, "delayed");
        let (errands, host, others) = (self.errands.clone(), node.host.clone(), self.hosts_but(node));
        let set = move |latency| {
            let (host, others) = (host.clone(), others.clone());
            errands.push(move |sim| {
                others.iter().for_each(|other| sim.set_link_max_message_latency(&*host, &**other, latency))
            });
        };
        set(latency);
        Fault::ending_with(move || set(LATENCY))
    }

    /// Every message between two nodes takes `latency`, and a new connection `setup` beside that. This is for good.
    pub(crate) fn spread_out(&self, latency: Duration, setup: Duration) {
        tracing::info!(?latency, ?setup, "the nodes are far apart");
        RESOLVER.with_borrow_mut(|resolver| resolver.delay = setup);
        let hosts = hosts(&self.nodes);
        self.errands.push(move |sim| {
            let pairs = hosts.iter().flat_map(|one| hosts.iter().map(move |other| (one, other)));
            pairs
                .filter(|(one, other)| one < other)
                .for_each(|(one, other)| sim.set_link_latency(&**one, &**other, latency));
        });
    }

    /// No new connection reaches the node, as when it has moved and its name has not.
    pub(crate) fn stale_name(&self, node: &Node) -> Fault {
        tracing::info!(node.host, "has a stale name");
        let host = node.host.clone();
        RESOLVER.with_borrow_mut(|resolver| resolver.stale.insert(host.clone()));
        Fault::ending_with(move || _ = RESOLVER.with_borrow_mut(|resolver| resolver.stale.remove(&host)))
    }

    pub(crate) fn slow_disk(&self, node: &Rc<Node>, latency: Duration) -> Fault {
        tracing::info!(node.host, ?latency, "has a slow disk");
        node.disk.set_latency(latency / 2..=latency);
        let node = node.clone();
        Fault::ending_with(move || node.disk.set_latency(DISK_LATENCY))
    }

    /// Something else fills the node's file system.
    pub(crate) fn fill_disk(&self, node: &Rc<Node>) -> Fault {
        tracing::info!(node.host, "has a full disk");
        self.filled.borrow_mut().insert(node.host.clone());
        node.may_fail.set(true);
        node.disk.set_capacity(node.disk.used_bytes());
        let node = node.clone();
        Fault::ending_with(move || node.disk.set_capacity(1 << 40))
    }

    pub(crate) fn fail_disk(&self, node: &Rc<Node>, failure: Failure, calls: u32) -> Fault {
        tracing::info!(node.host, ?failure, calls, "has I/O errors");
        node.may_fail.set(true);
        node.disk.fail_next(failure, calls);
        let node = node.clone();
        Fault::ending_with(move || node.disk.fail_next(failure, 0))
    }

    /// The object store has the trouble that `kind` picks.
    pub(crate) fn store_weather(&self, kind: fn(&mut Weather) -> &mut u32) -> Fault {
        tracing::info!("the object store has trouble");
        let weather = self.store.weather.clone();
        *kind(&mut weather.lock()) += 1;
        Fault::ending_with(move || *kind(&mut weather.lock()) -= 1)
    }

    /// Flips a bit of something that a bookie has stored, or cuts its file there.
    pub(crate) fn rot(&self, bookie: &Node, truncate: bool) {
        // Without its identity, a bookie refuses to start; that is the same as a wiped disk.
        let files: Vec<_> = bookie.disk.files().into_iter().filter(|(path, _)| !path.ends_with("identity")).collect();
        let Some((path, _)) = (!files.is_empty()).then(|| self.dice.pick(&files)) else { return };
        let bytes = disk::read_file(&bookie.disk, &path).unwrap_or_default();
        let used: Vec<u64> = (0..).zip(bytes).filter(|(_, byte)| *byte != 0).map(|(position, _)| position).collect();
        if used.is_empty() {
            return;
        }
        let position = self.dice.pick(&used);
        tracing::info!(bookie.host, ?path, position, truncate, "rots");
        let rotted = match truncate {
            true => bookie.disk.truncate(&path, position),
            false => bookie.disk.flip_bit(&path, position * 8 + self.dice.between(0..=7)),
        };
        rotted.expect("the file was just read");
    }

    fn hosts_but(&self, node: &Node) -> Vec<String> {
        hosts(&self.nodes).into_iter().chain([CLIENTS.to_owned()]).filter(|host| *host != node.host).collect()
    }
}

pub(crate) fn hosts(nodes: &[Rc<Node>]) -> Vec<String> {
    nodes.iter().map(|node| node.host.clone()).collect()
}

fn keep_down(node: &Rc<Node>) -> Fault {
    node.kept_down.update(|faults| faults + 1);
    let node = node.clone();
    Fault::ending_with(move || node.kept_down.update(|faults| faults - 1))
}
