//! The client of the metadata service.
//!
//! One task finds the leader and follows its catalog, and calls go to whichever leader that task has found. So a call
//! to a leader that froze is given up as soon as the watch's keep-alives stop. Heartbeats find the leader on their own.

mod follow;
mod heartbeat;
mod locate;
mod propose;
mod reach;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_env::backoff::Backoff;
use tidelog_env::rpc::{BadAddress, check_address};
use tidelog_env::{Env, Task};
use tidelog_proto::{Error, ErrorCode, NodeId, Release};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

pub use self::heartbeat::Registered;
use self::locate::Stub;
use self::propose::Lane;
use crate::wire::pb;
use crate::{Catalog, Command, MetadataError, Outcome, Refusal, Registration, Report, Status};

const STATUS_PATIENCE: Duration = Duration::from_secs(2);

const READ_PATIENCE: Duration = Duration::from_secs(5);

/// More than all the commits and notes that a cluster may hold.
const READ_BYTES: usize = 512 << 20;

/// Long enough for a new member to be sent a large catalog.
const REPLACE_PATIENCE: Duration = Duration::from_secs(120);

const RETRY: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));

/// A handle on the metadata service. Cheap to clone; its tasks end with the last clone.
#[derive(Clone)]
pub struct MetadataClient {
    view: Arc<View>,
    commands: Lane,
    reads: Lane,
    _tasks: Arc<[Task; 3]>,
}

/// What the client knows, shared by its tasks.
struct View {
    env: Env,
    /// The addresses that the client was given. They are tried for as long as it lives.
    seeds: Vec<String>,
    is_bookie: bool,
    members: watch::Sender<BTreeMap<u64, String>>,
    catalog: watch::Sender<Arc<Catalog>>,
    /// The leader whose catalog is being followed, or why there is none.
    leader: watch::Sender<Result<Stub, String>>,
    /// An entry of the Raft log that the catalog and all answers rest on. It shows a metadata node whether it has gone back in time.
    seen: Mutex<Option<pb::LogId>>,
    superseded: watch::Sender<Option<Error>>,
}

impl MetadataClient {
    /// Waits, however long it takes, for a first catalog. Any one member's address is enough to find the others.
    pub async fn connect(env: &Env, addresses: &[String]) -> Result<Self, BadAddress> {
        Self::start(env, addresses, false).await
    }

    /// The same, for catalogs without groups, subscriptions and tokens.
    pub async fn connect_as_bookie(env: &Env, addresses: &[String]) -> Result<Self, BadAddress> {
        Self::start(env, addresses, true).await
    }

    async fn start(env: &Env, addresses: &[String], is_bookie: bool) -> Result<Self, BadAddress> {
        if addresses.is_empty() {
            return Err(BadAddress(String::new()));
        }
        addresses.iter().try_for_each(|address| check_address(address))?;
        let view = Arc::new(View {
            env: env.clone(),
            seeds: addresses.to_vec(),
            is_bookie,
            members: watch::Sender::default(),
            catalog: watch::Sender::default(),
            leader: watch::Sender::new(Err("no member has answered yet".to_owned())),
            seen: Mutex::default(),
            superseded: watch::Sender::default(),
        });
        let (commands, proposing) = Lane::start(view.clone());
        let (reads, reading) = Lane::start(view.clone());
        let following = tidelog_env::spawn(follow::run(view.clone()));
        view.catalog_at(1).await;
        Ok(Self { view, commands, reads, _tasks: Arc::new([proposing, reading, following]) })
    }

