//! Message bodies that say which message they are.

use std::fmt;

use bytes::{Buf, BufMut, Bytes};

const TAG_BYTES: usize = 12;

/// Names one message of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag {
    /// Who sent it.
    pub writer: u32,
    /// How many that writer had sent before.
    pub number: u32,
}

impl Tag {
    /// The tag, its size, and filling that depends on both, so that any change to the body shows.
    pub(crate) fn body(self, size_bytes: usize) -> Bytes {
        let size_bytes = size_bytes.max(TAG_BYTES);
        let mut body = Vec::with_capacity(size_bytes + 8);
        [self.writer, self.number, size_bytes as u32].into_iter().for_each(|field| body.put_u32(field));
        let mut filling = (u64::from(self.writer) << 32) | u64::from(self.number);
        while body.len() < size_bytes {
            filling = filling.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23);
            body.put_u64(filling);
        }
        body.truncate(size_bytes);
        body.into()
    }

    /// The tag of a body that is exactly as [`Tag::body`] made it.
    pub(crate) fn of(body: &[u8]) -> Option<Self> {
        let mut fields = body.get(..TAG_BYTES)?;
        let tag = Self { writer: fields.get_u32(), number: fields.get_u32() };
        (tag.body(body.len()) == body).then_some(tag)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "message {} of writer {}", self.number, self.writer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_body_is_not_taken_for_the_message() {
        let tag = Tag { writer: 1, number: 2 };
        let body = tag.body(40).to_vec();
        assert_eq!((Tag::of(&body), Tag::of(&body[..39])), (Some(tag), None));
        assert_eq!(Tag::of(&[&body[..39], &[!body[39]]].concat()), None);
    }
}
