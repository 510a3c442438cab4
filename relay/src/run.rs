//! The relay's life: connect, stand by, work in rounds, and start again after any outage.

use std::convert::Infallible;
use std::time::Duration;

use tidelog_env::Env;
use tidelog_env::backoff::Backoff;
use tidelog_env::network::Listener;
use tidelog_node::lifecycle::Lifecycle;
use tidelog_node::server::Server;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::lease::Lease;
use crate::message::Letter;
use crate::metrics::Metrics;
use crate::outbox::{Confirmed, Layout, Mode, Outbox, Place, Read};
use crate::postgres::{Database, Session};
use crate::publisher::Publisher;
use crate::round::{Fate, Round};
use crate::source::{Released, Source};
use crate::{Error, Result};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));

const STANDBY_INTERVAL: Duration = Duration::from_millis(250);

/// How often the same trouble is logged.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(30);

/// What a relay is to do.
pub struct Config {
    /// Where the outbox is.
    pub database: Database,
    /// Its table and columns.
    pub layout: Layout,
    /// How new rows are found.
    pub mode: Mode,
    /// Brokers, each `HOST:PORT`.
    pub servers: Vec<String>,
    /// How to get into their cluster.
    pub client: tidelog_client::ClientOptions,
    /// How often to look for rows without being told of any. At most [`Config::LONGEST_POLL_INTERVAL`].
    pub poll_interval: Duration,
    /// How long PostgreSQL may be out of reach at the start. Once it has answered, it is waited for without end.
    pub wait: Duration,
}

impl Config {
    /// A relay that is silent for much longer is taken for frozen.
    pub const LONGEST_POLL_INTERVAL: Duration = Duration::from_secs(5);
}

/// Relays until `lifecycle` is stopped, or until an error that is no outage. Health and metrics are served on `listener`.
///
/// It must run on a runtime with one thread.
pub async fn run(env: &Env, config: &Config, listener: Option<Box<dyn Listener>>, lifecycle: &Lifecycle) -> Result<()> {
    let (metrics, in_round) = (Metrics::default(), &Mutex::new(()));
    let server = Server::new(lifecycle, metrics.registry());
    let _server = listener.map(|listener| tidelog_env::spawn(server.serve(listener, std::future::pending())));
    let publisher = Publisher::new(env, config.servers.clone(), config.client.clone());
    let mut relay = Relay {
        env,
        config,
        lifecycle,
        in_round,
        metrics,
        publisher,
        retries: RETRIES,
        complaint: None,
        uncleared: None,
    };
    // A round that is cut short is published again by the next relay, which may start too late for that to be noticed.
    let stopped = async {
        lifecycle.stopping().await;
        in_round.lock().await
    };
    tokio::select! {
        error = relay.persist() => Err(error),
        _ = stopped => Ok(()),
    }
}

struct Relay<'a> {
    env: &'a Env,
    config: &'a Config,
    lifecycle: &'a Lifecycle,
    in_round: &'a Mutex<()>,
    metrics: Metrics,
    publisher: Publisher,
    retries: Backoff,
    /// When the current trouble was last logged.
    complaint: Option<Instant>,
    /// Rows that may still be in their table. They outlive a session, so that an outage of PostgreSQL repeats nothing,
    /// however long it is.
    uncleared: Option<Confirmed>,
}

/// A session's time as the relay that works.
struct Shift {
    session: Session,
    outbox: Outbox,
    lease: Lease,
}

/// What a round did with the handles that it was given, each in order.
#[derive(Default)]
struct Outcome {
    confirmed: Vec<i64>,
    set_aside: Vec<i64>,
    missing: Vec<i64>,
    /// The first that is none of these.
    open: Option<i64>,
}