    /// The latest catalog seen. It never goes back.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.view.catalog.borrow().clone()
    }

    /// Tells of later catalogs. A slow receiver skips some.
    pub fn watch(&self) -> watch::Receiver<Arc<Catalog>> {
        self.view.catalog.subscribe()
    }

    /// Whether a leader's catalog is being followed at this moment.
    pub fn is_in_touch(&self) -> bool {
        self.view.leader.borrow().is_ok()
    }

    /// Completes once no leader's catalog is being followed.
    pub(crate) async fn out_of_touch(&self) {
        // `self` holds the sender, so the channel cannot close.
        drop(self.view.leader.subscribe().wait_for(Result::is_err).await);
    }

    /// Completes, with the reason, once the catalog that this client has is known to be of a past that has been given up.
    pub async fn superseded(&self) -> Error {
        let why = self.view.superseded.subscribe().wait_for(Option::is_some).await.ok().and_then(|why| why.clone());
        why.expect("the client holds the sender, so the channel cannot close")
    }

    /// Has the leader decide a command, trying for about five seconds. Concurrent calls share one proposal.
    ///
    /// Once it is done or refused, [`Self::catalog`] is at least as new as the one it was decided on, with its effect.
    pub async fn propose(&self, command: Command) -> Result<Outcome, MetadataError> {
        self.commands.call(&self.view, Some(command)).await
    }

    /// Proposes a command until it is done or refused, however long that takes.
    pub async fn propose_until_decided(&self, command: Command) -> Result<Outcome, Refusal> {
        loop {
            // Each failure has taken seconds already, so this loop needs no pause.
            match self.propose(command.clone()).await {
                Ok(outcome) => return Ok(outcome),
                Err(MetadataError::Refused(refusal)) => return Err(refusal),
                Err(MetadataError::Unavailable(_) | MetadataError::OutcomeUnknown(_)) => {}
            }
        }
    }

    /// A catalog with everything that was committed before the call. Concurrent calls share one round trip.
    pub async fn sync(&self) -> Result<Arc<Catalog>, MetadataError> {
        self.reads.call(&self.view, None).await.map_err(changed_nothing)?;
        Ok(self.catalog())
    }

    /// The same, with these groups' latest commits and their notes, which [`Self::catalog`] lacks.
    pub async fn sync_groups(&self, groups: Vec<String>) -> Result<Arc<Catalog>, MetadataError> {
        self.read(pb::ReadRequest { groups, ..Default::default() }).await
    }

    /// The same, with a bookie's progress.
    pub async fn sync_progress(&self, bookie: NodeId) -> Result<Arc<Catalog>, MetadataError> {
        self.read(pb::ReadRequest { bookies: vec![bookie.0], ..Default::default() }).await
    }

    async fn read(&self, request: pb::ReadRequest) -> Result<Arc<Catalog>, MetadataError> {
        // In the first format all is followed, and the leader may not know this call.
        if self.catalog().format() < Release::FORMAT_2 {
            let catalog = self.sync().await?;
            if catalog.format() < Release::FORMAT_2 {
                return Ok(catalog);
            }
        }
        let asked = self.view.insist(READ_PATIENCE, |leader| {
            let request = pb::ReadRequest { cluster: self.view.cluster(), ..request.clone() };
            async move { leader.max_decoding_message_size(READ_BYTES).read(request).await }
        });
        let pb::ReadResponse { version, changes } = asked.await.map_err(changed_nothing)?;
        let lost = |_| MetadataError::Unavailable("the leader was lost before its catalog arrived".to_owned());
        timeout(READ_PATIENCE, self.view.catalog_at(version)).await.map_err(lost)?;
        let mut catalog = Catalog::clone(&self.catalog());
        for change in changes {
            catalog.apply(change.try_into().map_err(|error: Error| MetadataError::Unavailable(error.message))?);
        }
        Ok(Arc::new(catalog))
    }

    /// The leader's view of the Raft members, and the bookies' latest reports. Gives up after about two seconds.
    pub async fn status(&self) -> Result<Status, MetadataError> {
        let request = pb::GetStatusRequest { cluster: self.view.cluster() };
        let asked = self.view.insist(STATUS_PATIENCE, |mut leader| async move { leader.get_status(request).await });
        let status = asked.await.map_err(changed_nothing)?.try_into();
        status.map_err(|error: Error| MetadataError::Unavailable(error.message))
    }

    /// The Raft members' addresses as last known, for when [`Self::status`] fails.
    pub fn members(&self) -> BTreeMap<u64, String> {
        self.view.members.borrow().clone()
    }

    /// Puts the metadata node `new_id`, which waits at `new_address` to join, in the place of the member `old_id`.
    /// The two ids may be the same. Safe to repeat.
    pub async fn replace_member(&self, old_id: u64, new_id: u64, new_address: &str) -> Result<(), MetadataError> {
        let cluster = self.view.cluster();
        let replaced = self.view.insist(REPLACE_PATIENCE, |mut leader| {
            let request = pb::ReplaceMetadataNodeRequest { cluster, old_id, new_id, new_address: new_address.into() };
            async move { leader.replace_metadata_node(request).await }
        });
        replaced.await.map(drop)
    }

    /// Waits until the members find a server at `address` that is [known](tidelog_node::server::Server::known_as) by it.
    pub async fn until_reached(&self, address: &str) {
        reach::until_reached(&self.view, address).await;
    }

    /// Registers a node, and keeps it up with heartbeats from a thread of their own until the result is dropped.
    pub fn register(&self, registration: Registration, report: watch::Receiver<Report>) -> io::Result<Registered> {
        heartbeat::start(self.view.clone(), registration, report)
    }
}

