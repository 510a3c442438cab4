//! A queue as the records of `queue.proto`: all of it, or what has changed.
//!
//! A record holds how things are, not what happened, so a message that is nacked a thousand times between two records
//! costs one row. What reading has shown is in whole records only. A successor reads the messages after those again.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use tidelog_metadata::Floor;
use tidelog_proto::wire::state::v1 as wire;
use tidelog_proto::{Epoch, Offset, ProducerId, Result, Sequence, SubscriptionId, Timestamp, TopicId, limits};

use super::backlog::{Backlog, Changes, IN_FLIGHT, Reason, Stage, Tried};
use super::endings::STORED_TOKENS;
use super::index::{ByPriority, Index};
use super::letters::{Letters, Outlet};
use super::resting::Resting;
use super::timers::{Bucket, Timers};
use super::{Log, Place, Queue, Terms, Transfer};
use crate::offset_set::{OffsetSet, decode, encode, of_range};
use crate::queue::{worker_from_wire, worker_to_wire};

impl Queue {
    /// Whether it has something to store.
    pub(crate) fn has_changes(&self) -> bool {
        let Changes { tried, condemned, settled, .. } = &self.backlog.changes;
        let may_lose_messages = self.terms.is_compacted && !self.terms.settings.holds_retention;
        self.is_new
            || (may_lose_messages && self.own_before > self.stored_own_before)
            || self.letters.has_changed
            || [tried, settled].into_iter().chain(condemned).any(|set| !set.is_empty())
    }

    /// What has changed since the last record, or all there is.
    pub(crate) fn poll_record(&mut self, subscription: SubscriptionId, is_whole: bool) -> wire::QueueRecord {
        let (is_whole, mut changes) =
            (std::mem::take(&mut self.is_new) || is_whole, std::mem::take(&mut self.backlog.changes));
        changes.settled |= std::mem::take(&mut changes.passed);
        let has_letters = std::mem::take(&mut self.letters.has_changed) || is_whole;
        self.stored_own_before = self.own_before;
        let backlog = &mut self.backlog;
        if is_whole {
            [&mut backlog.index.due, &mut backlog.index.expiries]
                .into_iter()
                .for_each(|it| it.retain(&backlog.unsettled));
            backlog
                .index
                .ready
                .iter_mut()
                .chain(&mut backlog.index.delayed)
                .chain([&mut backlog.unsettled])
                .for_each(|it| _ = it.optimize());
        }
        let (tried, condemned, settled) = match is_whole {
            true => (&backlog.unsettled, &backlog.condemned, &OffsetSet::new()),
            false => (&changes.tried, &changes.condemned, &changes.settled),
        };
        let (unacked, retried) = if is_whole { backlog.endings.to_store() } else { (changes.unacked, BTreeMap::new()) };
        wire::QueueRecord {
            subscription: subscription.0,
            generation: self.generation,
            taken_in: backlog.taken_in,
            own_before: self.own_before,
            tally: Some(self.tally),
            index: is_whole.then(|| index_to_wire(backlog, self.terms.settings.ttl)),
            tried: rows_to_wire(backlog.tried.among(tried)),
            condemned: if condemned.iter().all(OffsetSet::is_empty) {
                Vec::new()
            } else {
                condemned.iter().map(encode).collect()
            },
            settled: encode(settled),
            unacked: encode(&unacked),
            retried: retried.iter().map(|(token, offsets)| (*token, encode(offsets))).collect(),
            letters: has_letters.then(|| letters_to_wire(&self.letters)),
        }
    }

    /// The queue that a subscription's records describe, if a whole one is among them.
    pub(crate) fn restore(terms: &Terms, records: Vec<wire::QueueRecord>, log: Log<'_>) -> Result<Option<Self>> {
        let (mut restored, mut ttl) = (None, terms.settings.ttl);
        for mut record in records {
            if let Some(index) = record.index.take() {
                let floor = Floor { generation: record.generation, offset: Offset(record.taken_in) };
                let backlog = &mut restored.insert(Self::new(terms.clone(), floor)).backlog;
                ttl = Duration::from_millis(index.ttl_ms);
                backlog.undated = decode(&index.undated)?;
                (backlog.unsettled, backlog.index) = index_from_wire(index)?;
            }
            if let Some(queue) = &mut restored {
                queue.take_in(Log { end: record.taken_in, ..log });
                queue.apply(record)?;
            }
        }
        if let Some(queue) = &mut restored {
            (queue.is_new, queue.backlog.changes) = (false, Changes::default());
            queue.admit_to = queue.backlog.stages[IN_FLIGHT].max().map(|last| last + 1);
            if ttl.as_millis() != terms.settings.ttl.as_millis() {
                queue.sort_anew(log.marks);
            }
        }
        Ok(restored)
    }

