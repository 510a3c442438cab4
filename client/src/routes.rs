//! Who owns each partition of one topic.
//!
//! One task looks the topic up, as a rule on request only, and one lookup serves all who asked meanwhile. An epoch never goes
//! back and the number of partitions never shrinks, so the answer of a broker that lags does no harm.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_env::Task;
use tidelog_proto::wire::batch::v1::Target;
use tidelog_proto::wire::v1;
use tidelog_proto::{Epoch, Error, ErrorCode, Result, TopicSettings, check_name};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::Client;
use crate::brokers::{Broker, Brokers, HEAD_START};
use crate::call::present;

const LOOKUP_TIME: Duration = Duration::from_secs(1);

/// The least time between lookups.
const LOOKUP_GAP: Duration = Duration::from_millis(2);

/// Answers grow with the topic, so the times of a lookup count once more for every so many partitions.
const PARTITIONS_PER_LOOKUP_TIME: u32 = 2_000;

/// What each partition adds to the gap, which keeps many lookups of a wide topic from burdening the brokers.
const GAP_PER_PARTITION: Duration = Duration::from_micros(20);

/// How often a client that names its zone looks a topic up without a cause.
const ZONE_LOOKUPS: Duration = Duration::from_secs(30);

/// The least time between two requests for the list of brokers.
const LISTING_GAP: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub(crate) struct Owner {
    broker: Option<Arc<Broker>>,
    pub(crate) epoch: Epoch,
    /// Whether it is in the client's zone.
    is_near: bool,
    /// If not, the broker there to read through.
    reader: Option<Arc<Broker>>,
}

/// The way to a partition.
#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) broker: Arc<Broker>,
    /// False if `broker` is to forward.
    to_owner: bool,
    pub(crate) epoch: Epoch,
}

impl Route {
    /// Whether calls on the two routes arrive in the order in which they were sent.
    pub(crate) fn is_in_line_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.broker, &other.broker) && self.to_owner == other.to_owner && self.epoch == other.epoch
    }
}

/// The owners of a topic's partitions, kept up to date on request.
pub(crate) struct Routes {
    pub(crate) brokers: Arc<Brokers>,
    pub(crate) topic: String,
    pub(crate) topic_id: u64,
    /// When the routes were opened.
    pub(crate) settings: TopicSettings,
    owners: watch::Receiver<Vec<Owner>>,
    request: Arc<Request>,
    _tasks: [Task; 2],
}

#[derive(Default)]
struct Request {
    made: Notify,
    /// The broker that was last found slow.
    suspect: Mutex<Option<Arc<str>>>,
}

impl Routes {
    pub(crate) async fn open(brokers: &Arc<Brokers>, topic: &str, for_publishing: bool) -> Result<Arc<Self>> {
        check_name("topic", topic)?;
        let question = v1::GetTopicRequest {
            name: topic.to_owned(),
            without_ends: true,
            for_publishing,
            zone: brokers.options.zone.clone(),
            ..Default::default()
        };
        let found = present(brokers.read(HEAD_START, |broker| look_up(broker, &question)).await?.topic)?;
        let mut owners = Vec::new();
        if !merge(brokers, &mut owners, &found) {
            return Err(Error::new(ErrorCode::Internal, "the broker's answer has no partitions in it"));
        }
        let (publisher, owners) = watch::channel(owners);
        let request = Arc::<Request>::default();
        // Later lookups must not bring a deleted topic back.
        let question = v1::GetTopicRequest { for_publishing: false, ..question };
        let _tasks = [
            tidelog_env::spawn(serve_lookups(brokers.clone(), question, found.id, request.clone(), publisher)),
            tidelog_env::spawn(learn_brokers(Client { brokers: brokers.clone() }, owners.clone())),
        ];
        let (brokers, topic) = (brokers.clone(), topic.to_owned());
        let settings = found.settings.and_then(|settings| settings.try_into().ok()).unwrap_or_default();
        Ok(Arc::new(Self { brokers, topic, topic_id: found.id, settings, owners, request, _tasks }))
    }

    pub(crate) fn partitions(&self) -> u32 {
        self.owners.borrow().len() as u32
    }

    pub(crate) fn epoch(&self, partition: u32) -> Epoch {
        self.owners.borrow()[partition as usize].epoch
    }

    /// Checks that the topic has `partition`, and allows for its having just grown.
    pub(crate) async fn check_partition(&self, partition: u32) -> Result<()> {
        if partition >= self.partitions() {
            self.refresh();
            let mut owners = self.watch();
            drop(timeout(LOOKUP_TIME, owners.wait_for(|owners| owners.len() > partition as usize)).await);
        }
        match self.partitions() {
            partitions if partition < partitions => Ok(()),
            partitions => Err(Error::partition_not_found(&self.topic, partition, partitions)),
        }
    }

    pub(crate) fn route(&self, partition: u32) -> Route {
        let owner = self.owners.borrow()[partition as usize].clone();
        let (broker, to_owner) = self.brokers.gateway(owner.broker.as_ref());
        Route { broker, to_owner, epoch: owner.epoch }
    }

    /// The way for fetches, which stay in the client's zone if they can.
    pub(crate) fn route_for_reading(&self, partition: u32) -> Route {
        let Owner { reader, epoch, .. } = self.owners.borrow()[partition as usize].clone();
        let near = reader.filter(|reader| reader.is_reachable());
        near.map_or_else(|| self.route(partition), |broker| Route { broker, to_owner: false, epoch })
    }

    /// The partitions that are owned in the client's zone.
    pub(crate) fn near(&self) -> Vec<u32> {
        (0..).zip(&*self.owners.borrow()).filter(|(_, owner)| owner.is_near).map(|(number, _)| number).collect()
    }

