//! The cluster that is copied from.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tidelog_client::Client;
use tidelog_client::mirroring::Batches;
use tidelog_env::Env;
use tidelog_proto::{Error, ErrorCode, Offset, Result, SettingsChange, StoredBatch};

use crate::kafka::{Kafka, KafkaOptions};

/// A Tidelog or a Kafka.
pub struct Source(Kind);

enum Kind {
    Tidelog(Client),
    Kafka(Arc<Kafka>),
}

/// One topic of the source, and no other that gets its name.
pub(crate) struct SourceTopic {
    pub(crate) name: String,
    /// Tells it from every other topic of any cluster.
    pub(crate) identity: String,
    /// Without its replicas, which are the other cluster's affair.
    pub(crate) settings: SettingsChange,
    reader: Reader,
}

enum Reader {
    Tidelog(Client, Batches),
    Kafka(Arc<Kafka>, u128),
}

/// How far a partition reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bounds {
    pub(crate) start: Offset,
    /// The first offset of an open transaction, or else the end.
    pub(crate) end: Offset,
    /// How many offsets there are from that open transaction on.
    pub(crate) held_back: u64,
    /// The oldest delayed message before `start`, which only its subscription can read.
    pub(crate) set_aside_from: Option<Offset>,
}

impl Bounds {
    /// The offsets that a copy lacks which has `reached` so far.
    pub(crate) fn lag(&self, reached: Offset) -> u64 {
        self.end.0.saturating_sub(reached.max(self.start).0) + self.held_back
    }
}

/// A topic at one moment.
pub(crate) struct Look {
    /// By partition. One whose broker does not answer has none.
    pub(crate) bounds: Vec<Option<Bounds>>,
    /// For each growth, oldest first, where the partitions ended. A Kafka does not know.
    pub(crate) growths: Vec<Vec<Offset>>,
}

/// The committed messages from some offset on.
#[derive(Debug)]
pub(crate) struct Read {
    pub(crate) batches: Vec<StoredBatch>,
    /// There is no other before this offset.
    pub(crate) reached: Offset,
}

/// A group's committed offsets.
pub(crate) struct Commits {
    pub(crate) group: String,
    pub(crate) has_members: bool,
    /// By topic and partition.
    pub(crate) offsets: BTreeMap<String, BTreeMap<u32, Offset>>,
}

fn at_source(error: Error) -> Error {
    error.within("the source")
}

impl Source {
    /// The cluster of this client.
    pub fn tidelog(client: Client) -> Self {
        Self(Kind::Tidelog(client))
    }

    /// A Kafka of version 2.8 or later.
    pub fn kafka(env: &Env, options: KafkaOptions) -> Self {
        Self(Kind::Kafka(Arc::new(Kafka::new(env, options))))
    }

    pub(crate) async fn cluster_id(&self) -> Result<String> {
        let id = match &self.0 {
            Kind::Tidelog(client) => client.cluster().await.map(|cluster| cluster.id),
            Kind::Kafka(kafka) => kafka.cluster_id().await,
        };
        id.map_err(at_source)
    }

    pub(crate) async fn topics(&self) -> Result<Vec<String>> {
        let names = match &self.0 {
            Kind::Tidelog(client) => client.topics().await.map(|all| all.into_iter().map(|topic| topic.name).collect()),
            Kind::Kafka(kafka) => kafka.topics().await,
        };
        names.map_err(at_source)
    }

    pub(crate) async fn open(&self, name: &str) -> Result<SourceTopic> {
        let cluster = self.cluster_id().await?;
        let opening = async {
            Ok(match &self.0 {
                Kind::Tidelog(client) => {
                    let batches = Batches::open(client, name).await?;
                    let topic = client.topic(name).await?;
                    let mut settings = SettingsChange::try_from(topic.settings.unwrap_or_default())?;
                    // The copy grows where the source has grown.
                    settings.partitions = topic.growths.first().map(|it| it.ends.len() as u32).or(settings.partitions);
                    let identity = format!("{name} (id {}) in Tidelog {cluster}", batches.topic_id());
                    (identity, settings, Reader::Tidelog(client.clone(), batches))
                }
                Kind::Kafka(kafka) => {
                    let (id, settings) = kafka.describe(name).await?;
                    (format!("{name} (id {id:032x}) in Kafka {cluster}"), settings, Reader::Kafka(kafka.clone(), id))
                }
            })
        };
        let (identity, settings, reader) = opening.await.map_err(at_source)?;
        Ok(SourceTopic {
            name: name.to_owned(),
            identity,
            settings: SettingsChange { replicas: None, ..settings },
            reader,
        })
    }