    fn apply(&mut self, record: wire::QueueRecord) -> Result<()> {
        for row in record.tried {
            let (offsets, tried) = (decode(&row.offsets)? & &self.backlog.unsettled, row_from_wire(row));
            self.backlog.index.withdraw(&offsets);
            self.backlog.index.resting.forget(&offsets);
            offsets.iter().for_each(|offset| self.backlog.put(offset, tried.clone()));
        }
        for (reason, offsets) in Reason::ALL.into_iter().zip(record.condemned) {
            self.backlog.condemn(&(decode(&offsets)? & &self.backlog.unsettled), reason);
        }
        self.backlog.forget(&decode(&record.settled)?);
        self.backlog.endings.note_unacked(&decode(&record.unacked)?);
        for (token, offsets) in record.retried {
            self.backlog
                .endings
                .note_retried(decode(&offsets)?.iter().take(STORED_TOKENS).map(|offset| (offset, token)));
        }
        self.tally = record.tally.unwrap_or_default();
        (self.own_before, self.stored_own_before) = (record.own_before, record.own_before);
        record
            .letters
            .into_iter()
            .try_for_each(|letters| letters_from_wire(letters).map(|letters| self.letters = letters))
    }
}

fn index_to_wire(Backlog { unsettled, index, undated, .. }: &Backlog, ttl: Duration) -> wire::QueueIndex {
    let timers = |timers: &Timers| {
        let bucket = |(first, it): (&Timestamp, &Bucket)| wire::Timers {
            first: first.0,
            last: it.last.0,
            offsets: encode(&it.offsets),
        };
        timers.buckets.iter().map(bucket).collect()
    };
    wire::QueueIndex {
        unsettled: encode(unsettled),
        unsorted: encode(&index.unsorted),
        urgent: encode(&index.urgent),
        vague: encode(&index.vague),
        ready: index.ready.iter().map(encode).collect(),
        delayed: index.delayed.iter().map(encode).collect(),
        due: timers(&index.due),
        expiries: timers(&index.expiries),
        ttl_ms: ttl.as_millis() as u64,
        undated: encode(undated),
        attempts: index.resting.attempts.iter().map(|(attempts, offsets)| (*attempts, encode(offsets))).collect(),
        resting: index.resting.until.iter().map(|(until, offsets)| (until.0, encode(offsets))).collect(),
    }
}

fn index_from_wire(wire: wire::QueueIndex) -> Result<(OffsetSet, Index)> {
    let by_priority = |stored: Vec<bytes::Bytes>| -> Result<ByPriority> {
        let mut sets = ByPriority::default();
        sets.iter_mut().zip(stored).try_for_each(|(set, stored)| decode(&stored).map(|decoded| *set = decoded))?;
        Ok(sets)
    };
    let timers = |stored: Vec<wire::Timers>| -> Result<Timers> {
        let bucket = |it: wire::Timers| {
            Ok((Timestamp(it.first), Bucket { last: Timestamp(it.last), offsets: decode(&it.offsets)? }))
        };
        Ok(Timers::from_buckets(stored.into_iter().map(bucket).collect::<Result<_>>()?))
    };
    let attempts = wire.attempts.iter().map(|(attempts, offsets)| Ok((*attempts, decode(offsets)?)));
    let resting = wire.resting.iter().map(|(until, offsets)| Ok((Timestamp(*until), decode(offsets)?)));
    let index = Index {
        resting: Resting::from_parts(attempts.collect::<Result<_>>()?, resting.collect::<Result<_>>()?),
        unsorted: decode(&wire.unsorted)?,
        urgent: decode(&wire.urgent)?,
        vague: decode(&wire.vague)?,
        ready: by_priority(wire.ready)?,
        delayed: by_priority(wire.delayed)?,
        due: timers(wire.due)?,
        expiries: timers(wire.expiries)?,
    };
    Ok((decode(&wire.unsettled)?, index))
}

