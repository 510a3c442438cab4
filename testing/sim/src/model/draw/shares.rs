//! A member of one of Kafka's share groups, from its first heartbeat to its last, on the subscriptions of the other steps.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, ShareGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;
use tidelog_proto::{Error, ErrorCode};
use tokio::time::{Instant, sleep};

use super::subscriptions::{MOST, NAMES};
use crate::door::{Door, KafkaConnection};
use crate::kafka::share::{self, FIRST, HEARTBEAT_VERSION, LAST, Sharer, VERSION, Verdict, Verdicts};
use crate::model::coverage::{SHARE_ACKNOWLEDGE, SHARE_FETCH, SHARE_HEARTBEAT};
use crate::model::spec::{Names, Queue, ShareSession};
use crate::model::{Answer, Model, PATIENCE, Sequence};

impl Sequence {
    /// Now and then the group has no subscription yet.
    pub(super) async fn work_in_share_group(&mut self) -> Result<()> {
        self.caller = None;
        let fits = |queue: &Queue| !queue.jobs.is_empty() && (!queue.settings.needs_stream() || self.dice.one_in(4));
        let names = match self.model.queues().count() < MOST && self.dice.one_in(6) {
            true => Some((self.any_topic(), self.dice.pick(&NAMES).to_owned())),
            false => self.any_queue(fits),
        };
        // Kafka's door does not let a share group have the name of a consumer group.
        let is_usable =
            |(topic, group): &Names| self.model.topics.contains_key(topic) && !self.model.groups.contains_key(group);
        let Some((topic, group)) = names.filter(is_usable) else {
            return Ok(());
        };
        if !self.model.topics[&topic].queues.contains_key(&group) {
            self.make_way_for(&None).await?;
        }
        let mut sharer = Sharer { group: group.clone(), member: "member".to_owned(), topic_id: Default::default() };
        let joined = self.heartbeat(&sharer, FIRST, &topic).await?.map(|answer| {
            let assigned = answer.assignment.unwrap_or_default().topic_partitions.pop().unwrap_or_default();
            sharer.topic_id = assigned.topic_id;
            BTreeSet::from_iter(assigned.partitions.into_iter().map(|partition| partition as u32))
        });
        self.record(SHARE_HEARTBEAT, (topic.clone(), group.clone()), joined.clone(), Model::join_share_group);
        let Ok(partitions) = joined else { return Ok(()) };
        if let Some(leader) = self.sole_leader(&topic).await? {
            let session = ShareSession { names: (topic.clone(), group), token: self.dice.between(0..=u64::MAX - 1) };
            self.share_session(leader.open_kafka().await?, &sharer, session, &partitions).await?;
        }
        self.heartbeat(&sharer, LAST, &topic).await??;
        Ok(())
    }

    /// Asks any broker, until that is the coordinator.
    async fn heartbeat(&self, sharer: &Sharer, epoch: i32, topic: &str) -> Result<Answer<ShareGroupHeartbeatResponse>> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let answer = self.door().call_kafka(HEARTBEAT_VERSION, sharer.heartbeat(epoch, topic)).await?;
            match ResponseError::try_from_code(answer.error_code) {
                None => return Ok(Ok(answer)),
                Some(ResponseError::InvalidRequest) => return Ok(Err(Error::new(ErrorCode::Conflict, ""))),
                Some(ResponseError::NotCoordinator) if Instant::now() < deadline => {
                    sleep(Duration::from_millis(1)).await
                }
                Some(error) => bail!("a share group's heartbeat got {error:?}: {:?}", answer.error_message),
            }
        }
    }

    /// The door of the broker that leads all of a topic's partitions, if one does.
    async fn sole_leader(&self, topic: &str) -> Result<Option<Door>> {
        let asked = MetadataRequestTopic::default().with_name(Some(StrBytes::from_string(topic.to_owned()).into()));
        let found = self.door().call_kafka(8, MetadataRequest::default().with_topics(Some(vec![asked]))).await?;
        let partitions = || found.topics.iter().flat_map(|topic| &topic.partitions);
        let leader = found.brokers.iter().find(|broker| partitions().all(|it| it.leader_id == broker.node_id));
        Ok(leader.and_then(|leader| self.machine.door_at(&leader.host)))
    }

    /// One fetch, and verdicts on some of its messages. Then the session is closed, or its connection is.
    async fn share_session(
        &mut self,
        mut connection: KafkaConnection,
        sharer: &Sharer,
        session: ShareSession,
        partitions: &BTreeSet<u32>,
    ) -> Result<()> {
        let most = self.dice.pick(&[1, 3, 20]);
        let opening = sharer.fetch(FIRST, [&BTreeSet::new(), partitions], &Verdicts::new());
        let answer = connection.call(VERSION, opening.with_max_records(most as i32).with_max_bytes(1 << 20)).await?;
        let (answers, mut acquired) =
            (Vec::from_iter(answer.responses.iter().flat_map(|it| &it.partitions)), Vec::new());
        ensure!(answer.error_code == 0 && answers.iter().all(|it| it.error_code == 0), "a share fetch got {answer:?}");
        for partition in answers {
            acquired.extend(share::acquired(partition).with_context(|| format!("{partition:?}"))?);
        }
        let stray = self.dice.one_in(5).then(|| self.any_place(&session.names.0));
        let places = acquired.iter().map(|it| it.place).filter(|_| !self.dice.one_in(4));
        let places = places.chain(stray.filter(|(partition, _)| partitions.contains(partition)));
        let choices = [Verdict::Accept, Verdict::Accept, Verdict::Release, Verdict::Reject, Verdict::Renew];
        let verdicts = Verdicts::from_iter(places.map(|place| (place, self.dice.pick(&choices))));
        self.record(SHARE_FETCH, (session.clone(), most), Ok(acquired), Model::share_fetch);

        let epoch = self.dice.pick(&[FIRST + 1, LAST]);
        let (method, error_code, codes) = if self.dice.one_in(2) {
            let answer = connection.call(VERSION, sharer.acknowledge(epoch, &verdicts)).await?;
            let answers = answer.responses.iter().flat_map(|topic| &topic.partitions);
            let codes = BTreeMap::from_iter(answers.map(|it| (it.partition_index as u32, it.error_code)));
            (SHARE_ACKNOWLEDGE, answer.error_code, codes)
        } else {
            let answer = connection.call(VERSION, sharer.fetch(epoch, [partitions; 2], &verdicts)).await?;
            let answers = answer.responses.iter().flat_map(|topic| &topic.partitions);
            let codes = answers.map(|it| (it.partition_index as u32, it.acknowledge_error_code)).collect();
            (SHARE_FETCH, answer.error_code, codes)
        };
        ensure!(error_code == 0, "{method} got {:?}", ResponseError::try_from_code(error_code));
        self.record(method, (session, verdicts), Ok(codes), Model::end_share_session);
        Ok(())
    }
}