fn changed_nothing(error: MetadataError) -> MetadataError {
    match error {
        MetadataError::OutcomeUnknown(why) => MetadataError::Unavailable(why),
        other => other,
    }
}

impl View {
    fn cluster(&self) -> u64 {
        self.catalog.borrow().counters().cluster.0
    }

    /// Notes why this client's node must stop, and returns that.
    fn supersede(&self, why: impl Into<String>) -> Error {
        let why = Error::new(ErrorCode::Conflict, why.into());
        self.superseded.send_replace(Some(why.clone()));
        why
    }

    fn witness(&self, committed: Option<pb::LogId>) {
        let mut seen = self.seen.lock();
        *seen = [*seen, committed].into_iter().flatten().max_by_key(|entry| entry.index);
    }

    async fn catalog_at(&self, version: u64) {
        // `self` holds the sender, so the channel cannot close.
        drop(self.catalog.subscribe().wait_for(|catalog| catalog.version() >= version).await);
    }

    /// Makes one call to the leader, once there is one. It is given up at `deadline`, or when that leader is lost.
    async fn attempt<T, F>(&self, deadline: Instant, call: impl FnOnce(Stub) -> F) -> Result<T, Error>
    where
        F: Future<Output = tonic::Result<tonic::Response<T>>>,
    {
        let mut leaders = self.leader.subscribe();
        drop(timeout_at(deadline, leaders.wait_for(Result::is_ok)).await);
        let leader = leaders.borrow_and_update().clone().map_err(Error::unavailable)?;
        tokio::select! {
            biased;
            answer = call(leader) => answer.map(tonic::Response::into_inner).map_err(|status| Error::from_write(&status)),
            _ = leaders.changed() => Err(Error::outcome_unknown("the leader was lost")),
            () = tokio::time::sleep_until(deadline) => Err(Error::outcome_unknown("the leader is too slow")),
        }
    }

    /// Repeats a call until a leader answers or refuses it, or `patience` runs out.
    async fn insist<T, F>(&self, patience: Duration, call: impl Fn(Stub) -> F) -> Result<T, MetadataError>
    where
        F: Future<Output = tonic::Result<tonic::Response<T>>>,
    {
        let (deadline, mut backoff, mut doubt) = (Instant::now() + patience, RETRY, Doubt::default());
        loop {
            match self.attempt(deadline, &call).await {
                Ok(answer) => return Ok(answer),
                Err(error) if !error.code.is_transient() => return Err(Refusal::Rejected(error).into()),
                Err(error) => {
                    doubt.note(&error);
                    backoff.pause(&self.env).await;
                    if Instant::now() >= deadline {
                        return Err(doubt.give_up(&error));
                    }
                }
            }
        }
    }
}

/// Whether any failed attempt at a call may have taken effect.
#[derive(Clone, Copy, Default)]
struct Doubt(bool);

impl Doubt {
    fn note(&mut self, error: &Error) {
        self.0 |= error.code != ErrorCode::Unavailable;
    }

    fn give_up(self, last: &Error) -> MetadataError {
        let why = last.message.clone();
        if self.0 { MetadataError::OutcomeUnknown(why) } else { MetadataError::Unavailable(why) }
    }
}
