//! The order of each key's messages. None of this is stored: a new owner reads the unsettled messages again.
//!
//! A cursor admits messages in the order of the log, as far as workers need. Each key with an unsettled message has a
//! line, which knows only its first few. The others are parked in one set for all keys, and are read again when their
//! line runs short. So a stuck key costs a bit for each message behind it, and the cursor passes it.
//!
//! The number of lines is bounded. So that keys whose first message is delayed or blocked do not use them up, such a key
//! becomes dormant when lines get scarce: it keeps only that one offset, and its other messages are parked.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use tidelog_metadata::Attachment;
use tidelog_proto::subscription::{Mode, SubscriptionSettings};

use super::backlog::{Backlog, Tried};
use super::{Capacity, Facts};
use crate::offset_set::{self, OffsetSet};

/// Orders messages as they are delivered.
pub(super) type Rank = (Reverse<u8>, u64);

/// Orders the next messages of different keys: by priority, then by the place of their line, and then by offset.
type Offer = (Reverse<u8>, (u64, u64), u64);

/// Who gets a key's messages. In fifo mode that is `None`: anyone.
type Target = Option<Attachment>;

/// A growth of the topic. Beyond its boundary, a key waits while it has unsettled messages from before.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Gate {
    /// The number of partitions before it, which names it.
    pub(crate) partitions: u32,
    pub(crate) boundary: u64,
    /// `None` until every partition has told its part.
    pub(crate) holdovers: Option<Arc<BTreeSet<u64>>>,
}

#[derive(Debug, Default)]
struct Line {
    /// Its first unsettled messages, and some that have been settled out of turn.
    known: VecDeque<u64>,
    /// Its further messages are parked within these offsets.
    parked: Option<RangeInclusive<u64>>,
    offered: Option<(Target, Offer)>,
    /// In a fair queue, where the cursor was when it last had its turn, and the number of that turn. The messages before
    /// the cursor go first, and so do the lines that had an earlier turn there.
    served_at: (u64, u64),
}

impl Line {
    fn place(&self, (priority, offset): Rank) -> Offer {
        (priority, (offset, u64::MAX).max(self.served_at), offset)
    }
}

#[derive(Debug)]
struct Dormant {
    head: u64,
    parked: Range<u64>,
}

#[derive(Debug)]
pub(super) struct Keys {
    mode: Mode,
    is_fair: bool,
    /// How many it has given, if it is fair.
    turns: u64,
    capacity: Capacity,
    /// All unsettled messages before it are known or parked.
    pub(super) cursor: u64,
    lines: BTreeMap<u64, Line>,
    dormant: BTreeMap<u64, Dormant>,
    key_of: BTreeMap<u64, u64>,
    parked: OffsetSet,
    /// The keys whose lines run short, by where their parked messages begin.
    hungry: BTreeSet<(u64, u64)>,
    offers: BTreeMap<Target, BTreeSet<Offer>>,
    workers: Vec<Attachment>,
    pub(super) gates: Vec<Gate>,
}

impl Keys {
    pub(super) fn new(
        &SubscriptionSettings { mode, fair: is_fair, .. }: &SubscriptionSettings,
        capacity: Capacity,
    ) -> Self {
        let (lines, dormant, key_of, parked, hungry, offers, workers, gates) = Default::default();
        Self {
            mode,
            is_fair,
            turns: 0,
            capacity,
            cursor: 0,
            lines,
            dormant,
            key_of,
            parked,
            hungry,
            offers,
            workers,
            gates,
        }
    }

    /// Takes the facts of all unsettled messages from the cursor up to `end`.
    pub(super) fn admit(&mut self, facts: &[Facts], end: u64, backlog: &Backlog) -> Vec<u64> {
        let mut keys = BTreeSet::new();
        for &Facts { offset, key, .. } in facts.iter().filter(|facts| backlog.is_live(facts.offset)) {
            self.wake(key);
            if !(self.lines.get(&key).is_none_or(|line| line.parked.is_none()) && self.line_up(key, offset)) {
                let first = self.lines[&key].parked.as_ref().map_or(offset, |parked| *parked.start());
                self.park(key, Some(first..=offset));
                self.parked.insert(offset);
            }
            keys.insert(key);
        }
        self.cursor = end;
        self.review(keys, backlog)
    }

