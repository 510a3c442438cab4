//! The two kinds of text by which callers name things.

use crate::fault::{Fault, Faulty};

/// Whether a text is fit to be an entry's id, a permission's label or the first part of a queue's name.
pub(crate) fn is_plain(text: &str) -> bool {
    (1..=80).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// The id of a group, for deduplication or of a receive, which may also have punctuation.
pub(crate) fn punctuated(parameter: &str, id: Option<String>) -> Faulty<Option<String>> {
    match id {
        Some(id) if !(1..=128).contains(&id.len()) || !id.bytes().all(|byte| byte.is_ascii_graphic()) => {
            let reason =
                format!("{parameter} can only include alphanumeric and punctuation characters. 1 to 128 in length");
            Err(Fault::invalid_value(parameter, id, reason))
        }
        good => Ok(good),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_has_up_to_128_visible_characters() {
        let is_good = |id: &str| punctuated("Id", Some(id.to_owned())).is_ok();
        assert_eq!(["a:/~", &"a".repeat(128)].map(is_good), [true; 2]);
        assert_eq!(["", "a b", "é", &"a".repeat(129)].map(is_good), [false; 4]);
    }
}
