//! Members of groups.
//!
//! The `standing` says which partitions a member holds, and how far each is handed out, finished and committed. Three
//! parties share it. The `link` keeps the member's stream, on a thread that the application cannot hold up. The `feed`
//! fetches from the partitions' owners. And the application takes messages, from a [`Member`] or through `process`.

mod admin;
mod feed;
mod lanes;
mod link;
mod options;
mod process;
mod standing;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Message, Offset, Result, StoredMessage, check_group_name};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

pub use self::admin::Seek;
use self::feed::Feed;
pub use self::options::GroupOptions;
pub use self::process::{OnExhausted, ProcessError, ProcessOptions};
use self::standing::{Goal, Handout, Standing};
use crate::brokers::{CALL_TIME, after};
use crate::{Actions, Client, Delivered};

const LEAVE_PATIENCE: Duration = Duration::from_secs(5);

/// A message that a member has been given.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// Its topic's name.
    pub topic: Arc<str>,
    /// Its partition's number there.
    pub partition: u32,
    /// Its place in the partition.
    pub offset: Offset,
    /// The message.
    pub message: Message,
}

impl From<Received> for StoredMessage {
    fn from(Received { partition, offset, message, .. }: Received) -> Self {
        Self { partition, offset, message }
    }
}

struct Shared {
    group: String,
    /// In order. The standing names a topic by its place here.
    topics: Vec<Arc<str>>,
    options: GroupOptions,
    standing: Mutex<Standing>,
    /// Tells the link that there is something to send.
    to_send: Notify,
    /// Tells everyone else that the standing has changed.
    changed: Notify,
}

impl Shared {
    /// Changes the standing, and tells whoever waits for that.
    fn update<T>(&self, change: impl FnOnce(&mut Standing) -> T) -> T {
        let result = change(&mut self.standing.lock());
        self.changed.notify_waiters();
        self.to_send.notify_one();
        result
    }

    /// Tries `attempt` now, and again whenever the standing has changed.
    async fn when<T>(&self, mut attempt: impl FnMut(&mut Standing) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(done) = attempt(&mut self.standing.lock()) {
                return done;
            }
            changed.await;
        }
    }

    /// Notes that the application is done with a run of messages, and tells whether their partition is still held.
    fn finish(&self, handout: Handout) -> bool {
        let (is_held, is_awaited) = self.standing.lock().finish(handout);
        if is_awaited {
            self.to_send.notify_one();
        }
        is_held
    }

    /// Has all that is finished committed at once. Only the link is told: a caller that starts over whenever the standing
    /// changes would wake itself for ever.
    fn hurry(&self) -> Goal {
        let goal = self.standing.lock().hurry();
        self.to_send.notify_one();
        goal
    }

    /// Waits until all that is finished now is committed.
    async fn commit(&self) -> Result<()> {
        let goal = self.hurry();
        let late = || {
            Error::unavailable("the commit is not confirmed yet, and goes on being tried; is the metadata service up?")
        };
        timeout_at(after(self.options.retry_timeout), self.when(|standing| standing.has_reached(&goal)))
            .await
            .map_err(|_| late())?
    }
}

/// One consumer in a group.
///
/// Asking for more says that the messages before are done with, and they are committed in the background. So each
/// message is processed at least once, and the messages of a partition in order. A member that has lost its place,
/// after a long pause or a cut in the network, joins again by itself.
///
/// Call [`Member::leave`] at the end. Dropping a member leaves too, without finishing the last messages or waiting.
pub struct Member {
    client: Client,
    shared: Arc<Shared>,
    feed: Feed,
    /// The messages that the application has.
    in_hand: Option<Handout>,
    /// The offset after the last of them.
    in_hand_to: Offset,
    /// Under at-most-once, messages that wait for their commit.
    staged: Option<(Handout, Vec<Received>)>,
}

impl Member {
    pub(crate) async fn join(
        client: &Client,
        group: &str,
        mut topics: Vec<String>,
        options: GroupOptions,
    ) -> Result<Self> {
        check_group_name(group)?;
        options.check()?;
        topics.sort_unstable();
        topics.dedup();
        let shared = Arc::new(Shared {
            group: group.to_owned(),
            topics: topics.into_iter().map(Arc::from).collect(),
            standing: Standing::new(options.at_most_once, Instant::now()).into(),
            options,
            to_send: Notify::new(),
            changed: Notify::new(),
        });
        let feed = Feed::open(client, &shared).await?;
        let (linked, known) = (shared.clone(), client.brokers.clone());
        client.brokers.spawn_aside(move |brokers| link::run(linked, brokers, known))?;
        let member = Self { client: client.clone(), shared, feed, in_hand: None, in_hand_to: Offset(0), staged: None };
        let joined = timeout(CALL_TIME, member.shared.when(|standing| standing.has_joined())).await;
        joined.unwrap_or_else(|_| Err(member.shared.standing.lock().why_out_of_reach()))?;
        Ok(member)
    }

    /// Finishes the last messages, and waits for the next. `None` comes only with [`GroupOptions::until_end`].
    /// Safe to cancel.
    ///
    /// An error is final, but for [`ErrorCode::MessagesMissed`]: that tells of messages which retention has removed
    /// before the group read them, and the next call goes on after them.
    pub async fn next(&mut self) -> Result<Option<Received>> {
        Ok(self.next_batch(1).await?.pop())
    }

