//! Publishing.
//!
//! A sender copies its message into a batch in the `buffer`, under one short lock. The `driver` task takes batches
//! from there, and sends them over one `link` for each broker, as each partition's `pipeline` decides. The outcome
//! comes back through a `delivery`. Nothing is kept on disk: what has no outcome when the process dies may be lost.

mod buffer;
mod delivery;
mod driver;
mod link;
mod pipeline;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_env::Task;
use tidelog_proto::batch::Compression;
use tidelog_proto::{Acks, Error, Message, Result};
use tokio::sync::Notify;

use self::buffer::Buffer;
pub use self::delivery::{Delivered, Delivery};
use self::driver::Driver;
use crate::brokers::Brokers;
use crate::routes::Routes;

/// How a [`Producer`] publishes.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ProducerOptions {
    acks: Acks,
    compression: Compression,
    buffer_bytes: usize,
    delivery_timeout: Duration,
}

impl Default for ProducerOptions {
    fn default() -> Self {
        Self {
            acks: Acks::Majority,
            compression: Compression::None,
            buffer_bytes: 32 << 20,
            delivery_timeout: Duration::from_secs(120),
        }
    }
}

impl ProducerOptions {
    /// When a message counts as delivered. Under [`Acks::Majority`], the default, the producer is idempotent. Under
    /// the others it cannot resend safely, so a message that is under way when a broker dies fails.
    pub fn acks(self, acks: Acks) -> Self {
        Self { acks, ..self }
    }

    /// How batches are compressed, from here to the consumer. By default they are not.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// How much may be without an outcome before [`Producer::send`] waits. The default is 32 MiB.
    pub fn buffer_bytes(self, buffer_bytes: usize) -> Self {
        Self { buffer_bytes, ..self }
    }

    /// How long a message is tried before it fails. The default is two minutes.
    pub fn delivery_timeout(self, delivery_timeout: Duration) -> Self {
        Self { delivery_timeout, ..self }
    }
}

struct Shared {
    buffer: Mutex<Buffer>,
    /// Tells the driver that a partition has something new.
    woken: Notify,
    /// Tells senders that batches have had their outcome.
    settled: Notify,
}

/// Publishes to one topic. Cheap to clone; clones share their batches.
///
/// The messages of a partition that succeed are stored once each, in the order in which they were sent. One that
/// fails does not hold back those after it. Call [`Producer::flush`] before dropping the last clone, which stops all
/// sending.
#[derive(Clone)]
pub struct Producer {
    shared: Arc<Shared>,
    routes: Arc<Routes>,
    _driver: Arc<Task>,
}

impl Producer {
    pub(crate) async fn start(brokers: &Arc<Brokers>, topic: &str, options: ProducerOptions) -> Result<Self> {
        let routes = Routes::open(brokers, topic, true).await?;
        // Producers that send one message each should not all start at the same partition.
        let mut buffer = Buffer::new(options, routes.partitions(), brokers.env.random.next_u64() as u32);
        buffer.prefer(routes.near());
        let shared = Arc::new(Shared { buffer: buffer.into(), woken: Notify::new(), settled: Notify::new() });
        let driver = tidelog_env::spawn(Driver::run(shared.clone(), routes.clone(), options));
        Ok(Self { shared, routes, _driver: Arc::new(driver) })
    }

    /// Queues a message for the partition of its key, or else of its id, or else for any. This waits only for room in
    /// the buffer; await the [`Delivery`] for the outcome. If this fails or is cancelled, nothing was queued.
    pub async fn send(&self, message: Message) -> Result<Delivery> {
        self.queue(None, &message).await
    }

    /// Like [`Producer::send`], to a partition of the caller's choice.
    pub async fn send_to(&self, partition: u32, message: Message) -> Result<Delivery> {
        self.routes.check_partition(partition).await?;
        self.queue(Some(partition), &message).await
    }

    /// Waits until every message that was queued before has its outcome. Returns the first failure since the last
    /// flush, so a caller who needs no offsets may drop each [`Delivery`] and check here.
    pub async fn flush(&self) -> Result<()> {
        let mark = self.shared.buffer.lock().mark();
        self.when(|buffer| buffer.flushed(mark)).await
    }

    /// The number of the topic's partitions, as last looked up.
    pub fn partitions(&self) -> u32 {
        self.routes.partitions()
    }

    /// Fails if the topic, with the settings that it had when the producer started, would refuse a message. A broker
    /// refuses the whole batch of such a message, and so also others that were sent around the same time.
    pub fn check(&self, message: &Message) -> Result<()> {
        let Routes { topic, settings, brokers, .. } = &*self.routes;
        if settings.compact && message.key.is_none() {
            return Err(Error::invalid(format!("topic {topic:?} is compacted, so every message needs a key")));
        }
        message.check()?;
        settings.check_size(message.size_bytes())?;
        message
            .timestamp
            .map_or(Ok(()), |timestamp| settings.check_timestamp(timestamp, brokers.env.clock.now().into()))
    }

    async fn queue(&self, partition: Option<u32>, message: &Message) -> Result<Delivery> {
        message.check()?;
        // A sender that never has to wait would keep the driver off its thread.
        tokio::task::coop::consume_budget().await;
        let now = self.routes.brokers.env.clock.now().into();
        let (delivery, wake) =
            self.when(|buffer| buffer.has_room().then(|| buffer.push(partition, message, now))).await;
        if wake {
            self.shared.woken.notify_one();
        }
        Ok(delivery)
    }

    /// Tries `attempt` now, and again whenever batches have had their outcome.
    async fn when<T>(&self, mut attempt: impl FnMut(&mut Buffer) -> Option<T>) -> T {
        loop {
            let settled = {
                let mut buffer = self.shared.buffer.lock();
                if let Some(done) = attempt(&mut buffer) {
                    return done;
                }
                // Made under the lock, so that it hears of every outcome that the attempt did not see.
                self.shared.settled.notified()
            };
            settled.await;
        }
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").field("topic", &self.routes.topic).finish_non_exhaustive()
    }
}