    /// Takes the facts of the messages at `offsets`, which were the parked ones from `from` on.
    pub(super) fn refill(&mut self, facts: &[Facts], from: u64, offsets: &[u64], backlog: &Backlog) -> Vec<u64> {
        // A key that has become dormant meanwhile may have parked more among them, and the read counts only up to those.
        let last = offsets.last().copied().unwrap_or(self.cursor);
        let unread = offset_set::starting_at(&self.parked, from).find(|it| offsets.binary_search(it).is_err());
        let read = match unread.filter(|unread| *unread <= last) {
            Some(unread) if unread == from => return Vec::new(),
            unread => from..=unread.map_or(last, |unread| unread - 1),
        };
        // By key, where its parked messages begin afterwards. A line that has no room for one takes no later one.
        let begins_within = |line: &Line| line.parked.as_ref().is_some_and(|parked| read.contains(parked.start()));
        let hungry = self.hungry.range((*read.start(), 0)..=(*read.end(), u64::MAX));
        let mut resumes: BTreeMap<u64, u64> = hungry.map(|(_, key)| (*key, read.end() + 1)).collect();
        for &Facts { offset, key, .. } in facts.iter().filter(|facts| read.contains(&facts.offset)) {
            if self.parked.contains(offset) && self.lines.get(&key).is_some_and(begins_within) {
                let resume = resumes.entry(key).or_insert(read.end() + 1);
                if *resume > offset && self.line_up(key, offset) {
                    self.parked.remove(offset);
                } else {
                    *resume = offset.min(*resume);
                }
            }
        }
        for (&key, &resume) in &resumes {
            let last = self.lines[&key].parked.as_ref().map_or(0, |parked| *parked.end());
            self.park(key, (resume <= last).then_some(resume..=last));
        }
        self.review(resumes.into_keys().collect(), backlog)
    }

    /// Looks again at the keys of the messages whose standing has changed. Like the other calls that change lines, it
    /// returns the messages to recall: those that a worker holds behind one that it does not.
    pub(super) fn follow(&mut self, touched: &OffsetSet, backlog: &Backlog) -> Vec<u64> {
        if !self.parked.is_disjoint(touched) {
            self.parked -= touched - &backlog.unsettled;
            backlog.condemned.iter().for_each(|condemned| self.parked -= touched & condemned);
        }
        self.review(among(touched, &self.key_of).map(|(_, key)| *key).collect(), backlog)
    }

    pub(super) fn rearrange(
        &mut self,
        workers: Option<&[Attachment]>,
        gates: Vec<Gate>,
        backlog: &Backlog,
    ) -> Vec<u64> {
        let workers = workers.filter(|_| self.mode != Mode::Fifo).unwrap_or(&self.workers).to_vec();
        if self.workers == workers && self.gates == gates {
            return Vec::new();
        }
        (self.workers, self.gates) = (workers, gates);
        self.review(self.lines.keys().copied().collect(), backlog)
    }

