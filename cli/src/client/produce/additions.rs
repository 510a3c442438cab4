//! What flags add to each message.

use std::time::Duration;

use clap::Args;
use tidelog_client::{Error, Message, Result, Timestamp};
use tidelog_env::Env;
use tidelog_proto::units::parse_duration;

#[derive(Args)]
pub(super) struct Additions {
    /// A header for every message; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = header)]
    header: Vec<(String, String)>,
    /// The id of the one message, so that a repeat within five minutes is not stored
    #[arg(long, value_name = "ID")]
    id: Option<String>,
    /// How long work queues hold each message back
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    delay: Option<Duration>,
    /// For work queues: 0 to 9, 9 first
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=9))]
    priority: Option<u8>,
    /// How long after it is due work queues may deliver each message
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
    #[arg(skip)]
    has_given_id: bool,
}

fn header(text: &str) -> std::result::Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write it as NAME=VALUE")
}

impl Additions {
    /// Fails for flags that no message could have.
    pub(super) fn check(&mut self) -> Result<()> {
        let mut message = Message::new("");
        self.apply(&mut message)?;
        self.has_given_id = false;
        message.check()
    }

    pub(super) fn apply(&mut self, message: &mut Message) -> Result<()> {
        let own_id = message.id.take();
        self.header.iter().try_for_each(|(name, value)| message.add_header(name, Some(value.clone().into())))?;
        let given_id = self.id.clone().or(message.id.take());
        if given_id.is_some() && std::mem::replace(&mut self.has_given_id, true) {
            return Err(Error::invalid("an id is for one message, and a second one with it would not be stored"));
        }
        (message.id, message.priority) = (given_id.or(own_id), self.priority.or(message.priority));
        match self.delay.or(self.ttl) {
            Some(_) => message.schedule(Timestamp::from(Env::real().clock.now()), self.delay, self.ttl),
            None => Ok(()),
        }
    }
}
