//! Planned changes to the cluster's nodes. Each call is safe to repeat, and is tried for up to 15 seconds.

use tidelog_proto::Result;
use tidelog_proto::wire::v1;

use crate::call::call;
use crate::{Client, Reopening};

impl Client {
    /// Starts to move the partitions of the broker with this id or address to the others, and returns its id. It is
    /// done when [`Client::cluster`] shows the broker with no `partitions`.
    pub async fn drain_broker(&self, broker: &str) -> Result<String> {
        self.drain(broker, false).await
    }

    /// Lets a drained broker own partitions again, and returns its id.
    pub async fn undo_drain(&self, broker: &str) -> Result<String> {
        self.drain(broker, true).await
    }

    /// Starts to make the copies of the bookie with this id or address again on the others, and returns its id. It is
    /// done when [`Client::cluster`] shows the bookie with no `segments`, or not at all.
    pub async fn decommission_bookie(&self, bookie: &str) -> Result<String> {
        self.decommission(bookie, false).await
    }

    /// Lets a decommissioned bookie take segments again, and returns its id.
    pub async fn undo_decommission(&self, bookie: &str) -> Result<String> {
        self.decommission(bookie, true).await
    }

    /// Puts the metadata node `new_id`, which was started at `new_address` with `--join`, in the place of the `member`
    /// with this id or address. Returns once the new node has caught up and votes.
    pub async fn replace_metadata_node(&self, member: &str, new_id: u64, new_address: &str) -> Result<()> {
        let request =
            v1::ReplaceMetadataNodeRequest { member: member.to_owned(), new_id, new_address: new_address.to_owned() };
        call!(self, repeatable_write, cluster.replace_metadata_node(request)).map(drop)
    }

    /// States what a topic has lost if the bookies that do not answer are gone for good, and with those of
    /// `objects` that are damaged. With the `statement` of an earlier answer to `accept`, it also reopens the
    /// partitions without that.
    pub async fn reopen_topic(&self, topic: &str, objects: &[String], accept: Option<&str>) -> Result<Reopening> {
        let request = v1::ReopenTopicRequest {
            topic: topic.to_owned(),
            objects: objects.to_vec(),
            accept: accept.unwrap_or_default().to_owned(),
        };
        call!(self, repeatable_write, cluster.reopen_topic(request))
    }

    async fn drain(&self, broker: &str, undo: bool) -> Result<String> {
        let request = v1::DrainBrokerRequest { broker: broker.to_owned(), undo };
        Ok(call!(self, repeatable_write, cluster.drain_broker(request))?.id)
    }

    async fn decommission(&self, bookie: &str, undo: bool) -> Result<String> {
        let request = v1::DecommissionBookieRequest { bookie: bookie.to_owned(), undo };
        Ok(call!(self, repeatable_write, cluster.decommission_bookie(request))?.id)
    }
}
