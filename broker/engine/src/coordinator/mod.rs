//! The coordinators of transactions.
//!
//! A transactional id belongs to one of 16 coordinators, by its hash. Each is a partition of a hidden topic, and so is
//! owned, fenced and taken over like any other. Its [`host`] keeps its [`machine`] in that partition's journal.
//!
//! A transaction tells its coordinator of each part before it does anything there. The decision is one confirmed entry,
//! and all else is [`finishing`], which a successor can do again. A part whose transaction no coordinator knows is
//! found among the [`orphans`].

mod finishing;
mod host;
mod machine;
mod orphans;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tidelog_metadata::{COORDINATORS, Catalog, Command, KafkaEdit, Partition};
use tidelog_proto::wire::coordinator::v1::ask_request::Question;
use tidelog_proto::wire::coordinator::v1::{AskRequest, AskResponse, Join};
use tidelog_proto::wire::state::v1::{Holder, Parts};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, LogKind, Result, TopicSettings, TransactionId};
use tokio::time::{Instant, sleep};
use twox_hash::XxHash3_128;

use self::host::Host;
pub(crate) use self::machine::{id_of, not_live, restore_for_fuzzing};
use crate::partition::moved;
use crate::queue::{Queues, RETRY};
use crate::routing::{Joining, Route, Router};
use crate::timing;

/// How many there are. Producer ids and journals depend on it, so it never changes.
pub(crate) const COUNT: u8 = 16;

/// The catalog may change thousands of times a second, and a question does not wait for the follower.
const CATALOG_PAUSE: Duration = Duration::from_millis(20);

/// The coordinators of this broker, and the way to the others. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Coordinators {
    router: Router,
    queues: Queues,
    /// For their journals, should this broker be the one to create them.
    replicas: u32,
    /// `None` once the broker has stopped.
    hosts: Arc<Mutex<Option<BTreeMap<u8, Host>>>>,
}

/// The coordinator of a transactional id.
pub(crate) fn coordinator_of(name: &str) -> u8 {
    (XxHash3_128::oneshot(name.as_bytes()) % u128::from(COUNT)) as u8
}

/// The coordinator that has given a transaction its id. An id that a client has made up also leads to one.
pub(crate) fn coordinator_for(id: TransactionId) -> u8 {
    id.producer.coordinator() % COUNT
}

/// A coordinator's partition, once there are any.
pub(crate) fn partition_of(catalog: &Catalog, coordinator: u8) -> Option<&Partition> {
    catalog.partition(*catalog.coordinators()?.partitions.get(usize::from(coordinator))?)
}

/// Whether a coordinator has ever stored anything.
pub(crate) fn has_journal(record: &Partition) -> bool {
    record.next_segment(LogKind::Queues).number > 0
}

pub(crate) fn holder_of(transaction: &v1::Transaction) -> Option<Holder> {
    Some(Holder { producer: transaction.producer, epoch: transaction.epoch })
}

impl Coordinators {
    pub(crate) fn new(router: Router, queues: Queues, replicas: u32) -> Self {
        Self { router, queues, replicas, hosts: Arc::new(Mutex::new(Some(BTreeMap::new()))) }
    }

    /// Creates their partitions, unless those exist. A cluster that has no transactions never has them.
    pub(crate) async fn create(&self) -> Result<()> {
        if self.router.catalog().coordinators().is_some() {
            return Ok(());
        }
        self.router.require_format_2("a transaction")?;
        let settings = TopicSettings { partitions: COUNT.into(), replicas: self.replicas, ..TopicSettings::default() };
        let create =
            Command::CreateTopic { name: COORDINATORS.to_owned(), settings, token: 0, kafka: KafkaEdit::default() };
        let failed = |error: Error| match error.code {
            ErrorCode::OutcomeUnknown => Error::unavailable(error.message),
            _ => error,
        };
        self.router
            .metadata()
            .propose(create)
            .await
            .map(drop)
            .map_err(|error| failed(error.into()).within("transactions cannot be set up"))
    }

