//! Checks that every length and count in a message is true, before the message is decoded.
//!
//! kafka-protocol sets aside room for as many elements as a list announces, so a frame of 20 bytes could ask it for
//! hundreds of gigabytes. A walk over the frame, which allocates nothing, rules that out.

/// One part of a message, in the versions before Kafka's "flexible" encoding.
#[derive(Clone, Copy)]
pub(super) enum Field {
    /// Numbers, of this many bytes together.
    Fixed(usize),
    /// A length of 16 bits, or -1, and that many bytes.
    Text,
    /// A length of 32 bits, or -1, and that many bytes.
    Blob,
    /// A count of 32 bits, or -1, and that many elements with these fields.
    List(&'static [Field]),
    /// A field from this version on.
    Since(i16, &'static Field),
    /// A field up to this version.
    Until(i16, &'static Field),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Misfit {
    #[error("it is cut short, or a length or count in it is wrong")]
    CutShort,
    #[error("its lists have more than {0} elements")]
    TooMany(usize),
}

/// The number of elements in all lists of a message. As in Kafka, bytes after its last field are ignored.
pub(super) fn measure(fields: &[Field], version: i16, message: &[u8], most: usize) -> Result<usize, Misfit> {
    let mut walk = Walk { rest: message, version, elements: 0, most };
    fields.iter().try_for_each(|field| walk.pass(field)).map(|()| walk.elements)
}

struct Walk<'a> {
    rest: &'a [u8],
    version: i16,
    elements: usize,
    most: usize,
}

impl Walk<'_> {
    fn pass(&mut self, field: &Field) -> Result<(), Misfit> {
        let size_bytes = match *field {
            Field::Fixed(size_bytes) => size_bytes,
            Field::Text => self.length(|bytes| i16::from_be_bytes(bytes).into())?,
            Field::Blob => self.length(i32::from_be_bytes)?,
            Field::List(fields) => {
                let count = self.length(i32::from_be_bytes)?;
                self.elements += count;
                if self.elements > self.most {
                    return Err(Misfit::TooMany(self.most));
                }
                return (0..count).flat_map(|_| fields).try_for_each(|field| self.pass(field));
            }
            Field::Since(first, field) if self.version >= first => return self.pass(field),
            Field::Until(last, field) if self.version <= last => return self.pass(field),
            Field::Since(..) | Field::Until(..) => 0,
        };
        self.rest.split_off(..size_bytes).map(drop).ok_or(Misfit::CutShort)
    }

    fn length<const N: usize>(&mut self, read: impl FnOnce([u8; N]) -> i32) -> Result<usize, Misfit> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(Misfit::CutShort)?;
        self.rest = rest;
        match read(*bytes) {
            -1 => Ok(0),
            length => usize::try_from(length).ok().filter(|length| *length <= rest.len()).ok_or(Misfit::CutShort),
        }
    }
}
