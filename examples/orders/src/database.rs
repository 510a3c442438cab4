//! A connection to PostgreSQL that outlasts its outages.

use std::time::Duration;

use tokio_postgres::error::Severity;
use tokio_postgres::{Client, Config, Error, NoTls};

const PAUSE: Duration = Duration::from_millis(200);

pub(crate) struct Database {
    config: Config,
    client: Option<Client>,
}

impl Database {
    pub(crate) fn new(config: Config) -> Self {
        Self { config, client: None }
    }

    /// The same database, through a connection of its own.
    pub(crate) fn another(&self) -> Self {
        Self::new(self.config.clone())
    }

    /// Does `work`, and again each time that the connection fails. A commit whose answer was lost may have happened,
    /// so `work` must be safe to repeat.
    pub(crate) async fn persist<T>(&mut self, work: impl AsyncFn(&mut Client) -> Result<T, Error>) -> Result<T, Error> {
        loop {
            match async { work(self.connected().await?).await }.await {
                Err(error) if is_outage(&error) => eprintln!("waiting for PostgreSQL: {:#}", anyhow::anyhow!(error)),
                outcome => return outcome,
            }
            self.client = None;
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn connected(&mut self) -> Result<&mut Client, Error> {
        let client = match self.client.take() {
            Some(client) => client,
            None => {
                let (client, connection) = self.config.connect(NoTls).await?;
                tokio::spawn(connection);
                client
            }
        };
        Ok(self.client.insert(client))
    }
}

fn is_outage(error: &Error) -> bool {
    match error.as_db_error() {
        // Class 57 is a server that is starting or stopping.
        Some(said) => said.code().code().starts_with("57") && said.parsed_severity() == Some(Severity::Fatal),
        None => error.is_closed() || std::error::Error::source(error).is_some_and(|cause| cause.is::<std::io::Error>()),
    }
}