    /// Has a coordinator answer, through any change of owner. After a transient error, an earlier try may have counted.
    pub(crate) fn ask(&self, coordinator: u8, question: Question) -> BoxFuture<'_, Result<AskResponse>> {
        Box::pin(async move {
            self.create().await?;
            let is_decision = matches!(question, Question::End(_) | Question::Force(_));
            let request = AskRequest { coordinator: coordinator.into(), question: Some(question) };
            let (deadline, mut backoff, mut in_doubt) = (Instant::now() + timing::OWNER_PATIENCE, RETRY, false);
            loop {
                let error = match self.ask_owner(request.clone()).await {
                    Ok(answer) => return Ok(answer),
                    Err(error) => error,
                };
                let is_final = !error.code.is_transient() || error.code == ErrorCode::Overloaded;
                in_doubt |= is_decision && !is_final && error.code != ErrorCode::NotOwner;
                let tells_outcome = matches!(error.code, ErrorCode::TransactionAborted | ErrorCode::TransactionExpired);
                match is_final || Instant::now() >= deadline {
                    false => backoff.pause(self.router.env()).await,
                    true if in_doubt && !tells_outcome => {
                        return Err(Error::outcome_unknown(format!(
                            "the transaction may or may not have ended so: {error}"
                        )));
                    }
                    true if is_final => return Err(error),
                    true => return Err(Error::unavailable(error.message).within("the transaction's coordinator")),
                }
            }
        })
    }

    async fn ask_owner(&self, request: AskRequest) -> Result<AskResponse> {
        let catalog = self.router.catalog();
        let owner = partition_of(&catalog, request.coordinator as u8).and_then(|record| catalog.node(record.owner?));
        match owner.ok_or_else(moved)? {
            owner if owner.id == self.router.id() => self.answer(request).await,
            owner => self.router.remotely(owner, self.router.coordinators_at(&owner.address)?.ask(request)).await,
        }
    }

    /// Answers for a coordinator that this broker owns.
    pub(crate) async fn answer(&self, AskRequest { coordinator, question }: AskRequest) -> Result<AskResponse> {
        let question =
            question.ok_or_else(|| Error::invalid("the question is of a kind that this release does not know"))?;
        let catalog = self.router.catalog();
        let serving = self.host(partition_of(&catalog, coordinator as u8).ok_or_else(moved)?).ok_or_else(moved)?;
        drop(catalog);
        serving.await?.answer(question).await
    }

    /// Adds parts to a transaction, or `only_checks` that it has them. Returns its number.
    pub(crate) async fn join(&self, transaction: &v1::Transaction, parts: Parts, only_checks: bool) -> Result<u64> {
        let join =
            Join { name: transaction.name.clone(), holder: holder_of(transaction), parts: Some(parts), only_checks };
        Ok(self.ask(coordinator_of(&transaction.name), Question::Join(join)).await?.number)
    }

    /// The coordinator of this partition once it is loaded, if this broker owns that. It is started if need be.
    fn host(&self, record: &Partition) -> Option<impl Future<Output = Result<Arc<host::Serving>>> + use<>> {
        let (mut hosts, number) = (self.hosts.lock(), record.number as u8);
        let hosts = hosts.as_mut().filter(|_| record.owner == Some(self.router.id()))?;
        if hosts.get(&number).is_none_or(|host| host.epoch < record.epoch) {
            hosts.insert(number, Host::start(self, number, self.router.owned(record)?));
        }
        Some(hosts[&number].serving())
    }

    /// Starts the coordinators that this broker is given, and looks for orphans. Dropping the future ends them all.
    pub(crate) async fn follow_catalog(self) {
        struct EndAll<'a>(&'a Coordinators);

        impl Drop for EndAll<'_> {
            fn drop(&mut self) {
                let ended = self.0.hosts.lock().take();
                drop(ended);
            }
        }

        let (_end_all, mut catalogs) = (EndAll(&self), self.router.metadata().watch());
        drop(catalogs.wait_for(|catalog| catalog.coordinators().is_some()).await);
        let _sweeping = tidelog_env::spawn(self.clone().abort_orphans());
        catalogs.mark_changed();
        while catalogs.changed().await.is_ok() {
            let catalog = catalogs.borrow_and_update().clone();
            for record in (0..COUNT).filter_map(|number| partition_of(&catalog, number)) {
                if has_journal(record) {
                    drop(self.host(record));
                }
                self.hosts.lock().iter_mut().for_each(|hosts| follow(hosts, record));
            }
            drop(catalog);
            sleep(CATALOG_PAUSE).await;
        }
    }
}

fn follow(hosts: &mut BTreeMap<u8, Host>, record: &Partition) {
    match hosts.get(&(record.number as u8)) {
        Some(host) if host.epoch < record.epoch => drop(hosts.remove(&(record.number as u8))),
        Some(host) => host.handle_catalog(),
        None => {}
    }
}

impl Joining for Coordinators {
    fn join<'a>(&'a self, route: &'a Route, transaction: &'a v1::Transaction) -> BoxFuture<'a, Result<u64>> {
        let parts = Parts { partitions: vec![route.partition_id().0], ..Parts::default() };
        Box::pin(self.join(transaction, parts, route.is_added))
    }
}
