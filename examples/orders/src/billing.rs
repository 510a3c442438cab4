//! Billing: a group that makes an effect happen once.
//!
//! A message may come again, because billing can crash after its database has committed and before the group has. So
//! each message's id is recorded in the same transaction as its invoice, and an id that is there already makes none.

use anyhow::Context;
use tidelog_client::{Client, GroupOptions, Received};
use tokio_postgres::types::Type;

use crate::database::Database;
use crate::{Placed, TOPIC, stopping};

const BATCH: usize = 500;

/// One statement, and so one transaction. If two members have the same message at once, as when one was frozen, the
/// second waits for the first's commit and then inserts nothing.
const BILL: &str = "
    WITH batch AS (SELECT DISTINCT * FROM unnest($1, $2, $3) AS batch (id, order_id, cents)),
         fresh AS (INSERT INTO billed_messages SELECT id FROM batch ORDER BY id ON CONFLICT DO NOTHING RETURNING id)
    INSERT INTO invoices (order_id, cents) SELECT order_id, cents FROM batch JOIN fresh USING (id)";

pub(crate) async fn run(client: &Client, mut database: Database, instance: Option<String>) -> anyhow::Result<()> {
    let options = instance.into_iter().fold(GroupOptions::default(), GroupOptions::instance);
    let (mut member, mut stop) = (client.join("billing", [TOPIC], options).await?, std::pin::pin!(stopping()));
    loop {
        tokio::select! {
            biased;
            () = &mut stop => return Ok(member.leave().await?),
            // Asking for a batch tells the group that the one before it is done with.
            batch = member.next_batch(BATCH) => bill(&mut database, batch?).await?,
        }
    }
}

async fn bill(database: &mut Database, batch: Vec<Received>) -> anyhow::Result<()> {
    let (mut ids, mut orders, mut cents) = (Vec::new(), Vec::new(), Vec::new());
    for Received { partition, offset, message, .. } in batch {
        // Billing must skip nothing, so what it cannot read stops it.
        let unfit = || format!("offset {offset} of partition {partition} is no order");
        let placed: Placed = serde_json::from_slice(&message.body.unwrap_or_default()).with_context(unfit)?;
        ids.push(message.id.with_context(unfit)?);
        orders.push(placed.order);
        cents.push(placed.cents);
    }
    let batch = [(&ids as _, Type::TEXT_ARRAY), (&orders as _, Type::INT8_ARRAY), (&cents as _, Type::INT8_ARRAY)];
    database.persist(async |client| client.execute_typed(BILL, &batch).await).await?;
    Ok(())
}
