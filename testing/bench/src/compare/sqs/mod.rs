//! The workload for the SQS API: callers that each send a batch, receive as many messages, and delete them.
//!
//! An SDK would take more of the cores than the servers do, so the callers are plain tasks on one thread.

mod connection;
mod tally;

use std::cell::RefCell;
use std::time::Duration;

use anyhow::ensure;
use futures::future::try_join_all;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use self::connection::{Connection, PATIENCE};
use self::tally::Tally;
use super::contender::Contender;
use super::machine::{busy_time, own_time};

const CALLERS: usize = 16;
const BATCH_MESSAGES: usize = 10;

/// In seconds. It is longer than [`PATIENCE`], so no message has a reason to come twice.
const VISIBILITY_TIMEOUT: &str = "600";

const COUNTS: [&str; 2] = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"];
const COUNT_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Outcome {
    /// A message counts once, when it has been sent, received and deleted.
    pub(super) per_second: f64,
    /// The callers' part of the machine's processor time.
    pub(super) client_percent: f64,
}

/// Passes messages through a new queue for `duration`, and fails on any error, and unless the queue is then empty.
pub(super) fn run(contender: &Contender, queue: &str, duration: Duration) -> anyhow::Result<Outcome> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut admin = Connection::open(&contender.servers[0]).await?;
        let creation = json!({ "QueueName": queue, "Attributes": { "VisibilityTimeout": VISIBILITY_TIMEOUT } });
        let Created { queue_url } = admin.call("CreateQueue", &creation).await?;
        let outcome = measure(contender.owner(queue), &queue_url, duration).await?;
        // A server may close a connection that has been idle during a long run.
        admin = Connection::open(&contender.servers[0]).await?;
        wait_until_empty(&mut admin, &queue_url).await?;
        admin.call::<IgnoredAny>("DeleteQueue", &json!({ "QueueUrl": queue_url })).await?;
        Ok(outcome)
    })
}

async fn measure(server: &str, queue_url: &str, duration: Duration) -> anyhow::Result<Outcome> {
    let tally = &RefCell::new(Tally::new());
    let connections = try_join_all((0..CALLERS).map(|_| Connection::open(server))).await?;
    let (own_before, busy_before, started) = (own_time()?, busy_time()?, Instant::now());
    let callers = connections.into_iter().map(|connection| Caller { connection, queue_url, tally });
    try_join_all(callers.map(|caller| caller.work_until(started + duration))).await?;
    let per_second = tally.borrow().total()? as f64 / started.elapsed().as_secs_f64();
    let client_percent = 100.0 * (own_time()? - own_before).div_duration_f64(busy_time()? - busy_before);
    Ok(Outcome { per_second, client_percent })
}

/// A deleted message that the server has kept would show as not visible.
async fn wait_until_empty(connection: &mut Connection, queue_url: &str) -> anyhow::Result<()> {
    let (question, started) = (json!({ "QueueUrl": queue_url, "AttributeNames": COUNTS }), Instant::now());
    loop {
        let answer: Value = connection.call("GetQueueAttributes", &question).await?;
        if COUNTS.iter().all(|count| answer["Attributes"][count] == "0") {
            return Ok(());
        }
        ensure!(started.elapsed() < PATIENCE, "every message was deleted, and the queue is not empty: {answer}");
        tokio::time::sleep(COUNT_INTERVAL).await;
    }
}

struct Caller<'a> {
    connection: Connection,
    queue_url: &'a str,
    tally: &'a RefCell<Tally>,
}

impl Caller<'_> {
    /// It takes as many messages as it has sent, whoever's they are. So a receive always has some to find.
    async fn work_until(mut self, end: Instant) -> anyhow::Result<()> {
        while Instant::now() < end {
            let bodies = (0..BATCH_MESSAGES).map(|_| Content::MessageBody(self.tally.borrow_mut().next_body()));
            self.call_batch("SendMessageBatch", bodies.collect()).await?;
            let mut owed = BATCH_MESSAGES;
            while owed > 0 {
                let receipts = self.receive(owed).await?;
                owed -= receipts.len();
                self.call_batch("DeleteMessageBatch", receipts).await?;
            }
        }
        Ok(())
    }

    /// The receipts of at least one message.
    async fn receive(&mut self, most: usize) -> anyhow::Result<Vec<Content>> {
        let request = Receive { queue_url: self.queue_url, max_number_of_messages: most, wait_time_seconds: 1 };
        let started = Instant::now();
        loop {
            let Received { messages } = self.connection.call("ReceiveMessage", &request).await?;
            ensure!(messages.len() <= most, "a receive of {most} messages has brought {}", messages.len());
            if !messages.is_empty() {
                messages.iter().try_for_each(|message| self.tally.borrow_mut().receive(&message.body))?;
                return Ok(messages
                    .into_iter()
                    .map(|message| Content::ReceiptHandle(message.receipt_handle))
                    .collect());
            }
            ensure!(started.elapsed() < PATIENCE, "a message was confirmed, and is not delivered");
        }
    }

    async fn call_batch(&mut self, action: &str, contents: Vec<Content>) -> anyhow::Result<()> {
        let entries = ('a'..).zip(contents).map(|(id, content)| Entry { id, content }).collect();
        let batch = Batch { queue_url: self.queue_url, entries };
        let BatchResult { successful, failed } = self.connection.call(action, &batch).await?;
        let failed = failed.unwrap_or_default();
        let is_whole = failed.is_empty() && successful.len() == batch.entries.len();
        ensure!(is_whole, "{action} has done {} of {} entries: {failed:?}", successful.len(), batch.entries.len());
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Created {
    queue_url: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Batch<'a> {
    queue_url: &'a str,
    entries: Vec<Entry>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    id: char,
    #[serde(flatten)]
    content: Content,
}

#[derive(Serialize)]
enum Content {
    MessageBody(String),
    ReceiptHandle(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct BatchResult {
    successful: Vec<IgnoredAny>,
    failed: Option<Vec<Value>>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Receive<'a> {
    queue_url: &'a str,
    max_number_of_messages: usize,
    wait_time_seconds: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Received {
    messages: Vec<Message>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Message {
    body: String,
    receipt_handle: String,
}
