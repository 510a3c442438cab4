//! Questions that only a partition's owner can answer, asked of many partitions in one call to each owner.

use std::collections::BTreeMap;
use std::ops::Range;

use futures::future::{BoxFuture, join_all};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tidelog_metadata::Topic;
use tidelog_proto::wire::owner::v1::question::About;
use tidelog_proto::wire::owner::v1::{ActiveProducer, Answer, AskRequest, AskResponse, Question, Span};
use tidelog_proto::{Error, ErrorCode, NodeId, Offset, PartitionId, Release, Result, TopicId};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Route, Router};
use crate::log_state::IdHash;
use crate::partition::{OwnedPartition, Reader};
use crate::timing;

const ANSWERS_AT_ONCE: usize = 64;

/// The ends that owners have told this broker, so that a reader which is behind commits without asking them.
#[derive(Default)]
pub(super) struct HeardEnds(Mutex<BTreeMap<PartitionId, Offset>>);

impl HeardEnds {
    /// With this many it forgets them all, which also rids it of deleted partitions.
    const MOST: usize = 100_000;

    fn reaches(&self, partition: PartitionId, offset: Offset) -> bool {
        self.0.lock().get(&partition).is_some_and(|end| offset <= *end)
    }

    fn note(&self, ends: impl Iterator<Item = (PartitionId, Offset)>) {
        let mut heard = self.0.lock();
        if heard.len() >= Self::MOST {
            heard.clear();
        }
        heard.extend(ends);
    }
}

impl Router {
    /// How many messages `reader` finds in each span of offsets, which is given with its partition's number.
    /// `None` where that cannot be found out now. See [`OwnedPartition::count_messages`].
    pub(crate) async fn count_messages(
        &self,
        topic: &Topic,
        reader: Reader<'_>,
        spans: &[(u32, Range<Offset>)],
    ) -> Vec<Option<u64>> {
        let questions = spans.iter().filter(|(_, offsets)| !offsets.is_empty()).map(|(partition, offsets)| {
            (*partition, About::Count(Span { start: offsets.start.0, end: offsets.end.0 }))
        });
        let mut answers = self.ask_owners(topic, reader, questions.collect()).await.into_iter();
        spans.iter().map(|(_, offsets)| if offsets.is_empty() { Some(0) } else { answers.next()?.number }).collect()
    }

    /// The offset from which on a partition has `count` messages, or its start if it has fewer.
    pub(crate) async fn offset_of_last(&self, route: &Route, count: u64) -> Result<Offset> {
        let Route { topic, partition, .. } = route;
        let answer = self.ask_owners(topic, route.reader(), vec![(*partition, About::Last(count))]).await.pop();
        let unknown =
            || Error::unavailable(format!("the messages of partition {partition} cannot be counted; try again"));
        answer.and_then(|answer| answer.number).map(Offset).ok_or_else(unknown)
    }

    /// The idempotent producers that a partition has heard from last.
    pub(crate) async fn active_producers(&self, route: &Route, most: u32) -> Result<Vec<ActiveProducer>> {
        let answer =
            self.ask_owners(&route.topic, Reader::ANYONE, vec![(route.partition, About::Producers(most))]).await.pop();
        let silent = || Error::unavailable("the partition's owner does not answer; try again");
        Ok(answer.filter(|answer| answer.number.is_some()).ok_or_else(silent)?.producers)
    }

    /// Each of `offsets`, by partition number, or the partition's end if that is lower. One whose owner does not answer
    /// is left out. An offset that is confirmed now stays so, whoever owns the partition next.
    pub(crate) async fn limit_to_ends(&self, topic: &Topic, offsets: BTreeMap<u32, Offset>) -> BTreeMap<u32, Offset> {
        let catalog = self.catalog();
        let (mut limited, open): (BTreeMap<_, _>, BTreeMap<_, _>) =
            offsets.into_iter().partition(|(number, offset)| {
                let partition = topic.partitions.get(*number as usize).and_then(|id| catalog.partition(*id));
                partition
                    .is_some_and(|it| self.0.heard_ends.reaches(it.id, *offset) || *offset <= catalog.sealed_end(it))
            });
        let ends = if open.is_empty() || catalog.format() >= Release::FORMAT_2 {
            let questions = open.iter().map(|(number, offset)| (*number, About::EndReaches(offset.0))).collect();
            let answers = open.keys().zip(self.ask_owners(topic, Reader::ANYONE, questions).await);
            answers.filter_map(|(number, answer)| Some((*number, Offset(answer.number?)))).collect()
        } else {
            // Some owner may be of a release that knows only this slower call.
            self.ends(topic).await
        };
        self.0
            .heard_ends
            .note(ends.iter().filter_map(|(number, end)| Some((*topic.partitions.get(*number as usize)?, *end))));
        limited.extend(open.into_iter().filter_map(|(number, offset)| Some((number, offset.min(*ends.get(&number)?)))));
        limited
    }