impl Relay<'_> {
    /// Starts again after every outage.
    async fn persist(&mut self) -> Error {
        let mut gives_up_at = Instant::now().checked_add(self.config.wait);
        loop {
            let Err(error) = match Session::open(self.env, &self.config.database).await {
                Ok(session) => {
                    gives_up_at = None;
                    self.serve(session).await
                }
                Err(error) => Err(error),
            };
            self.lifecycle.set_ready(false);
            self.metrics.active.set(0);
            if !matches!(error, Error::Outage(_)) || gives_up_at.is_some_and(|at| Instant::now() >= at) {
                return error;
            }
            self.bear(error).await;
        }
    }

    async fn serve(&mut self, session: Session) -> Result<Infallible> {
        let Config { database, layout, mode, .. } = self.config;
        let outbox = Outbox::open(&session, layout).await?;
        Source::check(self.env, database, &session, &outbox, *mode).await?;
        if let Err(error) = self.publisher.connect().await {
            self.bear(format_args!("{error}; check --server")).await;
        }
        let lease = self.stand_by(&session, &outbox).await?;
        // The tables may have changed while this relay stood by.
        let outbox = match Outbox::open(&session, layout).await? {
            current if current.oid == outbox.oid => current.upgraded(&session).await?,
            _ => return Err(Error::Outage(format!("table {} has been replaced", outbox.table))),
        };
        let shift = Shift { session, outbox, lease };
        self.clear(&shift).await?;
        let source = Source::start(&shift.session, &shift.outbox, *mode).await?;
        tracing::info!("relaying {} at {} as outbox {}", shift.outbox.table, shift.session.host, shift.outbox.id);
        self.lifecycle.set_ready(true);
        self.metrics.active.set(1);
        self.work(&shift, source).await
    }

    async fn stand_by(&mut self, session: &Session, outbox: &Outbox) -> Result<Lease> {
        loop {
            if let Some(lease) = Lease::try_take(session, outbox).await? {
                return Ok(lease);
            }
            if !self.lifecycle.is_ready() {
                tracing::info!("standing by: another relay has {}", outbox.table);
                self.lifecycle.set_ready(true);
            }
            if Lease::depose_if_silent(session, outbox).await? {
                tracing::warn!("ended the session of a relay that has gone silent");
            }
            sleep(STANDBY_INTERVAL).await;
        }
    }

    async fn work(&mut self, shift: &Shift, mut source: Source) -> Result<Infallible> {
        let Shift { session, outbox, .. } = shift;
        let mut released = Released::after(Duration::ZERO);
        loop {
            if released.is_walking() {
                let positions = released.next(session, outbox, &self.metrics).await?;
                let outcome = self.round(shift, Place::Aside, &positions).await?;
                released.done(outcome.open, &outcome.confirmed);
            }
            let ids = source.next(self.env, &self.config.database, session, outbox).await?;
            let Outcome { confirmed, set_aside, missing, .. } = self.round(shift, Place::Outbox, &ids).await?;
            source.done(&[confirmed, set_aside].concat(), &missing);
            if ids.is_empty() && !released.is_walking() {
                drop(timeout(self.config.poll_interval, source.wait(session)).await);
            }
        }
    }

    async fn round(&mut self, shift: &Shift, place: Place, handles: &[i64]) -> Result<Outcome> {
        if handles.is_empty() {
            return Ok(Outcome::default());
        }
        let (Shift { session, outbox, lease }, _in_round) = (shift, self.in_round.lock().await);
        let read = outbox.read(session, place, handles).await?;
        let Read { rows, missing, .. } = &read;
        let mut round = Round::default();
        rows.iter().for_each(|row| round.push(row.key.clone(), row.is_behind, Letter::of(row)));

        let until = lease.renew(session, outbox).await?;
        let published = self.publisher.publish(&mut round, until).await;

        let mut outcome = Outcome { missing: missing.clone(), ..Outcome::default() };
        let fates = round.finish();
        for (row, fate) in rows.iter().zip(&fates) {
            match fate {
                Fate::Open => outcome.open = outcome.open.or(Some(row.handle)),
                Fate::Confirmed => outcome.confirmed.push(row.handle),
                Fate::Behind => outcome.set_aside.push(row.handle),
                Fate::Refused(reason) => {
                    tracing::error!("row {} is set aside: {reason}; see `tidelog relay status`", row.id);
                    self.metrics.refused_rows.inc();
                    outcome.set_aside.push(row.handle);
                }
            }
        }
        outcome.open = outcome.open.or(handles.get(rows.len() + outcome.missing.len()).copied());
        self.metrics.published_rows.inc_by(outcome.confirmed.len() as u64);

        // Clear first: a confirmed row that outlived the setting aside of a later one would be taken to be behind it.
        self.uncleared = Some(Confirmed::among(&read, &fates));
        self.clear(shift).await?;
        outbox.set_aside(session, &read, &fates).await?;

        if !outcome.confirmed.is_empty() {
            self.retries.reset();
        }
        match published {
            Ok(()) => self.recover(),
            Err(error) => self.bear(format_args!("cannot publish: {error}")).await,
        }
        Ok(outcome)
    }

    async fn clear(&mut self, Shift { session, outbox, .. }: &Shift) -> Result<()> {
        if let Some(confirmed) = &self.uncleared {
            outbox.clear(session, confirmed).await?;
        }
        self.uncleared = None;
        Ok(())
    }

    /// Reports trouble that may pass, and pauses.
    async fn bear(&mut self, trouble: impl std::fmt::Display) {
        self.metrics.failures.inc();
        if self.complaint.is_none_or(|at| at.elapsed() >= COMPLAINT_INTERVAL) {
            tracing::warn!("{trouble}; trying again");
            self.complaint = Some(Instant::now());
        }
        self.retries.pause(self.env).await;
    }

    fn recover(&mut self) {
        self.retries.reset();
        if self.complaint.take().is_some() {
            tracing::info!("publishing again");
        }
    }
}