    /// What `worker` may be given, in order. A message counts as given for those after it. In fifo mode those follow it
    /// at once if there may be `several_per_key`, and otherwise not at all.
    pub(super) fn candidates<'a>(
        &'a self,
        worker: Target,
        several_per_key: bool,
        backlog: &'a Backlog,
    ) -> impl Iterator<Item = Rank> + 'a {
        let is_fifo = self.mode == Mode::Fifo;
        let mut heads = self.offers.get(&worker.filter(|_| !is_fifo)).into_iter().flatten().copied().peekable();
        let mut followers = BinaryHeap::<Reverse<Offer>>::new();
        std::iter::from_fn(move || {
            let follower = followers.peek().map(|follower| follower.0);
            let (priority, _, offset) = heads
                .next_if(|head| follower.is_none_or(|follower| !is_fifo && *head < follower))
                .or_else(|| Some(followers.pop()?.0))?;
            if !is_fifo || several_per_key {
                let key = self.key_of[&offset];
                let line = &self.lines[&key];
                let mut later = line.known.range(line.known.partition_point(|other| *other <= offset)..);
                let follower = later.find(|it| backlog.is_live(**it)).and_then(|it| self.rank(key, *it, backlog));
                // In fifo mode it must go with the message before it, so its own priority must not end the answer.
                let follower = follower.map(|(its, offset)| (if is_fifo { priority } else { its }, offset));
                followers.extend(follower.map(|rank| Reverse(line.place(rank))));
            }
            Some((priority, offset))
        })
    }

    /// A message of this key has been delivered. The caller has it reviewed.
    pub(super) fn handle_served(&mut self, key: u64) {
        if self.is_fair {
            self.turns += 1;
            self.lines.entry(key).and_modify(|line| line.served_at = (self.cursor, self.turns));
        }
    }

    /// The unsettled message of the same key just before this one, as far as it is known.
    pub(super) fn predecessor(&self, offset: u64, key: u64, backlog: &Backlog) -> Option<u64> {
        let known = &self.lines.get(&key)?.known;
        known.range(..known.partition_point(|other| *other < offset)).rfind(|other| backlog.is_live(**other)).copied()
    }

    /// Whether its key had an earlier unsettled message when it was last looked at.
    pub(super) fn is_behind(&self, offset: u64) -> bool {
        self.key_of.get(&offset).is_some_and(|key| self.head_before(offset, *key).is_some())
    }

    /// The first message of its key, if that is another.
    pub(super) fn head_before(&self, offset: u64, key: u64) -> Option<u64> {
        let head = self.lines.get(&key).and_then(|line| line.known.front().copied());
        head.or_else(|| Some(self.dormant.get(&key)?.head)).filter(|head| *head < offset)
    }

    /// The admitted messages that are due and wait for no other, in no order.
    pub(super) fn ready<'a>(&'a self, backlog: &'a Backlog) -> impl Iterator<Item = Rank> + 'a {
        self.lines.iter().filter_map(|(key, line)| self.rank(*key, *line.known.front()?, backlog))
    }

    /// Whether no line waits for a read to learn its first message.
    pub(super) fn knows_heads(&self) -> bool {
        self.hungry.iter().all(|(_, key)| !self.lines[key].known.is_empty())
    }

    pub(super) fn is_gated(&self, key: u64, offset: u64) -> bool {
        let holds = |gate: &Gate| gate.holdovers.as_ref().is_none_or(|holdovers| holdovers.contains(&key));
        self.gates.iter().any(|gate| offset >= gate.boundary && holds(gate))
    }

    /// The keys that may have an unsettled message before `boundary`, among those that have been admitted.
    pub(super) fn holdovers(&self, boundary: u64) -> Vec<u64> {
        let first = |line: &Line| line.known.front().or(line.parked.as_ref().map(RangeInclusive::start)).copied();
        let firsts = self.lines.iter().filter_map(|(key, line)| Some((*key, first(line)?)));
        let firsts = firsts.chain(self.dormant.iter().map(|(key, dormant)| (*key, dormant.head)));
        firsts.filter(|(_, first)| *first < boundary).map(|(key, _)| key).collect()
    }

    pub(super) fn has_room(&self) -> bool {
        self.lines.len() < self.capacity.keys
    }

    /// Whether some worker could use more offers.
    pub(super) fn is_short(&self) -> bool {
        let is_short = |target: Target| self.offers.get(&target).map_or(0, BTreeSet::len) < self.capacity.offers;
        match self.mode {
            Mode::KeyShared => self.workers.iter().copied().map(Some).any(is_short),
            Mode::Exclusive => self.workers.first().is_some_and(|active| is_short(Some(*active))),
            _ => is_short(None),
        }
    }

    /// Where to read parked messages from, and those messages.
    pub(super) fn to_refill(&self) -> Option<(u64, impl Iterator<Item = u64>)> {
        self.hungry.first().map(|(from, _)| (*from, offset_set::starting_at(&self.parked, *from)))
    }

    /// Adds a message to its key's line if there is room. A line always has room for a few.
    fn line_up(&mut self, key: u64, offset: u64) -> bool {
        let line = self.lines.entry(key).or_default();
        let known = self.key_of.len() - self.dormant.len();
        let most = if known < self.capacity.known { self.capacity.line } else { Capacity::LEAST_LINE };
        let has_room = line.known.len() < most;
        if has_room {
            line.known.push_back(offset);
            self.key_of.insert(offset, key);
        }
        has_room
    }

    fn park(&mut self, key: u64, parked: Option<RangeInclusive<u64>>) {
        if let Some(before) = self.lines.get_mut(&key).and_then(|line| std::mem::replace(&mut line.parked, parked)) {
            self.hungry.remove(&(*before.start(), key));
        }
    }

    fn review(&mut self, keys: BTreeSet<u64>, backlog: &Backlog) -> Vec<u64> {
        let mut recalls = Vec::new();
        for key in keys {
            self.wake(key);
            let Some(mut line) = self.lines.remove(&key) else { continue };
            while let Some(settled) = line.known.pop_front_if(|offset| !backlog.is_live(*offset)) {
                self.key_of.remove(&settled);
            }
            if let Some((target, rank)) = line.offered.take() {
                self.offers.entry(target).or_default().remove(&rank);
            }
            let recalled_before = recalls.len();
            line.offered =
                self.offer(key, &line, backlog, &mut recalls).map(|(target, rank)| (target, line.place(rank)));
            if recalls.len() == recalled_before && self.may_sleep(&line, backlog) {
                self.put_to_sleep(key, line, backlog);
                continue;
            }
            line.offered.iter().for_each(|(target, rank)| _ = self.offers.entry(*target).or_default().insert(*rank));
            if let Some(parked) = line.parked.as_ref().filter(|_| line.known.len() < Capacity::LEAST_LINE) {
                self.hungry.insert((*parked.start(), key));
            }
            if !line.known.is_empty() || line.parked.is_some() {
                self.lines.insert(key, line);
            }
        }
        self.offers.retain(|_, offers| !offers.is_empty());
        recalls
    }

    fn may_sleep(&self, line: &Line, backlog: &Backlog) -> bool {
        let is_not_due = |head: &u64| {
            backlog.index.priority_if_ready(*head).is_none()
                && backlog.tried.get(head).and_then(Tried::holder).is_none()
        };
        self.lines.len() >= self.capacity.awake
            && self.dormant.len() < self.capacity.dormant
            && line.known.front().is_some_and(is_not_due)
    }

    fn put_to_sleep(&mut self, key: u64, Line { mut known, parked, .. }: Line, backlog: &Backlog) {
        let head = known.pop_front().expect("a line sleeps for its first message");
        known.iter().for_each(|offset| _ = self.key_of.remove(offset));
        known.retain(|offset| backlog.is_live(*offset));
        self.parked.extend(&known);
        parked.iter().for_each(|parked| _ = self.hungry.remove(&(*parked.start(), key)));
        let first = known.front().or(parked.as_ref().map(RangeInclusive::start));
        let last = parked.as_ref().map(RangeInclusive::end).or(known.back());
        self.dormant.insert(key, Dormant { head, parked: first.zip(last).map_or(0..0, |(a, z)| *a..z + 1) });
    }

    /// Gives a dormant key its line back. The caller reviews it.
    fn wake(&mut self, key: u64) {
        if let Some(Dormant { head, parked }) = self.dormant.remove(&key) {
            let parked = (!parked.is_empty()).then(|| parked.start..=parked.end - 1);
            self.lines.insert(key, Line { known: [head].into(), parked, ..Line::default() });
        }
    }

    /// The line's next message to deliver, and to whom.
    fn offer(&self, key: u64, line: &Line, backlog: &Backlog, recalls: &mut Vec<u64>) -> Option<(Target, Rank)> {
        if self.mode == Mode::Fifo {
            return Some((None, self.rank(key, *line.known.front()?, backlog)?));
        }
        let holder = |offset: &u64| backlog.tried.get(offset).and_then(Tried::holder);
        let head_holder = holder(line.known.front()?);
        let mut rest = line.known.iter().filter(|offset| backlog.is_live(**offset));
        let next = *rest.find(|offset| holder(offset).is_none())?;
        recalls.extend(rest.filter(|offset| holder(offset).is_some()));
        // A key moves only once its old worker holds nothing of it.
        let target = Some(self.worker_of(key)?);
        head_holder.is_none_or(|holder| holder == target).then_some((target, self.rank(key, next, backlog)?))
    }

    fn rank(&self, key: u64, offset: u64, backlog: &Backlog) -> Option<Rank> {
        let priority = backlog.index.priority_if_ready(offset).filter(|_| !self.is_gated(key, offset))?;
        Some((Reverse(priority), offset))
    }

    /// Each key goes to the worker that scores highest for it, so a worker that comes or goes moves only its own keys.
    fn worker_of(&self, key: u64) -> Option<Attachment> {
        let score = |worker: &&Attachment| {
            let mixed = (key ^ worker.token).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93)
        };
        if self.mode == Mode::Exclusive { self.workers.first() } else { self.workers.iter().max_by_key(score) }.copied()
    }
}

/// The entries of `rows` whose offsets are in `offsets`. It goes through the smaller of the two.
fn among<'a, T>(offsets: &'a OffsetSet, rows: &'a BTreeMap<u64, T>) -> Box<dyn Iterator<Item = (u64, &'a T)> + 'a> {
    if offsets.len() < rows.len() as u64 {
        Box::new(offsets.iter().filter_map(|offset| Some((offset, rows.get(&offset)?))))
    } else {
        Box::new(rows.iter().filter(|(offset, _)| offsets.contains(**offset)).map(|(offset, row)| (*offset, row)))
    }
}
