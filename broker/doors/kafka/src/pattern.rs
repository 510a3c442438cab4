//! The regular expressions by which clients choose topics and transactional ids.

use kafka_protocol::ResponseError;
use regex_lite::{Regex, RegexBuilder};

use crate::refusal::{Refusal, Refused};

/// A pattern's text, and its compiled form. Matching a name takes time in proportion to the second.
const PATTERN_BYTES: usize = 4 << 10;
const COMPILED_BYTES: usize = 128 << 10;

/// It has to match a whole name.
pub(super) fn compile(pattern: &str) -> Refused<Regex> {
    let invalid = |why: String| Refusal::new(ResponseError::InvalidRegularExpression, why);
    if pattern.len() > PATTERN_BYTES {
        return Err(invalid(format!("a pattern may have {PATTERN_BYTES} bytes")));
    }
    let build = |text: &str| {
        RegexBuilder::new(text).size_limit(COMPILED_BYTES).build().map_err(|error| invalid(error.to_string()))
    };
    // By itself first, or `a)|(b` would pass.
    build(pattern).and_then(|_| build(&format!("^(?:{pattern})$")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_and_has_limits() {
        let pattern = compile(r"eu\..*|us").unwrap();
        assert_eq!(
            ["eu.orders", "us", "us.orders", "neu.orders"].map(|name| pattern.is_match(name)),
            [true, true, false, false]
        );
        for bad in ["a)|(b", "[", "(a{1000}){1000}", &"a".repeat(PATTERN_BYTES + 1)] {
            assert!(compile(bad).is_err(), "{bad}");
        }
    }
}
