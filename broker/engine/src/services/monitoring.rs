//! The gauges that take work: the cluster's health, topics' sizes, groups' lag, subscriptions' counts and transactions.
//!
//! They are gathered when `/metrics` is read, so a cluster that nobody watches pays nothing. Every broker tells of the
//! cluster, and each of its share of the topics, groups and subscriptions.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;
use tidelog_env::Task;
use tidelog_metadata::{Catalog, NodeRole};
use tidelog_proto::wire::v1;
use tidelog_proto::{NodeId, duration_from_wire, json};
use tokio::time::{Instant, timeout};
use twox_hash::XxHash3_128;

use super::cluster::Cluster;
use super::groups::Groups;
use super::subscriptions::Subscriptions;
use super::topics::describe::sealed_sizes;
use super::transactions::Transactions;
use crate::routing::Router;

/// Scrapes that come sooner share one survey.
const FRESH_FOR: Duration = Duration::from_secs(2);

/// How long a scrape waits. After that it gets the survey before, and the new one goes on.
const SCRAPE_PATIENCE: Duration = Duration::from_secs(3);

/// What has not answered by then is left out.
const SURVEY_TIME: Duration = Duration::from_secs(30);

/// The most sets of labels that one gauge has at one broker. The most alarming values stay.
const SERIES: usize = 1_000;

const AT_ONCE: usize = 16;

/// A gauge's name and help.
type Gauge = (&'static str, &'static str);

