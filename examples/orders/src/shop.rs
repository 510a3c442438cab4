//! The order service. It never talks to a broker: its event is a row, which commits with the order or not at all.

use std::num::NonZeroU16;
use std::time::Duration;

use clap::Args;
use futures::future::try_join_all;
use tokio::time::{MissedTickBehavior, interval};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error};

use crate::database::Database;
use crate::{Placed, TOPIC};

/// As many as `schema.sql` makes.
const CUSTOMERS: i64 = 1_000;

#[derive(Args)]
pub(crate) struct Shop {
    /// How many orders to try
    #[arg(long, default_value = "20")]
    orders: i64,
    /// How many transactions run at once
    #[arg(long, default_value = "8")]
    writers: NonZeroU16,
    /// The most orders a second
    #[arg(long, default_value = "1000")]
    rate: NonZeroU16,
}

impl Shop {
    pub(crate) async fn run(self, database: &Database) -> anyhow::Result<()> {
        let writer = async |first: u16| {
            let mut database = database.another();
            let mut pace = interval(Duration::from_secs(self.writers.get().into()) / self.rate.get().into());
            pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
            for order in (first.into()..=self.orders).step_by(self.writers.get().into()) {
                pace.tick().await;
                database.persist(async |client| place(client, order).await).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((1..=self.writers.get()).map(writer)).await.map(drop)
    }
}

async fn place(client: &mut Client, order: i64) -> Result<(), Error> {
    // Neighbouring orders have one customer now and then, so that writers meet on a key.
    let (customer, cents) = (order / 3 * 2 % CUSTOMERS + order % 3 / 2, 500 + order % 97 * 100);
    let transaction = client.transaction().await?;

    // This locks the customer until the commit, so a customer's events get their ids in the order of their commits.
    let count = "UPDATE customers SET orders = orders + 1 WHERE id = $1 RETURNING orders";
    let nth = transaction.query_typed_one(count, &[(&customer, Type::INT8)]).await?.get(0);

    let insert = "INSERT INTO orders VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
    let row = [(&order as _, Type::INT8), (&customer as _, Type::INT8), (&cents as _, Type::INT8)];
    if transaction.execute_typed(insert, &row).await? == 0 {
        // An earlier try did commit, and with it its event.
        return transaction.rollback().await;
    }

    let (key, body) =
        (format!("customer-{customer}"), serde_json::json!(Placed { order, customer, nth, cents }).to_string());
    let publish = "INSERT INTO tidelog_outbox (topic, key, body) VALUES ($1, $2, $3)";
    transaction.execute_typed(publish, &[(&TOPIC, Type::TEXT), (&key, Type::TEXT), (&body, Type::TEXT)]).await?;

    // The card is declined after the event has been written, and nobody ever hears of the order.
    if order % 10 == 0 { transaction.rollback().await } else { transaction.commit().await }
}
