//! Fetch sessions: a consumer names only the partitions that it has moved on in, and is told only of those with news.
//!
//! A session belongs to its connection, so no client can use or evict another's. One that connects again is told that its
//! session is not found, and starts anew.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{FetchRequest, TopicName};
use uuid::Uuid;

use super::encoding::Partition;
use crate::memory::{Pool, Share};
use crate::text;
use crate::view::Named;

/// In the place of an epoch: the request is whole, and opens a session or wants none.
const OPENING: i32 = 0;
const NO_SESSION: i32 = -1;

/// What a partition takes in a session, with its part of each fetch's futures and answer.
const PARTITION_BYTES: usize = 1 << 10;

/// One partition of a fetch.
pub(super) struct Asked {
    pub(super) topic: (TopicName, Uuid),
    pub(super) number: i32,
    pub(super) offset: i64,
    pub(super) max_bytes: i32,
    pub(super) leader_epoch: i32,
    /// The start and the end that the consumer has last been told.
    told: Option<(i64, i64)>,
}

impl Asked {
    pub(super) fn named(&self) -> Named<'_> {
        Named::of(&self.topic.0, self.topic.1)
    }

    /// Notes an answer, and tells whether the consumer would miss anything without it.
    pub(super) fn is_news(&mut self, Partition { fields: answer, batches, .. }: &Partition) -> bool {
        let told = (answer.error_code == 0 && answer.preferred_read_replica.0 < 0)
            .then_some((answer.log_start_offset, answer.high_watermark));
        std::mem::replace(&mut self.told, told) != told || told.is_none() || !batches.is_empty()
    }
}

/// The partitions that a connection fetches.
pub(crate) struct Session {
    /// Zero if it lasts for one fetch only.
    pub(super) id: i32,
    next_epoch: i32,
    /// In the order of reading.
    pub(super) partitions: Vec<Asked>,
    share: Option<Share>,
}

impl Session {
    /// The session that a request goes on with or opens. Without memory for one, a consumer goes on naming all its partitions.
    pub(super) fn of(
        request: &FetchRequest,
        kept: &mut Option<Self>,
        pool: &Pool,
        fresh_id: impl Fn() -> i32,
    ) -> Result<Self, ResponseError> {
        let (named, is_meant) = (asked_in(request), |kept: &mut Self| kept.id == request.session_id);
        if [OPENING, NO_SESSION].contains(&request.session_epoch) {
            let opens = request.session_epoch == OPENING && !named.is_empty();
            kept.take_if(|kept| opens || is_meant(kept));
            let share = opens.then(|| pool.try_take(size_bytes(&named))).flatten();
            return Ok(Self { id: share.as_ref().map_or(0, |_| fresh_id()), next_epoch: 1, partitions: named, share });
        }
        if kept.as_mut().is_some_and(|kept| is_meant(kept) && kept.next_epoch != request.session_epoch) {
            return Err(ResponseError::InvalidFetchSessionEpoch);
        }
        let mut session = kept.take_if(is_meant).ok_or(ResponseError::FetchSessionIdNotFound)?;
        session.next_epoch = session.next_epoch.checked_add(1).unwrap_or(1);
        session.update(named, request);
        if session.partitions.is_empty() {
            session.id = 0;
        }
        let fits = session.share.as_mut().is_some_and(|share| share.resize(size_bytes(&session.partitions)));
        fits.then_some(session).ok_or(ResponseError::FetchSessionIdNotFound)
    }

    fn update(&mut self, named: Vec<Asked>, request: &FetchRequest) {
        let mut changed: BTreeMap<_, _> = named.into_iter().map(|it| ((it.topic.clone(), it.number), it)).collect();
        for known in &mut self.partitions {
            if !changed.is_empty()
                && let Some(asked) = changed.remove(&(known.topic.clone(), known.number))
            {
                *known = Asked { told: known.told, ..asked };
            }
        }
        self.partitions.extend(changed.into_values());
        let forgotten = request
            .forgotten_topics_data
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|number| (Named::of(&topic.topic, topic.topic_id), *number)));
        let forgotten: BTreeSet<_> = forgotten.collect();
        self.partitions.retain(|known| !forgotten.contains(&(known.named(), known.number)));
    }
}

/// Names are copied, or they would keep their frame alive.
fn asked_in(request: &FetchRequest) -> Vec<Asked> {
    let topics = request.topics.iter().flat_map(|topic| {
        let name: TopicName = text(topic.topic.as_str());
        topic.partitions.iter().map(move |it| Asked {
            topic: (name.clone(), topic.topic_id),
            number: it.partition,
            offset: it.fetch_offset,
            max_bytes: it.partition_max_bytes,
            leader_epoch: it.current_leader_epoch,
            told: None,
        })
    });
    topics.collect()
}

fn size_bytes(partitions: &[Asked]) -> usize {
    partitions.iter().map(|asked| PARTITION_BYTES + asked.topic.0.len()).sum()
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};

    use super::*;
    use crate::memory::Pools;

    fn request(
        (id, epoch): (i32, i32),
        named: impl IntoIterator<Item = (i32, i64)>,
        forgotten: Vec<i32>,
    ) -> FetchRequest {
        let named = named
            .into_iter()
            .map(|(number, offset)| FetchPartition::default().with_partition(number).with_fetch_offset(offset));
        FetchRequest::default()
            .with_session_id(id)
            .with_session_epoch(epoch)
            .with_topics(vec![FetchTopic::default().with_partitions(named.collect())])
            .with_forgotten_topics_data(vec![ForgottenTopic::default().with_partitions(forgotten)])
    }

    #[test]
    fn a_session_follows_what_is_named_and_forgotten_in_order_of_epoch() {
        let (pools, mut kept) = (Pools::default(), None);
        let mut fetch = |request| {
            let session = Session::of(&request, &mut kept, &pools.sessions, || 7)?;
            Ok(Vec::from_iter(kept.insert(session).partitions.iter().map(|it| (it.number, it.offset))))
        };
        assert_eq!(fetch(request((0, 0), [(0, 5), (1, 6)], vec![])), Ok(vec![(0, 5), (1, 6)]));
        assert_eq!(fetch(request((7, 1), [(2, 0), (1, 9)], vec![0])), Ok(vec![(1, 9), (2, 0)]));
        assert_eq!(fetch(request((7, 1), [], vec![])), Err(ResponseError::InvalidFetchSessionEpoch));
        assert_eq!(fetch(request((8, 2), [], vec![])), Err(ResponseError::FetchSessionIdNotFound));
        assert_eq!(fetch(request((7, 2), [], vec![])), Ok(vec![(1, 9), (2, 0)]));
    }

    #[test]
    fn a_session_that_does_not_fit_is_not_granted_or_ends() {
        let (pools, many) = (Pools::default(), || (0..140_000).map(|number| (number, 0)));
        let session = |request, kept: &mut _| Session::of(&request, kept, &pools.sessions, || 7);
        assert_eq!(session(request((0, 0), many(), vec![]), &mut None).unwrap().id, 0);
        let mut kept = session(request((0, 0), [(0, 0)], vec![]), &mut None).ok();
        assert_eq!(
            session(request((7, 1), many(), vec![]), &mut kept).err(),
            Some(ResponseError::FetchSessionIdNotFound)
        );
        assert!(kept.is_none());
    }
}
