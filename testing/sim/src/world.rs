//! Sets a simulation up and steps it. The scenario runs inside, on the clients' host.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use turmoil::Sim;

use crate::bucket::SimulatedStore;
use crate::cluster::{CLIENTS, Cluster};
use crate::dice::Dice;
use crate::node::{Node, Role};
use crate::scenarios::Scenario;

/// Every host runs once a tick, so this is also the least that a message takes.
const TICK: Duration = Duration::from_millis(5);

/// A scenario that has not ended by then hangs.
const LIMIT: Duration = Duration::from_secs(3600);

type Errand = Box<dyn FnOnce(&mut Sim<'_>)>;

/// What can be done only between steps, such as crashing a host.
#[derive(Clone, Default)]
pub(crate) struct Errands(Rc<RefCell<Vec<Errand>>>);

impl Errands {
    /// Has `errand` done before any host runs again.
    pub(crate) fn push(&self, errand: impl FnOnce(&mut Sim<'_>) + 'static) {
        self.0.borrow_mut().push(Box::new(errand));
    }
}

/// Replaces the C library's randomness. It comes before all else, so that nothing but the seed decides what is drawn.
pub(crate) fn seed_process(seed: u64) {
    mad_turmoil::rand::set_rng(StdRng::seed_from_u64(seed));
    // A thread's first hash map draws its keys. Whether logging or the cluster makes that one must not matter.
    std::hint::black_box(std::hash::RandomState::new());
}

/// Runs a scenario to its end, and tells how long that took in simulated time. Once for each process.
pub(crate) fn simulate(scenario: &'static Scenario, seed: u64) -> turmoil::Result<Duration> {
    let _clocks = mad_turmoil::time::SimClocksGuard::init();
    let dice = Dice::new(seed);
    let shape = (scenario.shape)(&dice);
    tracing::info!(?shape);

    let mut sim = turmoil::Builder::new()
        .rng_seed(seed)
        .tick_duration(TICK)
        .simulation_duration(LIMIT)
        .max_message_latency(crate::faults::LATENCY)
        .tcp_capacity(1 << 16)
        .enable_random_order()
        .build();
    let counts = [(Role::Metadata, shape.metadata_nodes), (Role::Bookie, shape.bookies), (Role::Broker, shape.brokers)];
    let places = counts.into_iter().flat_map(|(role, count)| (1..=count).map(move |number| (role, number)));
    let store = SimulatedStore::new(Dice::new(dice.between(0..=u64::MAX - 1)));
    let nodes: Vec<_> = places.map(|(role, number)| Node::new(role, number, shape, &store, &dice)).collect();
    for node in nodes.iter().cloned() {
        sim.host(node.host.clone(), move || node.clone().live());
    }

    let errands = Errands::default();
    let inside = errands.clone();
    sim.client(CLIENTS, async move {
        Cluster::host(nodes, store, shape, dice, inside, scenario.run)
            .await
            .map_err(|error| format!("{error:#}").into())
    });
    while !sim.step()? {
        errands.0.take().into_iter().for_each(|errand| errand(&mut sim));
    }
    let elapsed = sim.elapsed();
    // Dropping the hosts would run destructors outside the simulation, and the process is about to end.
    std::mem::forget(sim);
    Ok(elapsed)
}
