//! An operator who looks at dead letters, and starts and cancels the tasks that move them back.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use tidelog_client::Counts;
use tokio::time::{Instant, sleep};

use super::history::Side;
use super::wire::{self, items};
use super::{SqsLoad, bear};

/// A task's runner that dies holds its letters for half a minute, and brokers' clocks may be two minutes apart.
const PATIENCE: Duration = Duration::from_secs(300);

impl SqsLoad<'_> {
    /// Only before the first move is it known which id a letter must have, so that may come late.
    pub(super) async fn operate(&self, is_over: &Cell<bool>) -> Result<()> {
        let dice = &self.cluster.dice;
        let moves_from = Instant::now() + dice.millis(0..=13_000);
        while !is_over.get() {
            sleep(dice.millis(200..=1_500)).await;
            if Instant::now() < moves_from || dice.one_in(3) {
                self.receive(Side::DeadLetters).await?;
            } else {
                self.tend_moves(dice.one_in(4), dice.one_in(2).then(|| dice.pick(&[2, 10]))).await?;
            }
        }
        Ok(())
    }

    /// Moves letters back until both queues are empty, and returns the counts of the first.
    pub(super) async fn drain(&self) -> Result<Counts> {
        let counts = async |side| self.cluster.client.queue(self.name(side), "sqs").ok()?.describe().await.ok()?.counts;
        let deadline = Instant::now() + PATIENCE;
        loop {
            let all = [counts(Side::Work).await, counts(Side::DeadLetters).await, counts(Side::Work).await];
            match all {
                // A message that was between the two queues has changed the counts of the first.
                [Some(before), Some(dead), Some(after)] if before == after && dead.backlog + after.backlog == 0 => {
                    return Ok(after);
                }
                [_, Some(dead), _] if dead.ready > 0 => self.tend_moves(false, None).await?,
                _ => {}
            }
            ensure!(Instant::now() < deadline, "waited in vain until the SQS queues are empty: {all:?}");
            sleep(Duration::from_millis(500)).await;
        }
    }

    /// Starts a task unless one runs, which it `cancels` or not.
    async fn tend_moves(&self, cancels: bool, per_second: Option<u32>) -> Result<()> {
        let source = wire::arn(self.name(Side::DeadLetters));
        let listed = self.insist("ListMessageMoveTasks", &json!({ "SourceArn": source, "MaxResults": 10 })).await?;
        let tasks = items(&listed["Results"]);
        ensure!(tasks.iter().all(|task| task["Status"] != "FAILED"), "a move has failed: {listed}");
        let (action, parameters, excuse) = match tasks.iter().find(|task| task["Status"] == "RUNNING") {
            Some(task) if cancels => {
                ("CancelMessageMoveTask", json!({ "TaskHandle": task["TaskHandle"] }), "Task does not exist")
            }
            Some(_) => return Ok(()),
            None => {
                self.history.borrow_mut().handle_starting_move();
                let target = self.cluster.dice.one_in(3).then(|| wire::arn(self.name(Side::Work)));
                let parameters = json!({ "SourceArn": source, "DestinationArn": target, "MaxNumberOfMessagesPerSecond": per_second });
                ("StartMessageMoveTask", wire::present(parameters), "already a task running")
            }
        };
        match self.try_once(action, &parameters).await {
            Some(Err(refusal)) => bear(action, &refusal, Some(excuse)),
            _ => Ok(()),
        }
    }
}