    /// Like [`Member::next`], for up to `most` consecutive messages of one partition: as many as are at hand.
    pub async fn next_batch(&mut self, most: usize) -> Result<Vec<Received>> {
        /// However the wait ends, the application's time runs from then on.
        struct Waiting(Arc<Shared>);

        impl Drop for Waiting {
            fn drop(&mut self) {
                self.0.standing.lock().set_busy(Some(Instant::now()));
            }
        }

        self.finish();
        let _waiting = Waiting(self.shared.clone());
        self.set_busy(None);
        let Some((handout, messages)) = self.take(most.max(1)).await? else { return Ok(Vec::new()) };
        (self.in_hand, self.in_hand_to) =
            (Some(handout), messages.last().map_or(handout.first, |last| last.offset + 1));
        Ok(messages)
    }

    /// Says that `message`, which is of the last batch, and those after it are not done with. They come again, here or
    /// at another member. Under at-most-once they are committed already, and this does nothing.
    pub fn put_back(&mut self, message: &Received) {
        let is_its = |handout: &Handout| {
            let (topic, partition) = handout.place;
            (&self.shared.topics[topic], partition) == (&message.topic, message.partition)
                && handout.first <= message.offset
        };
        if let Some(handout) = self.in_hand.filter(is_its) {
            self.shared.update(|standing| standing.put_back(handout, message.offset));
            self.in_hand_to = self.in_hand_to.min(message.offset);
        }
    }

    /// Finishes the last messages, and waits until all is committed. Fails with
    /// [`ErrorCode::MemberLost`] if their partition has gone to another member first.
    pub async fn commit(&mut self) -> Result<()> {
        let is_held = self.finish();
        self.shared.commit().await?;
        if is_held { Ok(()) } else { Err(Error::member_lost()) }
    }

    /// Finishes and commits the last messages, and gives the partitions to the other members. A member with an
    /// [instance](GroupOptions::instance) keeps them for its session timeout, so that it can come back.
    pub async fn leave(mut self) -> Result<()> {
        let committed = self.commit().await;
        self.shared.update(Standing::leave);
        // If this takes longer, the session timeout does the same.
        drop(timeout(LEAVE_PATIENCE, self.shared.when(|standing| standing.ending().is_some().then_some(()))).await);
        committed
    }

    /// The partitions that the member reads at this moment, with their topics.
    pub fn partitions(&self) -> Vec<(Arc<str>, u32)> {
        let standing = self.shared.standing.lock();
        standing.to_read().map(|((topic, partition), ..)| (self.shared.topics[topic].clone(), partition)).collect()
    }

    /// Does `actions` and commits the last messages, in one transaction. So each message has that effect exactly once.
    ///
    /// After an error the messages come again, here or at another member, unless they were committed after all.
    pub async fn transact(&mut self, actions: Actions) -> Result<Vec<Delivered>> {
        /// Unless the outcome becomes known, only the group can tell where to go on.
        struct InDoubt<'a>(Option<&'a Shared>);

        impl Drop for InDoubt<'_> {
            fn drop(&mut self) {
                self.0.into_iter().for_each(|shared| shared.update(Standing::start_over));
            }
        }

        let misused =
            || Error::invalid("there are no messages to commit: they are finished, or at-most-once has committed them");
        let handout = self.in_hand.take_if(|_| !self.shared.options.at_most_once).ok_or_else(misused)?;
        let Some(member) = self.shared.standing.lock().holder_of(handout) else { return Err(Error::member_lost()) };
        let ((topic, partition), mut in_doubt) = (handout.place, InDoubt(Some(&self.shared)));
        let next =
            v1::PartitionOffset { topic: self.shared.topics[topic].to_string(), partition, offset: self.in_hand_to.0 };
        let outcome = self.client.transact(actions.add_offset((&self.shared.group, member), next)).await;
        match &outcome {
            Err(error) if error.code == ErrorCode::OutcomeUnknown => return outcome,
            Err(_) => self.shared.update(|standing| standing.put_back(handout, handout.first)),
            Ok(_) => {}
        }
        in_doubt.0 = None;
        self.shared.finish(handout);
        outcome
    }

    fn finish(&mut self) -> bool {
        self.in_hand.take().is_none_or(|handout| self.shared.finish(handout))
    }

    fn set_busy(&self, since: Option<Instant>) {
        if self.shared.standing.lock().set_busy(since) {
            self.shared.changed.notify_waiters();
        }
    }

    /// The next messages, which stay unfinished until [`Shared::finish`]. Safe to cancel.
    async fn take(&mut self, most: usize) -> Result<Option<(Handout, Vec<Received>)>> {
        loop {
            if self.staged.is_none() {
                self.staged = self.feed.next(&self.client, most).await?;
            }
            if self.staged.is_none() || !self.shared.options.at_most_once {
                return Ok(self.staged.take());
            }
            self.shared.hurry();
            if let Some(committed) = self.take_staged().await? {
                return Ok(Some(committed));
            }
        }
    }

    /// What a cancelled [`Member::take`] has left waiting for its commit, and no more. Safe to cancel.
    async fn take_rest(&mut self) -> Result<Option<(Handout, Vec<Received>)>> {
        match self.shared.commit().await {
            Err(error) if error.code != ErrorCode::MemberLost => Err(error),
            _ => self.take_staged().await,
        }
    }

    /// The staged messages once they are committed, or `None` if their partition is lost first.
    async fn take_staged(&mut self) -> Result<Option<(Handout, Vec<Received>)>> {
        let Some((handout, _)) = self.staged else { return Ok(None) };
        let is_committed = self.shared.when(|standing| standing.is_all_committed(handout)).await?;
        Ok(self.staged.take().filter(|_| is_committed))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.shared.update(Standing::leave);
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Member")
            .field("group", &self.shared.group)
            .field("topics", &self.shared.topics)
            .finish_non_exhaustive()
    }
}
