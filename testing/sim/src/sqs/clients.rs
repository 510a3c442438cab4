//! Senders that retry, and receivers that delete late, extend, give back, hang and forget.

use std::cell::Cell;

use anyhow::Result;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::history::{GROUPS, Received, Side};
use super::wire::{self, items, sequence_of, text};
use super::{SENDERS, SqsLoad, bear};

const EXPIRED: &str = "The receipt handle has expired";
const GONE: &str = "Message does not exist";

impl SqsLoad<'_> {
    /// Each sender has groups of its own. A standard queue may store a retry again, so there it gets a new number.
    pub(super) async fn send(&self, sender: u64, is_over: &Cell<bool>) -> Result<()> {
        let (dice, mut numbers) = (&self.cluster.dice, (sender..).step_by(SENDERS as usize));
        let entry = |number: &u64| {
            let mut entry = json!({ "MessageBody": number.to_string() });
            if self.is_fifo || dice.one_in(2) {
                entry["MessageGroupId"] = (number % GROUPS).to_string().into();
            }
            if self.is_fifo {
                entry["MessageDeduplicationId"] = number.to_string().into();
            } else if dice.one_in(10) {
                entry["DelaySeconds"] = 1.into();
            }
            entry
        };
        while !is_over.get() {
            let batch = Vec::from_iter(numbers.by_ref().take(dice.pick(&[1, 1, 2, 5])));
            let entries = Vec::from_iter(batch.iter().map(entry));
            loop {
                let results = self.try_entries("SendMessage", &entries, None).await?;
                for (number, result) in batch.iter().zip(&results) {
                    let Some(result) = result else { continue };
                    let sequence = self.is_fifo.then(|| sequence_of(result)).transpose()?;
                    self.history.borrow_mut().handle_confirmation(*number, &text(&result["MessageId"]), sequence)?;
                }
                // Now and then it acts as if the answer had been lost.
                if !self.is_fifo || (results.iter().all(Option::is_some) && !dice.one_in(8)) {
                    break;
                }
            }
            sleep(dice.millis(50..=500)).await;
        }
        Ok(())
    }

    /// Never ends, unless a promise is broken.
    pub(super) async fn receive_and_work(&self) -> Result<()> {
        let dice = &self.cluster.dice;
        loop {
            let mut held = self.receive(Side::Work).await?;
            if !held.is_empty() && !self.is_calm.get() {
                let choice = dice.between(0..=15);
                // The first ones are done in any case, as a group's order demands.
                let rest = held.split_off(dice.between(0..=held.len() as u64 - 1) as usize);
                match choice {
                    0 => {}
                    1..=3 => self.change_visibility(&rest, 0).await?,
                    4 | 5 => {
                        self.change_visibility(&rest, 2).await?;
                        sleep(dice.millis(0..=1_500)).await;
                    }
                    6 => sleep(dice.millis(800..=3_000)).await,
                    _ => {}
                }
                held.extend(rest.into_iter().filter(|_| choice > 3));
            }
            self.delete(held).await?;
        }
    }

    /// Tries until an answer comes, and now and then beyond. All tries have one attempt id.
    pub(super) async fn receive(&self, side: Side) -> Result<Vec<Received>> {
        let dice = &self.cluster.dice;
        let parameters = json!({
            "QueueUrl": wire::url(self.name(side)),
            "MaxNumberOfMessages": dice.pick(&[1, 3, 10]),
            "WaitTimeSeconds": if side == Side::Work { dice.pick(&[0, 1, 2, 2]) } else { 0 },
            "ReceiveRequestAttemptId": format!("{:x}", dice.between(0..=u64::MAX - 1)),
            "MessageSystemAttributeNames": ["SequenceNumber"],
        });
        let read = |shown: &Value| {
            Ok(Received {
                number: text(&shown["Body"]).parse()?,
                id: text(&shown["MessageId"]),
                handle: text(&shown["ReceiptHandle"]),
                sequence: self.is_fifo.then(|| sequence_of(&shown["Attributes"])).transpose()?,
            })
        };
        loop {
            let asked_at = self.history.borrow_mut().now();
            match self.try_once("ReceiveMessage", &parameters).await {
                Some(Ok(result)) => {
                    let answer = items(&result["Messages"]).iter().map(read).collect::<Result<Vec<_>>>()?;
                    self.history.borrow_mut().handle_answer(side, asked_at, &answer)?;
                    if !self.is_fifo || !dice.one_in(8) {
                        return Ok(answer);
                    }
                }
                Some(Err(refusal)) => bear("ReceiveMessage", &refusal, None)?,
                None => {}
            }
        }
    }

    async fn change_visibility(&self, held: &[Received], seconds: u32) -> Result<()> {
        let entry = |it: &Received| json!({ "ReceiptHandle": it.handle, "VisibilityTimeout": seconds });
        let (entries, excuse) = (Vec::from_iter(held.iter().map(entry)), if self.is_fifo { EXPIRED } else { GONE });
        self.try_entries("ChangeMessageVisibility", &entries, Some(excuse)).await.map(drop)
    }

    /// Tries up to three times, as SDKs do.
    async fn delete(&self, mut held: Vec<Received>) -> Result<()> {
        held.iter().for_each(|message| self.history.borrow_mut().handle_deleting(message));
        for _ in 0..3 {
            if held.is_empty() {
                break;
            }
            let entries = Vec::from_iter(held.iter().map(|it| json!({ "ReceiptHandle": it.handle })));
            let mut results =
                self.try_entries("DeleteMessage", &entries, self.is_fifo.then_some(EXPIRED)).await?.into_iter();
            let deleted = held.extract_if(.., |_| results.next().flatten().is_some());
            deleted.for_each(|message| self.history.borrow_mut().handle_deleted(&message));
        }
        Ok(())
    }
}
