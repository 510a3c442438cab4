//! Finds the ids of a batch that were stored in another partition, before the topic grew.
//!
//! A partition remembers only its own ids, and a growth sends most keys elsewhere. So for as long as an id holds after a
//! growth, the catalog keeps the topic's former numbers of partitions, and an owner asks the partitions that those would
//! have sent each message to. Their answers cannot go out of date: nothing is routed by a new number before all that was
//! routed by the old one is confirmed.

use std::collections::BTreeMap;

use tidelog_proto::batch::Batch;
use tidelog_proto::routing::partition_for;
use tidelog_proto::wire::owner::v1::question::About;
use tidelog_proto::{Error, Offset, Result};

use super::{Route, Router};
use crate::log_state::{Elsewhere, IdHash};
use crate::partition::{Publish, Reader};

impl Router {
    /// Notes in `publish` which of its ids other partitions have stored.
    pub(super) async fn ask_former_homes(&self, route: &Route, publish: &Publish) -> Result<()> {
        let (catalog, routed_by, own) = (self.catalog(), route.routed_by, route.partition);
        let Some(topic) = catalog.topic(route.topic.id) else { return Ok(()) };
        if topic.is_growing() && routed_by == topic.settings.partitions {
            // The growth might be complete by the time that the batch is screened.
            return Err(Error::unavailable("the topic is growing; try again"));
        }
        let former: Vec<_> = topic.former_partitions.iter().copied().filter(|count| *count < routed_by).collect();
        if former.is_empty() || publish.elsewhere.get().is_some() {
            return Ok(());
        }
        let (batch, is_private) = (publish.batch.clone(), route.is_private);
        let mut homes = self.decompress(move || former_homes(&batch, (own, routed_by), &former)).await?;
        homes.values_mut().flatten().filter(|_| is_private).for_each(|id| *id = id.private());
        let questions = homes.iter().map(|(home, ids)| (*home, About::Ids(ids.iter().flat_map(|id| id.0).collect())));
        let answers = self.ask_owners(topic, Reader::ANYONE, questions.collect()).await;

        let mut elsewhere = Elsewhere::new();
        for ((home, ids), answer) in homes.iter().zip(answers) {
            if answer.number.is_none() {
                return Err(Error::unavailable(format!(
                    "the topic has just grown, and partition {home} cannot tell whether it has these ids; try again"
                )));
            }
            let found = answer.offsets.into_iter().filter_map(|(place, at)| Some((*ids.get(place as usize)?, at)));
            elsewhere.extend(found.map(|(id, offset)| (id, (*home, Offset(offset)))));
        }
        publish.elsewhere.get_or_init(|| elsewhere);
        Ok(())
    }
}

/// The ids of a batch for partition `own` of `count`, by the other partitions that `former` counts route them to.
fn former_homes(batch: &Batch, (own, count): (u32, u32), former: &[u32]) -> Result<BTreeMap<u32, Vec<IdHash>>> {
    let mut homes = BTreeMap::<_, Vec<_>>::new();
    for record in batch.records()? {
        let (_, message) = record?;
        // Any other message was sent here on purpose, and so would have been before the growth.
        let Some(id) = message.id.as_deref().filter(|_| partition_for(&message, count) == Some(own)) else { continue };
        for home in former.iter().filter_map(|count| partition_for(&message, *count)).filter(|home| *home != own) {
            let (ids, id) = (homes.entry(home).or_default(), IdHash::of(id));
            if ids.last() != Some(&id) {
                ids.push(id);
            }
        }
    }
    Ok(homes)
}
