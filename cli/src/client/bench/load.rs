//! Sends the benchmark's messages, and times each one.
//!
//! At a fixed rate a message's latency counts from when it was due, not from when it could be sent. So a stall shows in
//! all the messages that it held up, and not just in one.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tidelog_client::{Delivered, Delivery, Message, Producer, Result};
use tidelog_env::Env;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::measure::Measurements;
use crate::output::progress;

/// Bodies are cut from this much random data, which is more than a batch, so that none repeats within one.
const RANDOM_BYTES: usize = 2 << 20;

/// At high rates, the messages that fall due within this time are sent together.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);

/// How long past its end a run may go on sending messages that were due before.
const OVERTIME: Duration = Duration::from_secs(1);

pub(super) struct Load {
    pub(super) size: usize,
    pub(super) duration: Duration,
    pub(super) rate: Option<NonZeroU32>,
    pub(super) in_flight: usize,
}

impl Load {
    pub(super) async fn run(&self, producer: &Producer) -> Result<Measurements> {
        let env = Env::real();
        let words = std::iter::repeat_with(|| env.random.next_u64().to_ne_bytes());
        let random: Bytes = words.flatten().take(RANDOM_BYTES + self.size).collect();
        let progress = progress(Some(self.duration.as_millis() as u64), "{msg}");

        let start = Instant::now();
        let schedule = self.rate.map(|rate| Schedule { start, rate });
        let tick = Arc::new(Notify::new());
        let _pacer = schedule.map(|schedule| {
            let tick = Arc::downgrade(&tick);
            tidelog_env::spawn(async move { env.compute(move || schedule.pace(&tick)).await })
        });
        let (mut measurements, mut waiting) = (Measurements::new(start), Waiting::default());
        let (mut sent, mut oldest) = (0, FuturesUnordered::new());
        loop {
            let now = Instant::now();
            let due = schedule.map_or(now, |schedule| schedule.due(sent));
            let is_sending = due < start + self.duration && now < start + self.duration + OVERTIME;
            let may_send = is_sending && sent - measurements.settled() < self.in_flight as u64;
            let body = || random.slice(sent as usize * self.size % RANDOM_BYTES..).slice(..self.size);
            tokio::select! {
                biased;
                Some((partition, due, outcome)) = oldest.next() => {
                    let now = Instant::now();
                    measurements.record(due, now, outcome);
                    let next = waiting.settle(partition, |due, outcome| measurements.record(due, now, outcome));
                    oldest.extend(next.map(outcome_of));
                    if !progress.is_hidden() {
                        progress.set_position((now - start).as_millis() as u64);
                        progress.set_message(format!("{} confirmed", measurements.confirmed));
                    }
                }
                delivery = async { producer.send(Message::new(body())).await }, if may_send && due <= now => {
                    oldest.extend(waiting.add((due, delivery?)).map(outcome_of));
                    sent += 1;
                }
                () = tick.notified(), if may_send && due > now => {}
                else => break,
            }
        }
        measurements.unsent = schedule.map_or(0, |schedule| schedule.due_within(self.duration).saturating_sub(sent));
        Ok(measurements)
    }
}

/// When a message was due, and its outcome to come.
type Sent = (Instant, Delivery);

async fn outcome_of((due, delivery): Sent) -> (u32, Instant, Result<Delivered>) {
    (delivery.partition(), due, delivery.await)
}

/// The messages behind each partition's oldest. A partition's outcomes come in order, so only the oldest is awaited.
#[derive(Default)]
struct Waiting {
    /// `None` where not even an oldest message is awaited.
    partitions: Vec<Option<VecDeque<Sent>>>,
}

impl Waiting {
    /// Returns the message if it is its partition's oldest.
    fn add(&mut self, sent: Sent) -> Option<Sent> {
        let partition = sent.1.partition() as usize;
        self.partitions.resize_with(self.partitions.len().max(partition + 1), || None);
        let Some(queue) = &mut self.partitions[partition] else {
            self.partitions[partition] = Some(VecDeque::new());
            return Some(sent);
        };
        queue.push_back(sent);
        None
    }

    /// Records the messages whose outcome is known, and returns the one that is the oldest after them.
    fn settle(&mut self, partition: u32, mut record: impl FnMut(Instant, Result<Delivered>)) -> Option<Sent> {
        let queue = &mut self.partitions[partition as usize];
        while let Some((due, delivery)) = queue.as_mut()?.pop_front() {
            match delivery.outcome() {
                Some(outcome) => record(due, outcome),
                None => return Some((due, delivery)),
            }
        }
        *queue = None;
        None
    }
}

#[derive(Clone, Copy)]
struct Schedule {
    start: Instant,
    rate: NonZeroU32,
}

impl Schedule {
    fn due(self, message: u64) -> Instant {
        self.start + Duration::from_secs(message) / self.rate.get()
    }

    /// The number of messages that are due before `time` has passed.
    fn due_within(self, time: Duration) -> u64 {
        (time.as_nanos() * u128::from(self.rate.get())).div_ceil(1_000_000_000) as u64
    }

    /// Ticks whenever a message is due, until nobody listens. It blocks a thread, because the async timer counts in
    /// whole milliseconds, which would show as latency.
    fn pace(self, tick: &Weak<Notify>) {
        while let Some(tick) = tick.upgrade() {
            let next = self.due(self.due_within(self.start.elapsed()));
            std::thread::sleep(next.duration_since(Instant::now()).max(SHORTEST_PAUSE));
            tick.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_does_not_drift_at_a_rate_that_does_not_divide_a_second() {
        let schedule = Schedule { start: Instant::now(), rate: NonZeroU32::new(3).unwrap() };
        assert_eq!(schedule.due(3_000_000) - schedule.start, Duration::from_secs(1_000_000));
        assert_eq!([1000, 1001].map(|millis| schedule.due_within(Duration::from_millis(millis))), [3, 4]);
    }
}
