//! W3C Trace Context, which messages carry in a header.

use crate::Header;

/// The name of the header, in messages and in HTTP.
pub const TRACEPARENT: &str = "traceparent";

/// The header that may go with it.
pub const TRACESTATE: &str = "tracestate";

/// The span that a message or a request comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    /// Never zero.
    pub trace: u128,
    /// Never zero.
    pub span: u64,
    /// Whether the trace is being recorded.
    pub is_sampled: bool,
}

impl TraceParent {
    /// Reads `00-TRACE-SPAN-FLAGS`. Anything else starts no trace, and is no error.
    pub fn parse(value: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(value.strip_prefix(b"00-")?).ok()?.split('-');
        let mut hex = |digits| {
            let is_hex = |field: &&str| field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(fields.next().filter(|field| field.len() == digits).filter(is_hex)?, 16).ok()
        };
        let (trace, span, flags) = (hex(32)?, hex(16)? as u64, hex(2)?);
        (trace != 0 && span != 0 && fields.next().is_none()).then_some(Self { trace, span, is_sampled: flags & 1 == 1 })
    }

    /// The one in a message's headers.
    pub fn of(headers: &[Header]) -> Option<Self> {
        Self::parse(headers.iter().find(|header| header.name == TRACEPARENT)?.value.as_deref()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_parent_is_read() {
        let good = "00-000000000000000000000000000000a1-00000000000000b2-01";
        assert_eq!(
            TraceParent::parse(good.as_bytes()),
            Some(TraceParent { trace: 0xa1, span: 0xb2, is_sampled: true })
        );
        assert!(!TraceParent::parse(good.replace("-01", "-00").as_bytes()).unwrap().is_sampled);
        for (from, to) in [("a1", "00"), ("b2", "00"), ("a1", "A1"), ("-01", "-+1"), ("-01", "-01-"), ("-01", "")] {
            assert_eq!(TraceParent::parse(good.replace(from, to).as_bytes()), None, "{to}");
        }
    }
}