/// Values are names that have been checked, so they need no escaping.
type Labels = Vec<(&'static str, String)>;

/// The one gauge for which less is worse.
const RETENTION_LEFT: Gauge = ("group_retention_left_seconds", "Time until retention removes what it has not read.");

/// Cheap to clone.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("Survey")]
pub(crate) struct Survey {
    latest: Arc<Mutex<Arc<Findings>>>,
    running: Arc<tokio::sync::Mutex<Option<Task>>>,
}

#[derive(Default)]
struct Findings {
    gauges: BTreeMap<Gauge, Vec<(Labels, f64)>>,
    ended_at: Option<Instant>,
}

/// The services that a survey asks.
#[derive(Clone)]
pub(super) struct Sources {
    pub(super) router: Router,
    pub(super) cluster: Cluster,
    pub(super) groups: Groups,
    pub(super) subscriptions: Subscriptions,
    pub(super) transactions: Transactions,
}

impl Survey {
    pub(super) async fn refresh(&self, sources: Sources) {
        let refreshing = async {
            let mut running = self.running.lock().await;
            if self.latest.lock().ended_at.is_some_and(|at| at.elapsed() < FRESH_FOR) {
                return;
            }
            // One that an impatient scrape has left behind may have ended long ago.
            running.take_if(|task| task.is_finished());
            let task = running.get_or_insert_with(|| tidelog_env::spawn(survey(sources, self.latest.clone())));
            drop(task.await);
            *running = None;
        };
        drop(timeout(SCRAPE_PATIENCE, refreshing).await);
    }
}

async fn survey(sources: Sources, latest: Arc<Mutex<Arc<Findings>>>) {
    let mut found = Findings::default();
    drop(timeout(SURVEY_TIME, found.gather(&sources)).await);
    found.bound();
    *latest.lock() = Arc::new(Findings { ended_at: Some(Instant::now()), ..found });
}

impl Findings {
    async fn gather(&mut self, sources: &Sources) {
        self.add_cluster(&sources.cluster.describe().await);
        self.add_transactions(&sources.transactions.ages_here().await);
        let (catalog, me) = (&sources.router.catalog(), sources.router.id());
        let router = sources.router.clone();
        for (topic, share) in sources.router.env().compute(move || TopicShare::all(&router)).await {
            self.add_topic(&topic, &share);
        }

        let names = catalog.groups().map(|group| &group.name).filter(|name| reporter(catalog, name) == Some(me));
        let names: Vec<_> = names.cloned().collect();
        if !names.is_empty()
            && let Ok(catalog) = &sources.router.metadata().sync_groups(names.clone()).await
        {
            let groups = names.iter().filter_map(|name| catalog.group_named(name));
            let groups: Vec<_> = groups.map(|group| sources.groups.describe_in(catalog, group, "")).collect();
            let mut groups = stream::iter(groups).buffer_unordered(AT_ONCE);
            while let Some(group) = groups.next().await {
                self.add_group(&group);
            }
        }

        let named = catalog.subscriptions().filter_map(|it| Some((&catalog.topic(it.key.0)?.name, it)));
        let mine = named.filter(|(topic, it)| !it.is_temporary && reporter(catalog, topic) == Some(me));
        let counted =
            mine.map(|(topic, it)| async move { (topic, it, sources.subscriptions.counts_and_rate(it).await) });
        let mut counted = stream::iter(counted.collect::<Vec<_>>()).buffer_unordered(AT_ONCE);
        while let Some((topic, subscription, counts)) = counted.next().await {
            counts.into_iter().for_each(|counted| self.add_subscription(topic, &subscription.name, counted));
        }
    }

    fn add(&mut self, labels: &[(&'static str, &str)], values: &[(Gauge, Option<f64>)]) {
        for (gauge, value) in values {
            let labels = labels.iter().map(|(name, value)| (*name, escaped(value))).collect();
            self.gauges.entry(*gauge).or_default().extend(value.map(|value| (labels, value)));
        }
    }

    fn add_cluster(&mut self, cluster: &v1::GetClusterResponse) {
        let store = |value: fn(&v1::Store) -> u64| cluster.store.as_ref().map(|store| value(store) as f64);
        let snapshot_age = cluster.store.as_ref().and_then(|store| store.snapshot_age_seconds);
        #[rustfmt::skip]
        self.add(&[], &[
            (("cluster_problems", "Problems that `cluster status` names."), count(cluster.problems.len() as u64)),
            (("cluster_missing_copies", "Copies that are incomplete or out of reach."), count(cluster.missing_copies)),
            (("cluster_unwritable_topics", "Topics that take no publishes."), count(cluster.unwritable_topics.into())),
            (("cluster_tiered_bytes", "The size of all objects."), store(|it| it.tiered_bytes)),
            (("cluster_tiering_lag_bytes", "One copy of what waits to be tiered."), store(|it| it.lag_bytes)),
            (("cluster_tiering_lag_segments", "Segments that wait to be tiered."), store(|it| it.lag_segments)),
            (("cluster_tiering_failing", "1 while tiering fails."), store(|it| (!it.problem.is_empty()).into())),
            (("cluster_snapshot_age_seconds", "The age of the catalog's newest snapshot in the store."), snapshot_age.and_then(count)),
            (("cluster_snapshot_overdue_seconds", "For how long the next one has been due."), store(|it| it.snapshot_overdue_seconds)),
        ]);
        let mut nodes = BTreeMap::<_, u64>::new();
        cluster.nodes.iter().for_each(|node| *nodes.entry((node.role().name(), &node.state)).or_default() += 1);
        for ((role, state), nodes) in nodes {
            self.add(&[("role", role), ("state", state)], &[(("cluster_nodes", "Nodes by state."), count(nodes))]);
        }
    }

    fn add_topic(&mut self, topic: &str, share: &TopicShare) {
        #[rustfmt::skip]
        self.add(&[("topic", topic)], &[
            (("topic_messages_per_second", "Messages published to the partitions that it owns."), Some(share.messages_per_second)),
            (("topic_bytes_per_second", "Their size as they are stored."), Some(share.bytes_per_second)),
            (("topic_bookie_bytes", "One copy of what those partitions keep on bookies."), count(share.bookie_bytes)),
            (("topic_tiered_bytes", "What they keep in the object store."), count(share.tiered_bytes)),
        ]);
    }

    fn add_group(&mut self, group: &v1::Group) {
        #[rustfmt::skip]
        self.add(&[("group", &group.name)], &[
            (("group_members", "Its members."), count(group.member_count.into())),
            (("group_dead_letters", "Dead letters that it has not redriven."), count(group.dead_letters).filter(|_| !group.dead_letters_unknown)),
        ]);
        for in_topic in group.partitions.chunk_by(|one, other| one.topic == other.topic) {
            let all = || in_topic.iter();
            let lag = all().map(|it| it.lag).sum::<Option<u64>>().and_then(count);
            let lag_time = json::lag_time(in_topic).map(|time| time.as_secs_f64());
            let missed = count(all().map(|it| it.missed).sum());
            #[rustfmt::skip]
            self.add(&[("group", &group.name), ("topic", &in_topic[0].topic)], &[
                (("group_lag_messages", "Messages that it has not committed."), lag),
                (("group_lag_seconds", "The age of the oldest of those."), lag_time),
                (("group_missed_messages", "Messages that retention has removed unread."), missed),
                (RETENTION_LEFT, all().filter_map(|it| seconds(it.time_left)).reduce(f64::min)),
            ]);
        }
    }

    fn add_subscription(&mut self, topic: &str, name: &str, (counts, acked_per_second): (v1::Counts, f64)) {
        let age = seconds(counts.oldest_age).or(Some(0.0));
        #[rustfmt::skip]
        self.add(&[("topic", topic), ("subscription", name)], &[
            (("subscription_backlog_messages", "Messages that are not settled."), count(counts.backlog)),
            (("subscription_in_flight_messages", "Those that workers hold."), count(counts.in_flight)),
            (("subscription_delayed_messages", "Those that are not due."), count(counts.delayed)),
            (("subscription_blocked_messages", "Those that block their key."), count(counts.blocked)),
            (("subscription_stuck_messages", "Those that cannot move to or from the dead-letter topic."), count(counts.stuck)),
            (("subscription_acked_per_second", "Messages that workers ack."), Some(acked_per_second)),
            (("subscription_oldest_age_seconds", "The age of the oldest."), age),
            (("subscription_dead_letters", "Dead letters that are not redriven."), count(counts.dead_lettered)),
            (("subscription_removed_messages", "Messages that retention took unsettled."), count(counts.removed)),
        ]);
    }

    fn add_transactions(&mut self, ages: &[Duration]) {
        let oldest = ages.iter().max().map_or(0.0, Duration::as_secs_f64);
        #[rustfmt::skip]
        self.add(&[], &[
            (("broker_open_transactions", "Transactions that it coordinates, and that are not over."), count(ages.len() as u64)),
            (("broker_oldest_transaction_seconds", "The age of the oldest of those."), Some(oldest)),
        ]);
    }

    fn bound(&mut self) {
        let mut omitted = 0;
        for (gauge, series) in &mut self.gauges {
            let sign = if *gauge == RETENTION_LEFT { 1.0 } else { -1.0 };
            series.sort_by(|(_, one), (_, other)| (sign * one).total_cmp(&(sign * other)));
            omitted += series.drain(SERIES.min(series.len())..).len() as u64;
        }
        self.add(&[], &[(("broker_omitted_series", "Series past the limit of their gauge."), count(omitted))]);
    }
}

/// The partitions of a topic that this broker owns.
#[derive(Default)]
struct TopicShare {
    messages_per_second: f64,
    bytes_per_second: f64,
    bookie_bytes: u64,
    tiered_bytes: u64,
}

impl TopicShare {
    /// By the topic's name. It wakes no partition.
    fn all(router: &Router) -> Vec<(String, Self)> {
        let (catalog, mut shares) = (router.catalog(), BTreeMap::<_, Self>::new());
        let awake = BTreeMap::from_iter(router.awake().into_iter().map(|it| (it.tenure().0, it)));
        for record in catalog.partitions().filter(|record| record.owner == Some(router.id())) {
            let (share, (sealed_bytes, tiered_bytes)) =
                (shares.entry(record.topic).or_default(), sealed_sizes(&catalog, record));
            share.bookie_bytes += sealed_bytes;
            share.tiered_bytes += tiered_bytes;
            if let Some(owned) = awake.get(&record.id) {
                let rate = owned.rate();
                share.messages_per_second += rate.messages_per_second;
                share.bytes_per_second += rate.bytes_per_second;
                share.bookie_bytes += owned.open_bytes(&catalog);
            }
        }
        shares.into_iter().filter_map(|(id, share)| Some((catalog.topic(id)?.name.clone(), share))).collect()
    }
}

/// The broker that tells of a name. Few names move when brokers come and go.
fn reporter(catalog: &Catalog, name: &str) -> Option<NodeId> {
    let brokers = catalog.nodes(NodeRole::Broker).filter(|broker| broker.up).map(|broker| broker.id);
    brokers.max_by_key(|id| XxHash3_128::oneshot_with_seed(id.0, name.as_bytes()))
}

/// prometheus-client writes a label's value as it is, and a group's name may have quotes.
fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', r#"\""#)
}

fn count(count: u64) -> Option<f64> {
    Some(count as f64)
}

fn seconds(wire: Option<prost_types::Duration>) -> Option<f64> {
    Some(duration_from_wire("", wire?).ok()?.as_secs_f64())
}

impl Collector for Survey {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let latest = self.latest.lock().clone();
        for ((name, help), series) in &latest.gauges {
            let name = format!("tidelog_{name}");
            let mut gauge = encoder.encode_descriptor(&name, help, None, MetricType::Gauge)?;
            for (labels, value) in series {
                ConstGauge::new(*value).encode(gauge.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_the_most_alarming_series_stay() {
        let (mut found, lag) = (Findings::default(), ("lag", ""));
        for number in 0..3 * SERIES as u64 {
            found.add(&[("group", &number.to_string())], &[(lag, count(number)), (RETENTION_LEFT, count(number))]);
        }
        found.bound();
        let kept = |gauge| (found.gauges[&gauge].len(), found.gauges[&gauge][0].1);
        assert_eq!([kept(lag), kept(RETENTION_LEFT)], [(SERIES, 2_999.0), (SERIES, 0.0)]);
        assert!(found.gauges.values().any(|series| series == &[(Vec::new(), 4_000.0)]));
    }
}
