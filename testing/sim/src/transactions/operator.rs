//! An operator who aborts transactions behind their clients' backs, and grows the topics that they use.

use anyhow::Result;
use tidelog_client::{ErrorCode, SettingsChange};
use tokio::time::sleep;

use super::{LEDGER, TransactionLoad, tolerate};

impl TransactionLoad<'_> {
    pub(super) async fn meddle(&self) -> Result<()> {
        let (dice, client) = (&self.cluster.dice, &self.cluster.client);
        let inputs = self.copiers.iter().filter(|copier| copier.is_native()).map(|copier| copier.topic());
        let mut growing = Vec::from_iter(inputs.chain([LEDGER[0].topic]).filter(|_| dice.one_in(2)));
        while !self.is_calm.get() {
            sleep(dice.millis(100..=1_500)).await;
            if let Some(topic) = growing.pop_if(|_| dice.one_in(3)) {
                tolerate(
                    &client
                        .update_topic(topic, SettingsChange { partitions: Some(3), ..SettingsChange::default() })
                        .await,
                )?;
            }
            let live = client.transactions(None).await.map(|it| it.transactions).unwrap_or_default();
            if live.is_empty() {
                continue;
            }
            let chosen = dice.pick(&live);
            self.forced.borrow_mut().insert(chosen.name);
            let answer = client.abort_transaction(&chosen.id).await;
            tracing::info!(chosen.id, ?answer, "an operator aborts");
            if !answer.as_ref().is_err_and(|error| error.code == ErrorCode::TransactionNotFound) {
                tolerate(&answer)?;
            }
        }
        Ok(())
    }
}
