//! The cluster that the model is compared with. All its nodes share one process, as they do under `tidelog dev`.
//!
//! Neither its network nor its disks take time, so a call is over before any timer fires. Its wall clock stands still
//! until a step moves it, so the model knows to the millisecond when a message is due, times out or expires.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use futures::future::LocalBoxFuture;
use tidelog_env::Env;
use tidelog_env::clock::Clock;
use tidelog_env::random::Random;
use tidelog_proto::Timestamp;
use tidelog_test_disk::MemoryDisk;

use super::network::Loopback;
use crate::bucket::SimulatedStore;
use crate::cluster::until;
use crate::dice::Dice;
use crate::door::Door;
use crate::node::{Node, Process, Role, Shape};
use crate::seams;

const HOST: &str = "machine";

/// A crash comes at the end of a tick. Nothing else depends on its length.
const TICK: Duration = Duration::from_millis(50);

const START_MILLIS: u64 = 1_800_000_000_000;

struct StillClock(AtomicU64);

impl Clock for StillClock {
    fn now(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.0.load(Ordering::Relaxed))
    }
}

pub(super) struct Machine {
    pub(super) shape: Shape,
    pub(super) store: SimulatedStore,
    nodes: Vec<Rc<Node>>,
    clock: Arc<StillClock>,
    network: Loopback,
    dice: Dice,
    doors: RefCell<Vec<Door>>,
    /// Set to ask for a crash, and cleared once that has happened.
    is_crashing: Cell<bool>,
}

impl Machine {
    /// Runs `script` to its end, and tells how long that took in simulated time. The script outlives crashes.
    pub(super) fn simulate(
        seed: u64,
        shape: Shape,
        dice: Dice,
        script: impl FnOnce(Rc<Self>) -> LocalBoxFuture<'static, Result<()>>,
    ) -> turmoil::Result<Duration> {
        let _clocks = mad_turmoil::time::SimClocksGuard::init();
        let store = SimulatedStore::new(Dice::new(dice.next_u64()));
        let counts =
            [(Role::Metadata, shape.metadata_nodes), (Role::Bookie, shape.bookies), (Role::Broker, shape.brokers)];
        let places = counts.into_iter().flat_map(|(role, count)| (1..=count).map(move |number| (role, number)));
        let nodes: Vec<_> = places.map(|(role, number)| Node::new(role, number, shape, &store, &dice)).collect();
        nodes.iter().for_each(|node| node.disk.set_latency(Duration::ZERO..=Duration::ZERO));
        let (clock, (network, doors, is_crashing)) = (Arc::new(StillClock(START_MILLIS.into())), Default::default());
        let machine = Rc::new(Self { shape, store, nodes, clock, network, dice, doors, is_crashing });

        let (script, outcome) = (Rc::new(RefCell::new(script(machine.clone()))), Rc::new(Cell::new(None)));
        let (mut sim, ended) = (turmoil::Builder::new().rng_seed(seed).tick_duration(TICK).build(), outcome.clone());
        sim.host(HOST, move || {
            let (script, ended) = (script.clone(), ended.clone());
            poll_fn(move |context| script.borrow_mut().as_mut().poll(context).map(|it| ended.set(Some(it))).map(Ok))
        });
        let outcome = loop {
            sim.step()?;
            if let Some(outcome) = outcome.take() {
                break outcome;
            }
            if machine.is_crashing.take() {
                sim.bounce(HOST);
            }
        };
        let elapsed = sim.elapsed();
        // Dropping the host would run destructors outside the simulation, and the process is about to end.
        std::mem::forget((sim, machine));
        outcome.map(|()| elapsed).map_err(|error| format!("{error:#}").into())
    }

    pub(super) fn now(&self) -> Timestamp {
        self.clock.now().into()
    }

    pub(super) fn advance_clock(&self, by: Duration) {
        self.clock.0.fetch_add(by.as_millis() as u64, Ordering::Relaxed);
    }

    pub(super) fn env(&self, disk: &MemoryDisk) -> Env {
        let simulated = seams::env(disk, &Arc::default(), Dice::new(self.dice.next_u64()));
        Env { network: Arc::new(self.network.clone()), clock: self.clock.clone(), ..simulated }
    }

    pub(super) fn nodes(&self) -> &[Rc<Node>] {
        &self.nodes
    }

    pub(super) fn all(&self, role: Role) -> Vec<Rc<Node>> {
        self.nodes.iter().filter(|node| node.role == role).cloned().collect()
    }

    /// A door of any broker.
    pub(super) fn door(&self) -> Door {
        self.dice.pick(&self.doors.borrow())
    }

    /// The door of the broker on this host.
    pub(super) fn door_at(&self, host: &str) -> Option<Door> {
        let place = self.all(Role::Broker).iter().position(|broker| broker.host == host)?;
        self.doors.borrow().get(place).cloned()
    }

    /// Starts every node, and waits until all serve.
    pub(super) async fn start(&self) -> Result<()> {
        self.nodes.iter().for_each(|node| self.spawn(node));
        self.until_ready().await
    }

    /// Ends every node at the same moment. Whatever they had not written to their disks is gone.
    pub(super) async fn crash(&self) {
        self.is_crashing.set(true);
        // No waker is needed: the process that follows begins by polling the script.
        poll_fn(|_| if self.is_crashing.get() { Poll::Pending } else { Poll::Ready(()) }).await;
        self.nodes.iter().for_each(|node| node.disk.crash_process());
    }

    /// Stops one node as SIGTERM does, and starts it again.
    pub(super) async fn restart(&self, node: &Rc<Node>) -> Result<()> {
        stop(node).await?;
        self.spawn(node);
        self.until_ready().await
    }

    /// Stops a metadata node, and starts another in its place that waits to join the group.
    pub(super) async fn start_empty(&self, node: &Rc<Node>) -> Result<()> {
        stop(node).await?;
        node.disk.wipe();
        node.joins.set(true);
        self.spawn(node);
        tokio::time::sleep(Duration::from_millis(500)).await;
        Ok(())
    }

    fn spawn(&self, node: &Rc<Node>) {
        node.lifecycle.take();
        node.process.replace(Process::Running);
        let (node, env) = (node.clone(), self.env(&node.disk));
        tokio::task::spawn_local(async move {
            let outcome = node.run_role(env).await;
            assert!(outcome.is_ok(), "{} exited: {outcome:?}", node.host);
            node.process.replace(Process::Exited(None));
        });
    }

    async fn until_ready(&self) -> Result<()> {
        until("every node is ready", async || self.nodes.iter().all(|node| node.is_ready())).await?;
        let env = self.env(&MemoryDisk::new(0));
        self.doors.replace(self.all(Role::Broker).iter().map(|broker| Door::of(&env, broker)).collect());
        Ok(())
    }
}

async fn stop(node: &Node) -> Result<()> {
    node.lifecycle.borrow().stop();
    until("the node has stopped", async || *node.process.borrow() != Process::Running).await?;
    node.disk.crash_process();
    Ok(())
}
