//! Keeps the streams that this broker has in step with the members that the catalog says it has.
//!
//! One task looks at each catalog, and wakes only the streams whose member has changed: most changes are commits, and
//! concern nobody. It also detaches every member that is said to be here and has no stream, whatever the reason.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tidelog_metadata::{Attachment, Catalog, Change, GroupCommand, MemberKey, MetadataClient};
use tidelog_proto::{MemberId, NodeId};
use tokio::sync::Notify;
use tokio::task::JoinSet;

/// The members' streams on one broker. Cheap to clone.
#[derive(Clone, Default)]
pub(crate) struct Attendance(Arc<Inner>);

#[derive(Default)]
struct Inner {
    /// By member and token. The group is not part of the key, because a member has its seat before it has joined.
    seats: Mutex<BTreeMap<(MemberId, u64), Arc<Notify>>>,
    /// The members whose stream has ended since the task last looked.
    vacated: Mutex<BTreeSet<MemberKey>>,
    has_vacated: Notify,
}

/// One stream's place, until it is dropped.
pub(crate) struct Seat {
    attendance: Attendance,
    /// The group is zero until it is known.
    pub(crate) key: MemberKey,
    pub(crate) attachment: Attachment,
    /// Notified when the member's record changes or goes.
    pub(crate) news: Arc<Notify>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let Inner { seats, vacated, has_vacated } = &*self.attendance.0;
        seats.lock().remove(&(self.key.1, self.attachment.token));
        vacated.lock().insert(self.key);
        has_vacated.notify_one();
    }
}

impl Attendance {
    pub(crate) fn seat(&self, key: MemberKey, attachment: Attachment) -> Seat {
        let news = Arc::<Notify>::default();
        self.0.seats.lock().insert((key.1, attachment.token), news.clone());
        Seat { attendance: self.clone(), key, attachment, news }
    }

    pub(crate) async fn follow_catalog(self, broker: NodeId, metadata: MetadataClient) {
        let (mut catalogs, mut seen, mut detaching) = (metadata.watch(), metadata.catalog(), JoinSet::new());
        loop {
            tokio::select! {
                biased;
                Some(_) = detaching.join_next() => continue,
                () = self.0.has_vacated.notified() => {}
                _ = catalogs.changed() => {}
            }
            let catalog = catalogs.borrow_and_update().clone();
            let mut doubtful = std::mem::take(&mut *self.0.vacated.lock());
            for change in catalog.member_changes_since(&seen) {
                let key = match change {
                    Change::Member(member) => member.key,
                    Change::MemberRemoved(key) => key,
                    _ => continue,
                };
                self.0.seats.lock().range((key.1, 0)..=(key.1, u64::MAX)).for_each(|(_, news)| news.notify_one());
                doubtful.insert(key);
            }
            // A stream that ended while it joined does not know its group.
            let (nameless, named): (Vec<_>, Vec<_>) = doubtful.into_iter().partition(|key| key.0.0 == 0);
            let joined = catalog.members().take_while(|_| !nameless.is_empty()).map(|member| member.key);
            let joined = joined.filter(|key| nameless.iter().any(|(_, member)| *member == key.1));
            for key in joined.chain(named) {
                if let Some(attachment) = self.without_stream(&catalog, broker, key) {
                    let (metadata, detach) = (metadata.clone(), GroupCommand::Detach { key, attachment });
                    detaching.spawn(async move { metadata.propose_until_decided(detach.into()).await });
                }
            }
            seen = catalog;
        }
    }

    /// The stream that the catalog says a member has here, if it does not.
    fn without_stream(&self, catalog: &Catalog, broker: NodeId, key: MemberKey) -> Option<Attachment> {
        // A member of a roster never has one. Its coordinator hears its heartbeats, and removes it when they stop.
        if catalog.roster(key.0).is_some() {
            return None;
        }
        let attachment = catalog.member(key)?.attachment.filter(|attachment| attachment.broker == broker)?;
        (!self.0.seats.lock().contains_key(&(key.1, attachment.token))).then_some(attachment)
    }
}
