//! The messages of one publish request, whichever front door they came through.

use crate::units::format_size;
use crate::{Error, Header, Message, Result, limits};

/// Messages that are each within the limits of a message, and together within those of a request.
#[derive(Debug, Default)]
pub struct Submission {
    messages: Vec<(Message, Option<u32>)>,
    size_bytes: usize,
    headers: usize,
}

impl Submission {
    /// Checks and adds a message, with the partition that it asks for if it does.
    pub fn push(&mut self, message: Message, partition: Option<u32>) -> Result<()> {
        message.check()?;
        let size_bytes = self.size_bytes + message.size_bytes();
        let headers = self.headers + message.headers.len();
        check_totals(self.messages.len() + 1, headers, size_bytes)?;
        (self.size_bytes, self.headers) = (size_bytes, headers);
        self.messages.push((message, partition));
        Ok(())
    }

    /// Gives `headers` to each message that lacks the first of them, as long as the limits leave room.
    pub fn inherit(&mut self, headers: &[Header]) {
        let Some(first) = headers.first() else { return };
        let added_bytes = Message { headers: headers.to_vec(), ..Message::default() }.size_bytes();
        for (message, _) in &mut self.messages {
            let (count, size_bytes) = (self.headers + headers.len(), self.size_bytes + added_bytes);
            if message.headers.iter().all(|header| header.name != first.name)
                && message.headers.len() + headers.len() <= limits::MESSAGE_HEADERS
                && message.size_bytes() + added_bytes <= limits::MESSAGE_BYTES
                && check_totals(0, count, size_bytes).is_ok()
            {
                message.headers.extend_from_slice(headers);
                (self.headers, self.size_bytes) = (count, size_bytes);
            }
        }
    }

    /// Fails unless several are within the limits of a request together.
    pub fn check_together<'a>(all: impl Iterator<Item = &'a Self> + Clone) -> Result<()> {
        let sum = |part: fn(&Self) -> usize| all.clone().map(part).sum();
        check_totals(sum(|it| it.messages.len()), sum(|it| it.headers), sum(|it| it.size_bytes))
    }

    /// The size of all keys, bodies and headers.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// The messages in order, each with the partition that it asks for.
    pub fn messages(&self) -> &[(Message, Option<u32>)] {
        &self.messages
    }
}

pub(crate) fn check_totals(messages: usize, headers: usize, size_bytes: usize) -> Result<()> {
    let limit = if messages > limits::REQUEST_MESSAGES {
        format!("{} messages", limits::REQUEST_MESSAGES)
    } else if headers > limits::REQUEST_HEADERS {
        format!("{} headers", limits::REQUEST_HEADERS)
    } else if size_bytes > limits::REQUEST_BYTES {
        format_size(limits::REQUEST_BYTES as u64)
    } else {
        return Ok(());
    };
    Err(Error::too_large(format!("a request may have at most {limit}; split it")))
}
