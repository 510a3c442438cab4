//! Begins and ends mirrors: topics that are copied from another cluster, offset for offset.

use std::sync::Arc;

use tidelog_metadata::{Catalog, Command};
use tidelog_proto::wire::batch::v1::Target;
use tidelog_proto::wire::mirror::v1 as wire;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, LogKind, Offset, Result, check_name};
use tokio::time::timeout;

use super::{CHANGE_PATIENCE, Topics};
use crate::access::{Caller, rules};

/// Far beyond any real offset, and far enough from the end of Kafka's range that no sum overflows.
const LAST_OFFSET: u64 = 1 << 62;

impl Topics {
    /// Makes a topic a mirror, and creates it if need be.
    pub async fn begin_mirror(&self, caller: &Caller, request: wire::BeginMirrorRequest) -> Result<v1::Topic> {
        let wire::BeginMirrorRequest { name, settings, source } = request;
        caller.admit(rules::BEGIN_MIRROR.on(&name)).await?;
        check_name("topic", &name)?;
        self.router.require_format_2("a mirror")?;
        let settings = self.defaults().with(settings.unwrap_or_default().try_into()?)?;
        self.router.metadata().propose(Command::BeginMirror { name: name.clone(), settings, source }).await?;
        Ok(self.with_ends(&*self.router.topic(&name).await?).await)
    }

    /// Has a mirror's partition go on at a later offset. That is recorded between two segments.
    pub async fn skip_offsets(&self, caller: &Caller, request: wire::SkipOffsetsRequest) -> Result<()> {
        let wire::SkipOffsetsRequest { topic, topic_id, partition, from, to, is_start } = request;
        caller.admit(rules::COPY.on(&topic)).await?;
        if from > to || to > LAST_OFFSET {
            return Err(Error::invalid(format!("`to` must be from `from` to {LAST_OFFSET}")));
        }
        let route = self.router.route(Target { topic, topic_id, partition, ..Target::default() }).await?;
        let (metadata, partition) = (self.router.metadata(), route.partition_id());
        if let Some(newest) = self.router.current_catalog().await?.log(partition, LogKind::Messages).next_back() {
            metadata.propose(Command::SealSoon { segment: newest.id }).await?;
        }
        let is_sealed = |catalog: &Arc<Catalog>| !catalog.is_open(partition, LogKind::Messages);
        drop(timeout(CHANGE_PATIENCE, async { drop(metadata.watch().wait_for(is_sealed).await) }).await);
        metadata.propose(Command::SkipOffsets { partition, from: Offset(from), to: Offset(to), is_start }).await?;
        Ok(())
    }

    /// Has a mirror take publishes in place of copies. Any other topic does so already.
    pub async fn end_mirror(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.admit(rules::END_MIRROR.on(name)).await?;
        let topic = self.router.current_topic(name).await?;
        if topic.mirror_of().is_some() {
            self.router.metadata().propose(Command::EndMirror { topic: topic.id }).await?;
        }
        Ok(())
    }
}
