//! Publishes a group's dead letters to their topic again.
//!
//! The group's own offset in the dead-letter topic says how far that has come. Each copy has an id made from its dead
//! letter's place, so a redrive that is cut off and repeated within the window for ids publishes nothing twice.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Catalog, Group, Topic};
use tidelog_proto::wire::v1;
use tidelog_proto::{Acks, FetchLimits, Offset, Position, Result, StoredBatch, Submission, dead_letter};
use tokio::time::Instant;

use crate::access::{Caller, Need, Use};
use crate::core::Core;
use crate::doors::{Publish, publish};

/// One call stops after this long, well before its caller gives up.
const WORK_TIME: Duration = Duration::from_secs(3);

const READ: FetchLimits = FetchLimits { max_messages: 1_000, max_bytes: 1 << 20, wait: Duration::ZERO };

/// Each topic of a group that has a dead-letter topic, with that.
pub(super) fn sources(catalog: &Catalog, group: &Group) -> Vec<(Arc<Topic>, Arc<Topic>)> {
    let with_dead = |topic: &Arc<Topic>| {
        let dead = catalog.topic_named(&dead_letter::group_topic(&topic.name, &group.name).ok()?)?;
        Some((topic.clone(), dead.clone()))
    };
    catalog.topics_of(group.id).into_iter().filter_map(with_dead).collect()
}

pub(crate) async fn redrive(
    core: &Core,
    caller: &Caller,
    request: v1::RedriveGroupRequest,
) -> Result<v1::RedriveGroupResponse> {
    let (group, catalog) = super::named(core, &request.group).await?;
    let given: BTreeMap<_, _> = request.until.iter().map(|at| ((at.topic.as_str(), at.partition), at.offset)).collect();
    let (mut answer, stop_at) = (v1::RedriveGroupResponse::default(), Instant::now() + WORK_TIME);
    let sources = sources(&catalog, &group);
    // Only its name makes a topic the group's, and anyone can choose the name of a group.
    sources.iter().try_for_each(|(_, dead)| caller.require_for("redrive group", Need::Topic(Use::Read, &dead.name)))?;
    for (topic, dead) in sources {
        for (number, id) in (0..).zip(&dead.partitions) {
            let route = core.route_to(&dead, number).await?;
            let until = match given.get(&(dead.name.as_str(), number)) {
                Some(until) => Offset(*until),
                None if given.is_empty() => core.locate(&route, Position::Latest).await?,
                None => continue,
            };
            let start = catalog.partition(*id).map(|partition| partition.start).unwrap_or_default();
            let mut next = catalog.committed(group.id, *id).unwrap_or_default().max(start);
            while next < until && Instant::now() < stop_at {
                let fetched = core.fetch(&route, Position::Offset(next), READ).await?;
                if fetched.next_offset() == next {
                    next = until;
                    break;
                }
                for batch in &fetched.batches {
                    answer.redriven += publish_again(core, &topic, (&dead, number), batch, next..until).await?;
                }
                next = fetched.next_offset().min(until);
                super::offsets::set(core, &group.name, [(*id, next)].into()).await?;
            }
            if next < until {
                answer.until.push(v1::PartitionOffset { topic: dead.name.clone(), partition: number, offset: until.0 });
            }
        }
    }
    Ok(answer)
}

/// Returns how many of the batch's messages lie within `offsets`.
async fn publish_again(
    core: &Core,
    topic: &Topic,
    (dead, partition): (&Topic, u32),
    batch: &StoredBatch,
    offsets: std::ops::Range<Offset>,
) -> Result<u64> {
    let mut letters = batch.messages(partition, offsets.start)?.peekable();
    let mut count = 0;
    loop {
        let mut submission = Submission::default();
        let has_room = |submission: &Submission| {
            submission.size_bytes() < READ.max_bytes && submission.messages().len() < READ.max_messages
        };
        while has_room(&submission)
            && let Some(letter) =
                letters.next_if(|letter| !matches!(letter, Ok(letter) if letter.offset >= offsets.end))
        {
            let letter = letter?;
            let id = format!("redrive:{}:{partition}:{}", dead.id, letter.offset);
            // A key finds its present partition by itself. Without one, the message goes back to where it was.
            let origin =
                dead_letter::origin_partition(&letter.message).filter(|origin| *origin < topic.settings.partitions);
            let origin = origin.filter(|_| letter.message.key.is_none());
            submission.push(dead_letter::revived(&letter.message).with_id(id), origin)?;
        }
        if submission.messages().is_empty() {
            return Ok(count);
        }
        count += submission.messages().len() as u64;
        let request = Publish { topic: topic.name.clone(), submission, acks: Acks::Majority, producer: None };
        publish(core, request).await?;
    }
}
