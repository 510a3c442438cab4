//! Mail: workers on a subscription, where a message that fails holds up no other.
//!
//! A mail cannot be part of a transaction, so it goes out at least once. It has a name that lets a mail service drop a
//! repeat: the order's, since a redriven message has no id. Here, standard output stands in for that service.

use tidelog_client::{Client, Job, Outcome, WorkerOptions};
use tokio_postgres::types::Type;

use crate::database::Database;
use crate::{Placed, TOPIC, stopping};

/// Few, so that no mail waits here while another worker is idle.
const PREFETCH: u32 = 4;

pub(crate) async fn run(client: &Client, mut database: Database) -> anyhow::Result<()> {
    let worker = client.queue(TOPIC, "mail")?.worker(WorkerOptions::default().prefetch(PREFETCH)).await?;
    let mut stop = std::pin::pin!(stopping());
    loop {
        let job = tokio::select! {
            biased;
            () = &mut stop => break,
            job = worker.next() => job?,
        };
        // After a nack the message comes again, until it is out of attempts and becomes a dead letter.
        let outcome = confirm(&mut database, &job).await.map_or_else(Outcome::nack, |()| Outcome::Ack);
        worker.settle(&job, outcome);
    }
    worker.close().await?;
    Ok(())
}

async fn confirm(database: &mut Database, job: &Job) -> anyhow::Result<()> {
    let Placed { order, customer, .. } = serde_json::from_slice(job.message.body.as_deref().unwrap_or_default())?;
    let look_up = "SELECT email FROM customers WHERE id = $1";
    let found = database.persist(async |client| client.query_typed_one(look_up, &[(&customer, Type::INT8)]).await);
    let address: String = found.await?.get(0);
    anyhow::ensure!(address.contains('@'), "order {order}: no mail can go to {address}");
    println!("confirmation-{order} to {address}: thank you for your order");
    Ok(())
}