    /// The groups that have offsets in the topics that are `wanted`, with those offsets.
    pub(crate) async fn commits(&self, wanted: &(dyn Fn(&str) -> bool + Sync)) -> Result<Vec<Commits>> {
        let all = match &self.0 {
            Kind::Tidelog(client) => commits_in(client, wanted).await,
            Kind::Kafka(kafka) => kafka.commits().await,
        };
        let mut all = all.map_err(at_source)?;
        all.iter_mut().for_each(|commits| commits.offsets.retain(|topic, _| wanted(topic)));
        all.retain(|commits| !commits.offsets.is_empty());
        Ok(all)
    }
}

async fn commits_in(client: &Client, wanted: &(dyn Fn(&str) -> bool + Sync)) -> Result<Vec<Commits>> {
    let mut all = Vec::new();
    for listed in client.groups().await?.into_iter().filter(|group| group.topics.iter().any(|topic| wanted(topic))) {
        all.extend(commits_of(client, &listed.name).await?);
    }
    Ok(all)
}

/// `None` if there is no such group.
pub(crate) async fn commits_of(client: &Client, group: &str) -> Result<Option<Commits>> {
    let group = match client.group(group).await {
        Err(error) if error.code == ErrorCode::GroupNotFound => return Ok(None),
        group => group?,
    };
    let mut offsets = BTreeMap::<_, BTreeMap<_, _>>::new();
    for it in group.partitions.into_iter().filter(|it| !it.uncommitted) {
        offsets.entry(it.topic).or_default().insert(it.partition, Offset(it.committed));
    }
    Ok(Some(Commits { group: group.name, has_members: group.member_count > 0, offsets }))
}

pub(crate) fn replaced(name: &str) -> Error {
    Error::new(ErrorCode::TopicNotFound, format!("topic {name:?} has been deleted and created again"))
}

impl SourceTopic {
    pub(crate) async fn look(&self) -> Result<Look> {
        let look = match &self.reader {
            Reader::Tidelog(client, batches) => self.look_through(client, batches.topic_id()).await,
            Reader::Kafka(kafka, id) => {
                kafka.bounds(&self.name, *id).await.map(|bounds| Look { bounds, growths: Vec::new() })
            }
        };
        look.map_err(at_source)
    }

    async fn look_through(&self, client: &Client, id: u64) -> Result<Look> {
        // Only a later answer is sure to have every growth that lies before these ends.
        let (topic, later) = (client.topic(&self.name).await?, client.topic(&self.name).await?);
        if (topic.id, later.id) != (id, id) {
            return Err(replaced(&self.name));
        }
        if topic.growing || later.partitions.len() != topic.partitions.len() {
            return Err(Error::unavailable(format!("topic {:?} is growing", self.name)));
        }
        let bounds = topic.partitions.iter().map(|it| {
            Some(Bounds {
                start: Offset(it.start),
                end: Offset(it.end?),
                held_back: it.holdup.as_ref().map_or(0, |holdup| holdup.waiting.max(1)),
                set_aside_from: it.set_aside_from.map(Offset),
            })
        });
        let growths = topic.growths.iter().map(|growth| growth.ends.iter().copied().map(Offset).collect());
        Ok(Look { bounds: bounds.collect(), growths: growths.collect() })
    }

    /// The bounds of every partition.
    pub(crate) async fn all_bounds(&self) -> Result<Vec<Bounds>> {
        let silent = |number| {
            at_source(Error::unavailable(format!("partition {number} of topic {:?} does not answer", self.name)))
        };
        self.look()
            .await?
            .bounds
            .into_iter()
            .enumerate()
            .map(|(number, bounds)| bounds.ok_or_else(|| silent(number)))
            .collect()
    }

    /// Reads some of `offsets`, from the first on, in whole batches.
    pub(crate) async fn read(&self, partition: u32, Range { start: from, end }: Range<Offset>) -> Result<Read> {
        let read = match &self.reader {
            Reader::Tidelog(_, batches) => {
                batches.fetch(partition, from).await.map(|it| Read { reached: it.next_offset(), batches: it.batches })
            }
            Reader::Kafka(kafka, id) => kafka.read((&self.name, *id), partition, from).await,
        };
        let Read { mut batches, reached } = read.map_err(at_source)?;
        batches.retain(|batch| batch.first_offset < end);
        let end = batches.last().map_or(end, |last| last.next_offset().max(end));
        Ok(Read { batches, reached: reached.min(end) })
    }
}
