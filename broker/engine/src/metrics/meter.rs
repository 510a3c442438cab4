//! A rate that can be read at any time, without a task or an earlier reading.

use tidelog_proto::Timestamp;

const SECONDS: usize = 10;

/// Counts by the second, for the present one and those of the window before it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Meter {
    /// The second that the first count is of.
    newest: i64,
    counts: [u64; SECONDS + 1],
}

impl Meter {
    pub(crate) fn add(&mut self, now: Timestamp, amount: u64) {
        self.advance(now);
        self.counts[0] += amount;
    }

    /// The mean of the last ten whole seconds.
    pub(crate) fn per_second(&self, now: Timestamp) -> f64 {
        let mut meter = self.clone();
        meter.advance(now);
        meter.counts[1..].iter().sum::<u64>() as f64 / SECONDS as f64
    }

    /// A clock that is set back starts the window anew.
    fn advance(&mut self, now: Timestamp) {
        let second = now.0.div_euclid(1_000);
        match second - std::mem::replace(&mut self.newest, second) {
            0 => {}
            passed if (1..=SECONDS as i64).contains(&passed) => {
                self.counts.rotate_right(passed as usize);
                self.counts[..passed as usize].fill(0);
            }
            _ => self.counts.fill(0),
        }
    }
}

/// The sum of meters' rates. Each is a number of tenths, and so is this.
pub(crate) fn total_rate(rates: impl Iterator<Item = f64>) -> f64 {
    rates.map(|rate| (rate * SECONDS as f64).round() as u64).sum::<u64>() as f64 / SECONDS as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_the_mean_of_the_last_ten_whole_seconds() {
        let mut meter = Meter::default();
        (0..150).for_each(|tenth| meter.add(Timestamp(1_000_000 + 100 * tenth), 3));
        let rates =
            [14_950, 15_000, 20_000, 24_999, 25_000, 900_000].map(|at| meter.per_second(Timestamp(1_000_000 + at)));
        assert_eq!(rates, [30.0, 30.0, 15.0, 3.0, 0.0, 0.0]);
    }
}
