//! Reopens partitions that have lost data for good, once an operator has accepted what is lost.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use tidelog_metadata::{Catalog, Command, Object, ObjectName, Partition, Recalled, Salvage, Seal};
use tidelog_proto::units::quoted;
use tidelog_proto::wire::v1;
use tidelog_proto::{EntryId, Error, ErrorCode, LogKind, Result};

use super::Cluster;
use crate::access::{Caller, rules};
use crate::partition::{Context, store_failure};

const PARTITIONS_AT_ONCE: usize = 64;

impl Cluster {
    /// States what a topic has lost. If `accept` is that statement's id, the partitions are reopened without it.
    pub async fn reopen(&self, caller: &Caller, request: v1::ReopenTopicRequest) -> Result<v1::ReopenTopicResponse> {
        caller.admit(rules::REOPEN_TOPIC.on(&request.topic)).await?;
        let v1::ReopenTopicRequest { topic: name, accept, objects } = request;
        let Context { metadata, bookies, objects: reader, .. } = self.router.context();
        let catalog = metadata.sync().await?;
        let topic = match catalog.coordinators().filter(|coordinators| coordinators.name == name) {
            Some(coordinators) => coordinators.clone(),
            None => self.router.topic(&name).await?,
        };
        let records: Vec<_> = topic.partitions.iter().filter_map(|id| catalog.partition(*id)).cloned().collect();
        let examine = |record: Partition| async {
            let salvages = bookkeeper_lite::examine(bookies, &catalog, &record).await;
            salvages
                .map(|salvages| (record, salvages))
                .map_err(|error| Error::unavailable(format!("{error}; try again")))
        };
        let mut broken: Vec<_> = stream::iter(records).map(examine).buffered(PARTITIONS_AT_ONCE).try_collect().await?;
        let mut recalled = BTreeMap::<_, Recalled>::new();
        for (name, named) in
            objects.iter().map(|named| (ObjectName::at_end_of(named), named)).collect::<BTreeMap<_, _>>()
        {
            let unknown = || Error::new(ErrorCode::NotFound, format!("the topic has no object {}", quoted(named)));
            let name = name.ok_or_else(unknown)?;
            let (record, salvages) =
                broken.iter_mut().find(|(it, _)| it.id == name.segment.partition).ok_or_else(unknown)?;
            let set_aside = record.upkeep.set_aside.iter().find(|it| it.id == name.segment);
            let holder = set_aside.or(catalog.log_from(name.segment).next()).ok_or_else(unknown)?;
            let mut segments = reader.listed(holder).await.map_err(store_failure)?;
            let place = segments.iter().position(|it| ObjectName::of(it) == Some(name)).ok_or_else(unknown)?;
            let segment = &segments[place];
            match reader.verify(&catalog, segment).await.map_err(store_failure) {
                Err(error) if error.code == ErrorCode::DataDamaged => {
                    salvages.insert(0, Salvage { segment: segment.id, was: segment.seal, seal: Seal::default() })
                }
                verified => {
                    verified?;
                    continue;
                }
            }
            // The objects come in order, so the last one of a manifest decides how much is taken out of it.
            if let Some(Object { claim, manifest: Some(_), .. }) = holder.object {
                segments.truncate(place + 1);
                recalled.insert(holder.id, Recalled { manifest: claim, segments });
            }
        }
        broken.retain(|(_, salvages)| !salvages.is_empty());

        let losses: Vec<_> = broken.iter().flat_map(|(record, salvages)| losses(&catalog, record, salvages)).collect();
        let digest = twox_hash::XxHash3_128::oneshot(format!("{} {losses:?}", topic.id).as_bytes());
        let statement = format!("{:016x}", digest as u64);
        let reopened = !accept.is_empty() && !losses.is_empty();
        if reopened && accept != statement {
            return Err(Error::new(
                ErrorCode::Conflict,
                "the loss is not the one that was accepted; have it stated again",
            ));
        }
        for (done, (record, salvages)) in broken.into_iter().filter(|_| reopened).enumerate() {
            let recalled = recalled.extract_if(.., |id, _| id.partition == record.id).map(|(_, it)| it).collect();
            let proposed = metadata
                .propose(Command::Reopen { partition: record.id, salvages, recalled })
                .await
                .map_err(Error::from);
            proposed.map_err(|error| if done > 0 { error.after_change() } else { error })?;
            tracing::warn!(topic = name, partition = record.number, "a partition has been reopened after a loss");
        }
        Ok(v1::ReopenTopicResponse { losses, statement, reopened })
    }
}

/// At least one for a partition that needs reopening. It is empty if only producers' sequences are lost.
fn losses(catalog: &Catalog, record: &Partition, salvages: &[Salvage]) -> Vec<v1::Loss> {
    let loss = |start: tidelog_proto::Offset, end| v1::Loss { partition: record.number, start: start.0, end };
    let (mut losses, mut reached, mut has_open) = (Vec::new(), catalog.sealed_end(record), false);
    for Salvage { was, seal, .. } in salvages.iter().filter(|salvage| salvage.segment.log == LogKind::Messages) {
        let kept = Some(seal).filter(|seal| seal.end > EntryId(0));
        match (was, kept) {
            (Some(was), _) => {
                losses.push(loss(kept.map_or(was.first_offset, |k| k.next_offset), Some(was.next_offset.0)))
            }
            (None, Some(kept)) => {
                losses.extend((kept.first_offset > reached).then(|| loss(reached, Some(kept.first_offset.0))));
                reached = kept.next_offset;
            }
            (None, None) => {}
        }
        has_open |= was.is_none();
    }
    if has_open || losses.is_empty() {
        losses.push(loss(reached, (!has_open).then_some(reached.0)));
    }
    losses
}
