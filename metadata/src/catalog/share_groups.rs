//! What Kafka's share groups have beside their subscriptions. Their members are not recorded, since none owns anything.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::ordmap::DiffItem;

use super::{Catalog, Change, Subscription, SubscriptionKey, Topic};

/// The record of a share group, or of a name that has been given settings for one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ShareGroup {
    /// False while it only has settings.
    pub exists: bool,
    /// Those that it has created or begun to use, in order. Some may have been deleted since.
    pub subscriptions: Vec<SubscriptionKey>,
    /// Those of them that it has created, in order. Only these go with it.
    pub created: Vec<SubscriptionKey>,
    /// By Kafka's names, as they are read back.
    pub settings: BTreeMap<String, String>,
}

/// What changes in the subscriptions of a share group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ShareEdit {
    /// It begins to use these.
    pub added: Vec<SubscriptionKey>,
    /// Those of them that it has created.
    pub created: Vec<SubscriptionKey>,
    /// It ceases to use these.
    pub dropped: Vec<SubscriptionKey>,
}

impl Catalog {
    /// The record under a name.
    pub fn share_group(&self, name: &str) -> Option<&Arc<ShareGroup>> {
        self.share_groups.get(name)
    }

    /// Whether a share group of this name [exists](ShareGroup::exists).
    pub fn has_share_group(&self, name: &str) -> bool {
        self.share_group(name).is_some_and(|group| group.exists)
    }

    /// All records, in order of name.
    pub fn share_groups(&self) -> impl ExactSizeIterator<Item = (&String, &Arc<ShareGroup>)> {
        self.share_groups.iter()
    }

    /// A share group's subscriptions, in order of topic.
    pub fn subscriptions_shared_by(&self, name: &str) -> impl Iterator<Item = &Arc<Subscription>> + use<'_> {
        let keys = self.share_group(name).into_iter().flat_map(|group| &group.subscriptions);
        keys.filter_map(|key| self.subscription(*key))
    }

    /// The topics of those.
    pub fn topics_shared_by(&self, name: &str) -> impl Iterator<Item = &Arc<Topic>> + use<'_> {
        self.subscriptions_shared_by(name).filter_map(|it| self.topic(it.key.0))
    }

    pub(super) fn share_group_changes_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = Change> + 'a {
        earlier.share_groups.diff(&self.share_groups).map(|item| match item {
            DiffItem::Add(name, group) | DiffItem::Update { new: (name, group), .. } => {
                Change::ShareGroup(name.clone(), Some(group.clone()))
            }
            DiffItem::Remove(name, _) => Change::ShareGroup(name.clone(), None),
        })
    }
}
