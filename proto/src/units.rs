//! Durations and sizes as people write them: `500ms`, `7d`, `64MiB`.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;

use crate::{Error, Result};

/// Reads a duration such as `500ms`, `30s`, `1h30m` or `7d`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    // humantime panics on some sums that overflow, so it is given one term at a time.
    let (mut sum, mut rest) = (Duration::ZERO, text);
    loop {
        let unit_start = rest.find(char::is_alphabetic).unwrap_or(rest.len());
        let term_end = rest[unit_start..].find(|c: char| c.is_ascii_digit()).map_or(rest.len(), |at| unit_start + at);
        let term = humantime::parse_duration(&rest[..term_end])
            .map_err(|_| Error::invalid(format!("{} is not a duration such as 500ms, 30s, 1h or 7d", quoted(text))))?;
        sum =
            sum.checked_add(term).ok_or_else(|| Error::invalid(format!("{} is too long a duration", quoted(text))))?;
        rest = &rest[term_end..];
        if rest.is_empty() {
            return Ok(sum);
        }
    }
}

/// Writes a duration in the largest unit that holds it exactly.
pub fn format_duration(duration: Duration) -> String {
    const SECOND: u128 = 1_000_000_000;
    let units = [("d", 86_400 * SECOND), ("h", 3_600 * SECOND), ("m", 60 * SECOND), ("s", SECOND), ("ms", 1_000_000)];
    match duration.as_nanos() {
        0 => "0s".to_owned(),
        nanos => {
            let (unit, size) = units.into_iter().find(|(_, size)| nanos.is_multiple_of(*size)).unwrap_or(("ns", 1));
            format!("{}{unit}", nanos / size)
        }
    }
}

/// `duration` if the setting called `name` may have it.
pub fn duration_within(name: &str, duration: Duration, range: RangeInclusive<Duration>) -> Result<Duration> {
    if range.contains(&duration) {
        return Ok(duration);
    }
    let [least, most, given] = [*range.start(), *range.end(), duration].map(format_duration);
    Err(Error::invalid(format!("`{name}` must be {least} to {most}, not {given}")))
}

/// Reads a byte count, or a size such as `64MiB` or `1.5GB`.
pub fn parse_size(text: &str) -> Result<u64> {
    // `64M` could be decimal or binary, so a unit must end in B. The library saturates where it overflows, and rounds
    // down to zero, which would mean "no limit".
    let least = u64::from(text.contains(|c| ('1'..='9').contains(&c)));
    let is_exact = |size: &ByteSize| text.ends_with(['B', 'b']) && (least..u64::MAX).contains(&size.0);
    let with_unit = || text.parse().ok().filter(is_exact);
    let bytes = text.parse().ok().or_else(|| Some(with_unit()?.0));
    bytes.ok_or_else(|| Error::invalid(format!("{} is not a size such as 4096, 64MiB or 10GB", quoted(text))))
}

/// Writes a size for people to read, to one decimal unless it is a whole number of its unit.
pub fn format_size(bytes: u64) -> String {
    let is_whole = bytes.trailing_zeros() >= bytes.checked_ilog2().unwrap_or(0) / 10 * 10;
    format!("{:.*}", usize::from(!is_whole), ByteSize(bytes))
}

/// A user's text as an error message shows it: quoted, escaped, and cut if it is long.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(64) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_back_as_written() {
        for text in ["0s", "500ms", "30s", "90m", "1h", "7d", "1500ns"] {
            assert_eq!(format_duration(parse_duration(text).unwrap()), text);
        }
        for bad in ["", "5", "-1s", "soon", "99999999999999999999999d"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn the_terms_of_a_duration_add_up_and_a_sum_that_overflows_is_refused() {
        for (text, millis) in [("1h30m", 5_400_000), (" 1 min 1.5s 500000µs ", 62_000), ("999ms1ms", 1_000), ("0", 0)]
        {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_millis(millis), "{text}");
        }
        for text in ["18446744073709551615s1000ms", "500ms 18446744073709551615.5s", "18446744073709551615s1s"] {
            assert!(parse_duration(text).unwrap_err().message.contains("too long"), "{text}");
        }
    }

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        let good = [("4096", 4096), ("0B", 0), ("64MiB", 64 << 20), ("1 gb", 1_000_000_000), ("1.5KiB", 1536)];
        for (text, bytes) in good {
            assert_eq!(parse_size(text).unwrap(), bytes);
        }
        for bad in
            ["", "MiB", "-1", "1.5", "0.5B", "0.0001kB", "64M", "1e9", "99999999999TiB", "99999999999999999999999"]
        {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
        assert_eq!([0, 1536, 64 << 20, (64 << 20) + 1].map(format_size), ["0 B", "1.5 KiB", "64 MiB", "64.0 MiB"]);
    }
}