/// Rows that follow each other and are alike are stored as one.
fn rows_to_wire(rows: Vec<(Range<u64>, &Tried)>) -> Vec<wire::Tried> {
    let mut runs = Vec::<(OffsetSet, &Tried)>::new();
    for (run, tried) in rows {
        match runs.last_mut() {
            Some((offsets, alike)) if *alike == tried => _ = offsets.insert_range(run),
            _ => runs.push((of_range(run), tried)),
        }
    }
    let row = |(offsets, tried): (OffsetSet, &Tried)| {
        let (stage, until, token, worker) = match tried.stage {
            Stage::InFlight { token, until, worker } => (wire::Stage::InFlight, until.0, token, worker),
            Stage::Waiting { until } => (wire::Stage::Waiting, until.0, 0, None),
            Stage::Ready => (wire::Stage::Ready, 0, 0, None),
            Stage::Blocked => (wire::Stage::Blocked, 0, 0, None),
            Stage::Condemned => (wire::Stage::Condemned, 0, 0, None),
        };
        wire::Tried {
            offsets: encode(&offsets),
            stage: stage.into(),
            attempts: tried.attempts,
            first_delivered_at: tried.first_delivered_at.map(|at| at.0),
            priority: tried.priority.into(),
            until,
            token,
            worker: worker.map(worker_to_wire),
            expires_at: tried.expires_at.map(|at| at.0),
            is_suspect: tried.is_suspect,
            note: tried.note.as_deref().unwrap_or_default().to_owned(),
            acked_in: tried.acked_in.map(Into::into),
        }
    };
    runs.into_iter().map(row).collect()
}

fn row_from_wire(row: wire::Tried) -> Tried {
    let (until, worker) = (Timestamp(row.until), row.worker.map(worker_from_wire));
    let stage = match row.stage() {
        wire::Stage::InFlight => Stage::InFlight { token: row.token, until, worker },
        wire::Stage::Waiting => Stage::Waiting { until },
        wire::Stage::Ready | wire::Stage::Unspecified => Stage::Ready,
        wire::Stage::Blocked => Stage::Blocked,
        wire::Stage::Condemned => Stage::Condemned,
    };
    Tried {
        stage,
        attempts: row.attempts,
        first_delivered_at: row.first_delivered_at.map(Timestamp),
        priority: row.priority.min(limits::PRIORITY.into()) as u8,
        expires_at: row.expires_at.map(Timestamp),
        is_suspect: row.is_suspect,
        note: (!row.note.is_empty()).then(|| row.note.into()),
        acked_in: row.acked_in.map(Into::into),
    }
}

fn letters_to_wire(letters: &Letters) -> wire::Letters {
    let place = |(topic, partition): Place| Some(wire::Place { topic: topic.0, partition });
    let outlets = letters.outlets.iter().chain(&letters.parked).map(|(at, outlet)| wire::Outlet {
        place: place(*at),
        producer: outlet.producer.0,
        sequence: outlet.sequence.0,
        dead: encode(&outlet.dead),
        returning: encode(&outlet.returning),
        spent: encode(&outlet.spent),
        epoch: outlet.epoch.0,
    });
    let transfer = |it: &Transfer| wire::Transfer {
        from: place(it.from),
        to: place(it.to),
        offsets: encode(&it.offsets),
        routed_by: it.routed_by,
    };
    wire::Letters {
        searched_after: letters.searched_after,
        outlets: outlets.collect(),
        transfer: letters.transfer.as_ref().map(transfer),
    }
}

fn letters_from_wire(wire: wire::Letters) -> Result<Letters> {
    let place = |wire: Option<wire::Place>| wire.map(|it| (TopicId(it.topic), it.partition)).unwrap_or_default();
    let mut outlets = BTreeMap::new();
    for it in wire.outlets {
        let (producer, epoch, sequence) = (ProducerId(it.producer), Epoch(it.epoch), Sequence(it.sequence));
        let (dead, returning, spent) = (decode(&it.dead)?, decode(&it.returning)?, decode(&it.spent)?);
        outlets.insert(place(it.place), Outlet { producer, epoch, sequence, dead, returning, spent });
    }
    let transfer = |it: wire::Transfer| {
        decode(&it.offsets).map(|offsets| Transfer {
            from: place(it.from),
            to: place(it.to),
            offsets,
            routed_by: it.routed_by,
        })
    };
    let transfer = wire.transfer.map(transfer).transpose()?;
    Ok(Letters { outlets, transfer, searched_after: wire.searched_after, ..Letters::default() })
}
