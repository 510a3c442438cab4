//! Sends a round's waves to the cluster.

use std::collections::HashMap;

use futures::{StreamExt, stream};
use tidelog_client::{Client, ClientOptions, Delivery, Error, ErrorCode, Producer, ProducerOptions, Result};
use tidelog_env::Env;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::{Instant, timeout_at};

use crate::lease::DELIVERY_TIME;
use crate::message::Letter;
use crate::round::Round;

/// Past this many producers, those that a round does not need are dropped.
const KEPT_PRODUCERS: usize = 256;

const LOOKUPS_AT_ONCE: usize = 16;

pub(crate) struct Publisher {
    env: Env,
    servers: Vec<String>,
    options: ClientOptions,
    client: Option<Client>,
    producers: HashMap<String, Producer>,
}

impl Publisher {
    pub(crate) fn new(env: &Env, servers: Vec<String>, options: ClientOptions) -> Self {
        assert_eq!(Handle::current().runtime_flavor(), RuntimeFlavor::CurrentThread, "see `send_together`");
        Self { env: env.clone(), servers, options, client: None, producers: HashMap::new() }
    }

    /// The client, once a broker has answered.
    pub(crate) async fn connect(&mut self) -> Result<Client> {
        if let Some(client) = &self.client {
            return Ok(client.clone());
        }
        Ok(self.client.insert(Client::connect_in(&self.env, &self.servers, self.options.clone()).await?).clone())
    }

    /// Sends waves until the round is over, and starts none after `until`. An error tells why rows were left open.
    pub(crate) async fn publish(&mut self, round: &mut Round, until: Instant) -> Result<()> {
        let late = |_| Error::unavailable("no broker has answered in time");
        timeout_at(until, self.open_topics(round)).await.map_err(late)??;
        if Instant::now() >= until {
            return Err(Error::unavailable("PostgreSQL or the cluster took so long that no time was left to send"));
        }
        while Instant::now() < until
            && let Some(wave) = round.poll_wave()
        {
            let mut outcomes = Vec::with_capacity(wave.len());
            for (letter, delivery) in wave.iter().zip(self.send_together(&wave).await) {
                let outcome = async { delivery?.await.map(drop) }.await;
                // Its producer is bound to the topic that was deleted, and there may be a new one of that name.
                if outcome.as_ref().is_err_and(|error| error.code == ErrorCode::TopicNotFound) {
                    self.producers.remove(&letter.topic);
                }
                outcomes.push(outcome);
            }
            round.handle_outcomes(outcomes);
        }
        round.setback().cloned().map_or(Ok(()), Err)
    }

    async fn open_topics(&mut self, round: &mut Round) -> Result<()> {
        let mut topics = round.topics();
        if self.producers.len() > KEPT_PRODUCERS {
            self.producers.retain(|topic, _| topics.contains(topic));
        }
        topics.retain(|topic| !self.producers.contains_key(topic));
        if topics.is_empty() {
            return Ok(());
        }
        let (client, options) = (&self.connect().await?, ProducerOptions::default().delivery_timeout(DELIVERY_TIME));
        let open = async |topic: String| (client.producer(&topic, options).await, topic);
        let mut opened = stream::iter(topics).map(open).buffer_unordered(LOOKUPS_AT_ONCE);
        while let Some((producer, topic)) = opened.next().await {
            match producer {
                Ok(producer) => drop(self.producers.insert(topic, producer)),
                Err(error) if matches!(error.code, ErrorCode::TopicNotFound | ErrorCode::PermissionDenied) => {
                    round.handle_unfit_topic(&topic, &error)
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Queues a wave so that it becomes one batch for each partition.
    ///
    /// A producer's task closes a batch as soon as it gets to run. The producers are idle and have room for the whole
    /// wave, so nothing here waits, and the runtime has one thread. The tasks therefore see all of the wave or none.
    async fn send_together(&self, wave: &[Letter]) -> Vec<Result<Delivery>> {
        let send = async |letter: &Letter| self.producers[&letter.topic].send(letter.message.clone()).await;
        tokio::task::unconstrained(stream::iter(wave).then(send).collect()).await
    }
}