    pub(crate) fn target(&self, partition: u32, route: &Route) -> Target {
        Target {
            topic: self.topic.clone(),
            topic_id: self.topic_id,
            partition,
            owner_only: route.to_owner,
            zone: self.brokers.options.zone.clone(),
            ..Target::default()
        }
    }

    /// Tells of each change of an owner or of the number of partitions.
    pub(crate) fn watch(&self) -> watch::Receiver<Vec<Owner>> {
        self.owners.clone()
    }

    /// Completes once the partition has left the route's epoch. It looks now and then, since a frozen owner tells nobody.
    pub(crate) async fn until_moved(&self, partition: u32, route: &Route) {
        let mut owners = self.watch();
        let has_moved = |owners: &Vec<Owner>| owners[partition as usize].epoch > route.epoch;
        while timeout(LOOKUP_TIME, async { drop(owners.wait_for(has_moved).await) }).await.is_err() {
            self.refresh_around(&route.broker);
        }
    }

    /// Asks for a lookup soon.
    pub(crate) fn refresh(&self) {
        self.request.made.notify_one();
    }

    /// Asks for a lookup soon, through another broker than `slow` if there is one.
    pub(crate) fn refresh_around(&self, slow: &Broker) {
        *self.request.suspect.lock() = Some(slow.address.clone());
        self.refresh();
    }
}

async fn look_up(
    broker: Arc<Broker>,
    question: &v1::GetTopicRequest,
) -> Result<tonic::Response<v1::GetTopicResponse>, tonic::Status> {
    broker.topics().get_topic(question.clone()).await
}

/// A failed lookup is not reported: the calls that wait for it fail with a better reason, and ask again.
async fn serve_lookups(
    brokers: Arc<Brokers>,
    question: v1::GetTopicRequest,
    topic_id: u64,
    request: Arc<Request>,
    publisher: watch::Sender<Vec<Owner>>,
) {
    loop {
        let made = request.made.notified();
        // No call fails when a zone gets a broker to read through, or an owner moves between zones.
        if question.zone.is_empty() {
            made.await
        } else {
            drop(timeout(ZONE_LOOKUPS, made).await)
        }
        let suspect = request.suspect.lock().take();
        let partitions = publisher.borrow().len() as u32;
        let scale = 1 + partitions / PARTITIONS_PER_LOOKUP_TIME;
        let lookup = brokers.ask_any(HEAD_START * scale, suspect.as_deref(), |broker| look_up(broker, &question));
        if let Ok(Ok(v1::GetTopicResponse { topic: Some(topic) })) = timeout(LOOKUP_TIME * scale, lookup).await
            && topic.id == topic_id
        {
            publisher.send_if_modified(|owners| merge(&brokers, owners, &topic));
        }
        sleep(LOOKUP_GAP + GAP_PER_PARTITION * partitions).await;
    }
}

/// Asks which brokers there are, at the start and when owners have changed. If the one broker that the client was given
/// also owns every partition, nobody else would be left to ask when it fails.
async fn learn_brokers(client: Client, mut owners: watch::Receiver<Vec<Owner>>) {
    loop {
        while !client.brokers.were_listed_within(LISTING_GAP) && client.cluster().await.is_err() {
            sleep(LISTING_GAP).await;
        }
        if owners.changed().await.is_err() {
            return;
        }
        sleep(LISTING_GAP).await;
    }
}

/// Takes over what is newer in `topic`, and says whether anything was.
fn merge(brokers: &Brokers, owners: &mut Vec<Owner>, topic: &v1::Topic) -> bool {
    let mut changed = topic.partitions.len() > owners.len();
    if changed {
        owners.resize_with(topic.partitions.len(), Owner::default);
    }
    for (known, partition) in owners.iter_mut().zip(&topic.partitions) {
        let epoch = Epoch(partition.epoch);
        if epoch > known.epoch || (epoch == known.epoch && known.broker.is_none() && !partition.owner.is_empty()) {
            let is_near = !partition.zone.is_empty() && partition.zone == brokers.options.zone;
            *known = Owner { broker: brokers.learn(&partition.owner), epoch, is_near, reader: None };
            changed = true;
        }
        if epoch == known.epoch && known.reader.as_ref().map_or("", |reader| &reader.address) != partition.reader {
            known.reader = brokers.learn(&partition.reader);
            changed = true;
        }
    }
    changed
}

#[cfg(test)]
mod tests {
    use tidelog_env::Env;

    use super::*;

    fn topic(owners: &[(&str, u64)]) -> v1::Topic {
        let partition = |(owner, epoch): &(&str, u64)| v1::Partition {
            owner: owner.to_string(),
            epoch: *epoch,
            ..Default::default()
        };
        v1::Topic { partitions: owners.iter().map(partition).collect(), ..Default::default() }
    }

    #[tokio::test]
    async fn a_lagging_broker_cannot_bring_an_old_owner_back() {
        let brokers = Brokers::new(&Env::real(), ["127.0.0.1:1"], Default::default()).unwrap();
        let mut owners = Vec::new();
        assert!(merge(&brokers, &mut owners, &topic(&[("127.0.0.1:2", 2), ("", 0)])));
        assert!(!merge(&brokers, &mut owners, &topic(&[("127.0.0.1:1", 1)])));
        assert!(merge(&brokers, &mut owners, &topic(&[("127.0.0.1:1", 1), ("127.0.0.1:3", 1)])));
        let addresses: Vec<_> = owners.iter().map(|owner| &*owner.broker.as_ref().unwrap().address).collect();
        assert_eq!(addresses, ["127.0.0.1:2", "127.0.0.1:3"]);
    }
}