    /// An answer to each question, which has no number if none could be had.
    pub(super) fn ask_owners<'a>(
        &'a self,
        topic: &'a Topic,
        reader: Reader<'a>,
        asked: Vec<(u32, About)>,
    ) -> BoxFuture<'a, Vec<Answer>> {
        Box::pin(async move {
            let questions = asked.into_iter().map(|(partition, about)| Question { partition, about: Some(about) });
            let mut open: BTreeMap<u32, _> = (0..).zip(questions).collect();
            let (mut answers, give_up_at) =
                (vec![Answer::default(); open.len()], Instant::now() + timing::ASK_PATIENCE);
            while !open.is_empty() {
                let (catalog, mut by_owner) = (self.catalog(), BTreeMap::<_, BTreeMap<_, _>>::new());
                for (index, question) in &open {
                    let partition =
                        topic.partitions.get(question.partition as usize).and_then(|id| catalog.partition(*id));
                    if let Some(owner) = partition.and_then(|partition| catalog.node(partition.owner?)) {
                        by_owner.entry((owner.id, &owner.address)).or_default().insert(*index, question.clone());
                    }
                }
                let calls = by_owner.into_iter().map(|((owner, address), questions)| {
                    self.ask_owner(
                        owner,
                        address,
                        AskRequest { topic_id: topic.id.0, group: reader.group.to_owned(), questions },
                    )
                });
                for (index, answer) in
                    join_all(calls.collect::<Vec<_>>()).await.into_iter().flatten().flat_map(|it| it.answers)
                {
                    if open.remove(&index).is_some() {
                        answers[index as usize] = answer;
                    }
                }
                if open.is_empty() || catalog.topic(topic.id).is_none() || Instant::now() >= give_up_at {
                    break;
                }
                sleep(timing::ASK_PAUSE).await;
            }
            answers
        })
    }

    async fn ask_owner(&self, owner: NodeId, address: &str, request: AskRequest) -> Option<AskResponse> {
        if owner == self.id() {
            return Some(self.answer_as_owner(request).await);
        }
        Some(timeout(timing::ASK_PATIENCE, self.owners_at(address).ok()?.ask(request)).await.ok()?.ok()?.into_inner())
    }

    /// Answers for those partitions that this broker serves.
    pub(crate) fn answer_as_owner(&self, request: AskRequest) -> BoxFuture<'_, AskResponse> {
        Box::pin(async move {
            let (catalog, deadline) = (self.catalog(), Instant::now() + timing::ANSWERING_TIME);
            let ids = catalog.topic(TopicId(request.topic_id)).map_or(&[][..], |topic| &topic.partitions);
            let reader = Reader::of_group(&request.group);
            let mut answering = Vec::new();
            for (index, Question { partition, about }) in request.questions {
                let owned = ids.get(partition as usize).and_then(|id| self.owned(catalog.partition(*id)?));
                answering.extend(owned.zip(about).map(|(owned, about)| async move {
                    match timeout_at(deadline, Box::pin(answer(&owned, reader, about))).await {
                        Ok(Ok(answer)) => Some((index, answer)),
                        Ok(Err(error)) if error.code == ErrorCode::NotOwner => None,
                        Ok(Err(_)) | Err(_) => Some((index, Answer::default())),
                    }
                }));
            }
            let answers: Vec<_> = stream::iter(answering).buffer_unordered(ANSWERS_AT_ONCE).collect().await;
            AskResponse { answers: answers.into_iter().flatten().collect() }
        })
    }
}

async fn answer(partition: &OwnedPartition, reader: Reader<'_>, about: About) -> Result<Answer> {
    let (mut offsets, mut producers) = (BTreeMap::new(), Vec::new());
    let number = match about {
        About::EndReaches(offset) => partition.end_for(Offset(offset)).await?.0,
        About::Count(Span { start, end }) => partition.count_messages(Offset(start)..Offset(end), reader).await?,
        About::Last(count) => partition.offset_of_last(count, reader).await?.0,
        About::Ids(ids) => {
            let end = partition.end().await?;
            let found = partition.with_log_state(move |log_state| {
                let ids = (0..).zip(ids.as_chunks().0);
                let found = ids.filter_map(|(place, id)| Some((place, log_state.offset_of(IdHash(*id))?)));
                let found: Vec<_> = found.filter(|(_, offset)| *offset < end).collect();
                log_state.check_decided(found.iter().map(|(_, offset)| *offset), None).map(|()| found)
            });
            offsets = found.await??.into_iter().map(|(place, offset)| (place, offset.0)).collect();
            offsets.len() as u64
        }
        About::Producers(most) => {
            producers = partition.active_producers(most as usize).await?;
            producers.len() as u64
        }
    };
    Ok(Answer { number: Some(number), offsets, producers })
}
