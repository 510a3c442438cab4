//! The types of Kafka's settings, and the one way in which each value is written.

use std::ops::RangeInclusive;

use tidelog_proto::units::quoted;

/// Only a list of throttled replicas comes near this.
const VALUE_BYTES: usize = 1 << 10;

#[derive(Clone)]
pub(super) enum Kind {
    Boolean,
    Choice(&'static [&'static str]),
    Int(RangeInclusive<i64>),
    Long(RangeInclusive<i64>),
    /// Any that passes the check, which these words describe.
    Text(fn(&str) -> bool, &'static str),
    /// A double from 0 to 1.
    Ratio,
    /// Of these words, or of any if there are none.
    List(&'static [&'static str]),
}

pub(super) const fn int(least: i64) -> Kind {
    Kind::Int(least..=i32::MAX as i64)
}

pub(super) const fn long(least: i64) -> Kind {
    Kind::Long(least..=i64::MAX)
}

impl Kind {
    /// Its number in DescribeConfigs.
    pub(super) fn code(&self) -> i8 {
        match self {
            Self::Boolean => 1,
            Self::Choice(_) | Self::Text(..) => 2,
            Self::Int(_) => 3,
            Self::Long(_) => 5,
            Self::Ratio => 6,
            Self::List(_) => 7,
        }
    }

    /// A value as it is read back, or what is wrong with it.
    pub(super) fn normalize(&self, value: &str) -> Result<String, String> {
        let value = value.trim();
        let (normal, wanted) = match self {
            _ if value.len() > VALUE_BYTES => (None, format!("at most {VALUE_BYTES} bytes")),
            Self::Boolean => {
                (value.to_lowercase().parse().ok().map(|it: bool| it.to_string()), "true or false".to_owned())
            }
            Self::Choice(words) => (words.contains(&value).then(|| value.to_owned()), words.join(" or ")),
            Self::Text(is_valid, words) => (is_valid(value).then(|| value.to_owned()), (*words).to_owned()),
            Self::Int(range) | Self::Long(range) => (
                value.parse().ok().filter(|number| range.contains(number)).map(|number: i64| number.to_string()),
                format!("{} to {}", range.start(), range.end()),
            ),
            Self::Ratio => (
                value.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio)).map(|ratio: f64| format!("{ratio:?}")),
                "0 to 1".to_owned(),
            ),
            Self::List(words) => {
                let items = items(value);
                let are_known = words.is_empty() || items.iter().all(|item| words.contains(item));
                (are_known.then(|| items.join(",")), format!("a list of {}", words.join(" and ")))
            }
        };
        normal.ok_or_else(|| format!("must be {wanted}; it is given as {}", quoted(value)))
    }
}

/// A list's items, each once.
pub(super) fn items(list: &str) -> Vec<&str> {
    let mut items = Vec::new();
    for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        if !items.contains(&item) {
            items.push(item);
        }
    }
    items
}
