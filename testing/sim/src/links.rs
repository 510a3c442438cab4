//! Faults on the links between hosts. They may overlap, and a link heals when its last fault ends.

use std::collections::BTreeMap;

/// What a fault does to a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    /// Packets wait and arrive when the fault ends, as TCP makes it look.
    Hold,
    /// Packets are lost for good. A connection that loses one hangs until it is given up.
    Drop,
    /// The same, from the first host to the second only.
    DropOneWay,
}

#[derive(Default)]
pub(crate) struct Links {
    /// The faults on each pair of hosts, in order of name, each with the host that it was aimed from.
    faults: BTreeMap<(String, String), Vec<(Cut, String)>>,
}

impl Links {
    pub(crate) fn cut(&mut self, from: &str, to: &str, cut: Cut) {
        self.change(from, to, |faults| faults.push((cut, from.to_owned())));
    }

    pub(crate) fn mend(&mut self, from: &str, to: &str, cut: Cut) {
        self.change(from, to, |faults| {
            faults.remove(faults.iter().position(|fault| *fault == (cut, from.to_owned())).expect("it was cut"));
        });
    }

    fn change(&mut self, from: &str, to: &str, change: impl FnOnce(&mut Vec<(Cut, String)>)) {
        let (a, b) = (from.min(to), from.max(to));
        let faults = self.faults.entry((a.to_owned(), b.to_owned())).or_default();
        change(faults);
        turmoil::release(a, b);
        if faults.iter().any(|(cut, _)| *cut == Cut::Hold) {
            turmoil::hold(a, b);
        }
        for (cut, from) in faults {
            match cut {
                Cut::Hold => {}
                Cut::Drop => turmoil::partition(a, b),
                Cut::DropOneWay => turmoil::partition_oneway(from.as_str(), if from == a { b } else { a }),
            }
        }
    }
}
