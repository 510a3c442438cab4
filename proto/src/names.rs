//! The names of topics, groups and the like.

use crate::units::quoted;
use crate::{Error, Result, limits};

/// Whether a byte may stand in any name, and so in a path, a URL or a command as it is.
pub(crate) fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"._-".contains(&byte)
}

/// Checks the name of a `kind` of thing, such as a topic.
pub fn check_name(kind: &str, name: &str) -> Result<()> {
    check(kind, name, name.bytes().all(is_plain), "of A-Z a-z 0-9 . _ -")
}

/// Checks a group's name. Kafka takes any text for one, and applications make use of that.
pub fn check_group_name(name: &str) -> Result<()> {
    check("group", name, !name.contains(char::is_control), "bytes without control characters")
}

/// Checks what a member or a worker calls itself.
pub fn check_label(label: &str) -> Result<()> {
    if label.len() > limits::LABEL_BYTES || label.contains(char::is_control) {
        return Err(Error::invalid(format!("`label` must be at most {} bytes of printable text", limits::LABEL_BYTES)));
    }
    Ok(())
}

/// No URL can have a segment of one or two dots.
fn check(kind: &str, name: &str, has_good_characters: bool, characters: &str) -> Result<()> {
    if has_good_characters && (1..=limits::NAME_BYTES).contains(&name.len()) && name != "." && name != ".." {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{} is not a valid {kind} name: use 1 to {} {characters} (but not \".\" or \"..\")",
        quoted(name),
        limits::NAME_BYTES
    )))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorCode;

    #[test]
    fn names_are_safe_in_paths_and_urls() {
        for good in ["orders", "A.b_c-9", "...", &"x".repeat(249)] {
            assert_eq!(check_name("topic", good), Ok(()));
        }
        for bad in ["", ".", "..", "a/b", "a b", "café", "a\n", &"x".repeat(250)] {
            assert_eq!(check_name("topic", bad).unwrap_err().code, ErrorCode::InvalidArgument, "{bad}");
        }
    }

    #[test]
    fn a_group_may_have_any_name_that_can_be_printed() {
        for good in ["billing", "eu/billing: v2, @home", "café", "../x"] {
            assert_eq!(check_group_name(good), Ok(()));
        }
        for bad in ["", ".", "..", "a\n", "\u{1b}[2J", &"é".repeat(125)] {
            assert_eq!(check_group_name(bad).unwrap_err().code, ErrorCode::InvalidArgument, "{bad}");
        }
    }
}
