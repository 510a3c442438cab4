//! A connection to the primary for SQL. Every call has a deadline, and each statement is prepared once.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_env::{Env, Task};
use tidelog_proto::units::format_duration;
use tokio::sync::Notify;
use tokio_postgres::types::{FromSqlOwned, ToSql};
use tokio_postgres::{AsyncMessage, Client, Row, Statement};

use super::database::{Database, Host};
use crate::{Error, Result};

/// Publications have lists of columns from this version on.
const OLDEST_VERSION: i32 = 15;

/// A statement that takes this long is taken for a broken connection.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(30);

/// An outbox is empty when it is analysed and long after an outage, so the planner is not left to choose by size.
/// Rows that a policy would hide must be an error, and so must not pass for rows that are gone.
const SETTINGS: &str = "
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan;
    SET row_security = off; SET statement_timeout = 0; SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub(crate) type Arguments<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Dropping it closes the connection, which ends its locks.
pub(crate) struct Session {
    pub(crate) host: Host,
    client: Client,
    statements: Mutex<HashMap<String, Statement>>,
    notified: Arc<Notify>,
    _connection: Task,
}

impl Session {
    /// Connects to the first of the database's hosts that is a primary.
    pub(crate) async fn open(env: &Env, database: &Database) -> Result<Self> {
        let mut outages = Vec::new();
        for host in &database.hosts {
            let opened = within(database.connect_time, Self::open_at(env, database, host)).await;
            match opened.map_err(|error| error.during(format_args!("cannot use PostgreSQL at {host}"))) {
                Err(Error::Outage(why)) => outages.push(why),
                opened => return opened,
            }
        }
        Err(Error::Outage(format!("{}; check that it runs, and the host and port of --postgres", outages.join("; "))))
    }

    async fn open_at(env: &Env, database: &Database, host: &Host) -> Result<Self> {
        let (socket, tls) = (host.dial(env).await?, database.tls.connector(&host.name));
        let (client, mut connection) = database.config_for(host).connect_raw(socket, tls).await?;
        let notified = Arc::new(Notify::new());
        let notify = notified.clone();
        let _connection = tidelog_env::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
                if let AsyncMessage::Notification(_) = message {
                    notify.notify_one();
                }
            }
            // Whoever waits finds the connection closed at its next statement.
            notify.notify_one();
        });
        let session = Self { host: host.clone(), client, statements: Mutex::default(), notified, _connection };

        let version: i32 = session.value("SELECT current_setting('server_version_num')::int / 10000", &[]).await?;
        if version < OLDEST_VERSION {
            return Err(Error::Setup(format!("it has version {version}; upgrade it to {OLDEST_VERSION} or later")));
        }
        if session.value("SELECT current_setting('transaction_read_only')::bool", &[]).await? {
            return Err(Error::Outage("it is read-only, and the relay needs the primary".into()));
        }
        session.script(SETTINGS).await?;
        Ok(session)
    }

    /// Runs a statement as a transaction, and returns once that has committed.
    pub(crate) async fn rows(&self, sql: &str, arguments: Arguments<'_>) -> Result<Vec<Row>> {
        within(ANSWER_TIME, async {
            let known = self.statements.lock().get(sql).cloned();
            let statement = match known {
                Some(statement) => statement,
                None => {
                    let statement = self.client.prepare(sql).await?;
                    self.statements.lock().insert(sql.to_owned(), statement.clone());
                    statement
                }
            };
            Ok(self.client.query(&statement, arguments).await?)
        })
        .await
    }

    /// The first row, if there is one.
    pub(crate) async fn row(&self, sql: &str, arguments: Arguments<'_>) -> Result<Option<Row>> {
        Ok(self.rows(sql, arguments).await?.into_iter().next())
    }

    /// The first column of every row.
    pub(crate) async fn column<T: FromSqlOwned>(&self, sql: &str, arguments: Arguments<'_>) -> Result<Vec<T>> {
        self.rows(sql, arguments).await?.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// The answer to a statement that always has one.
    pub(crate) async fn value<T: FromSqlOwned>(&self, sql: &str, arguments: Arguments<'_>) -> Result<T> {
        self.column(sql, arguments).await?.pop().ok_or_else(|| Error::Outage("PostgreSQL answered no row".into()))
    }

    /// Runs several statements as one transaction.
    pub(crate) async fn script(&self, sql: &str) -> Result<()> {
        self.script_within(ANSWER_TIME, sql).await
    }

    pub(crate) async fn script_within(&self, time: Duration, sql: &str) -> Result<()> {
        within(time, async { Ok(self.client.batch_execute(sql).await?) }).await
    }

    /// Waits for a notification since the last call, or for the end of the connection.
    pub(crate) async fn notified(&self) {
        self.notified.notified().await;
    }
}

pub(super) async fn within<T>(time: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::Outage(format!("PostgreSQL did not answer within {}", format_duration(time)));
    tokio::time::timeout(time, call).await.map_err(late)?
}
