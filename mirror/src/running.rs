//! Keeps the copies in step, through any outage of either side.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tidelog_env::backoff::Backoff;
use tidelog_proto::{Error, ErrorCode, Offset, Result};
use tokio::time::{Instant, sleep, sleep_until};

use crate::Mirror;
use crate::copier::Copier;
use crate::groups::{Ends, Groups};

/// The least pauses between looks at a topic's ends, at the groups, and for new topics.
const ENDS_PAUSE: Duration = Duration::from_millis(100);
const GROUPS_PAUSE: Duration = Duration::from_secs(1);
const TOPICS_PAUSE: Duration = Duration::from_secs(5);

/// A topic that has nothing new is looked at less and less often, down to this.
const IDLE_PAUSE: Duration = Duration::from_secs(1);

const RETRIES: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5));

/// A failure that may pass is logged once it has lasted so long.
const QUIET_FOR: Duration = Duration::from_secs(5);

impl Mirror {
    /// Copies until every topic has been cut over to. It fails only at its start, for a cause that waiting does not mend.
    pub async fn run(&self) -> Result<()> {
        for topic in self.selected().await? {
            match Copier::open(self, &topic).await {
                Err(error) if !error.code.is_transient() => return Err(error),
                _ => {}
            }
        }
        let ends = Mutex::default();
        tokio::select! {
            biased;
            () = self.keep_topics(&ends) => Ok(()),
            never = self.keep_groups(&ends) => match never {},
        }
    }

    async fn keep_topics(&self, ends: &Mutex<Ends>) {
        let (mut started, mut running, mut trouble) = (BTreeSet::new(), FuturesUnordered::new(), Trouble::default());
        let (mut listing, mut has_warned) = (Box::pin(self.selected_after(Duration::ZERO)), false);
        loop {
            tokio::select! {
                biased;
                Some(()) = running.next() => if running.is_empty() {
                    return tracing::info!("every topic has been cut over to");
                },
                listed = &mut listing => {
                    listing.set(self.selected_after(TOPICS_PAUSE));
                    trouble.note("the list of topics", listed.as_ref().err());
                    if listed.as_ref().is_ok_and(Vec::is_empty) && !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("the source shows no topic that matches; waiting for one");
                    }
                    let new = listed.into_iter().flatten().filter(|topic| started.insert(topic.clone()));
                    running.extend(new.map(|topic| self.keep_topic(topic, ends)));
                }
            }
        }
    }

    async fn selected_after(&self, pause: Duration) -> Result<Vec<String>> {
        sleep(pause).await;
        self.selected().await
    }

    /// Returns once the topic has been cut over to.
    async fn keep_topic(&self, topic: String, ends: &Mutex<Ends>) {
        let (mut backoff, mut trouble) = (RETRIES, Trouble::default());
        let name = self.selection.copy_of(&topic);
        let failing = self.metrics.of_topic(&name).failing;
        loop {
            let mut report = |failure: Option<&Error>| failing.set(trouble.note(&name, failure).into());
            let followed = async {
                let Some(copier) = Copier::open(self, &topic).await? else { return Ok(()) };
                tracing::info!(topic = name, from = copier.source.identity, "copying");
                self.follow(&copier, ends, &mut report).await
            };
            let followed = followed.await;
            ends.lock().remove(&topic);
            report(followed.as_ref().err());
            if followed.is_ok() {
                return self.metrics.forget_topic(&name);
            }
            backoff.pause(&self.env).await;
        }
    }

    /// Each partition goes at its own pace, and one that fails holds up no other. This fails if either topic has gone.
    async fn follow(
        &self,
        copier: &Copier<'_>,
        ends: &Mutex<Ends>,
        mut report: impl FnMut(Option<&Error>) -> i64,
    ) -> Result<()> {
        let (mut copying, mut busy, mut failures) = (FuturesUnordered::new(), BTreeSet::new(), BTreeMap::new());
        let (mut pause, mut checked_at) = (ENDS_PAUSE, Instant::now());
        let look = async |at: Instant, asks_copy: bool| {
            sleep_until(at).await;
            if asks_copy && !copier.look_again().await? {
                return Ok(None);
            }
            let look = copier.source.look().await?;
            copier.next_stage(&look).await.map(|stage| Some((look.bounds, stage)))
        };
        let mut looking = Box::pin(look(Instant::now(), false));
        loop {
            let looked = tokio::select! {
                biased;
                looked = &mut looking => looked,
                Some((partition, copied)) = copying.next() => {
                    busy.remove(&partition);
                    match copied {
                        Ok(()) => failures.remove(&Some(partition)),
                        Err(error) => failures.insert(Some(partition), error),
                    };
                    continue;
                }
            };
            let (own, mut lag) = (copier.ends(), 0);
            match looked {
                Ok(None) => return Ok(()),
                Err(error) if error.code == ErrorCode::TopicNotFound => return Err(error),
                Err(error) => drop(failures.insert(None, error)),
                Ok(Some((all, stage))) => {
                    failures.remove(&None);
                    let reached = own.iter().copied().chain(std::iter::repeat(Offset(0)));
                    lag = all.iter().zip(reached).map(|(bounds, own)| bounds.map_or(0, |it| it.lag(own))).sum();
                    for (partition, (bounds, own)) in (0..).zip(stage.into_iter().zip(&own)) {
                        match bounds {
                            _ if busy.contains(&partition) => {}
                            None => drop(failures.insert(
                                Some(partition),
                                Error::unavailable(format!("partition {partition} of the source does not answer")),
                            )),
                            Some(bounds) if bounds.end < *own && bounds.held_back == 0 => {
                                let why = format!(
                                    "partition {partition} of the source ends at {}, before its copy",
                                    bounds.end
                                );
                                failures.insert(Some(partition), Error::unavailable(why));
                            }
                            Some(bounds) if bounds.end <= *own => drop(failures.remove(&Some(partition))),
                            Some(bounds) => {
                                busy.insert(partition);
                                copying.push(async move { (partition, copier.copy(partition, bounds).await) });
                            }
                        }
                    }
                    copier.metrics.lag_offsets.set(lag.try_into().unwrap_or(i64::MAX));
                }
            }
            ends.lock().insert(copier.source.name.clone(), own);
            // A cut-over makes copies fail, which the next look at the copy explains.
            report(failures.values().find(|error| error.code != ErrorCode::Conflict));
            let is_in_trouble = failures.values().any(|error| !error.code.is_transient());
            pause = if lag > 0 && !is_in_trouble { ENDS_PAUSE } else { IDLE_PAUSE.min(pause * 2) };
            let asks_copy = !failures.is_empty() || checked_at.elapsed() >= TOPICS_PAUSE;
            checked_at = if asks_copy { Instant::now() } else { checked_at };
            looking.set(look(Instant::now() + pause, asks_copy));
        }
    }

    async fn keep_groups(&self, ends: &Mutex<Ends>) -> Infallible {
        let (mut groups, mut trouble) = (Groups::default(), Trouble::default());
        loop {
            let started = Instant::now();
            let copied = async {
                let commits = self.source.commits(&|topic| ends.lock().contains_key(topic)).await?;
                let ends = ends.lock().clone();
                groups.copy(self, &commits, &ends).await
            };
            self.metrics.groups_failing.set(trouble.note("groups' offsets", copied.await.as_ref().err()).into());
            sleep(GROUPS_PAUSE.max(2 * started.elapsed())).await;
        }
    }
}

/// Logs a failure once, and its end.
#[derive(Default)]
struct Trouble {
    since: Option<Instant>,
    logged: Option<ErrorCode>,
}

impl Trouble {
    /// Tells whether there is a failure that is worth an operator's attention.
    fn note(&mut self, what: &str, failure: Option<&Error>) -> bool {
        let Some(error) = failure else {
            if std::mem::take(self).logged.is_some() {
                tracing::info!(what, "copying goes on");
            }
            return false;
        };
        let has_lasted = self.since.get_or_insert_with(Instant::now).elapsed() >= QUIET_FOR;
        if (has_lasted || !error.code.is_transient()) && self.logged.replace(error.code) != Some(error.code) {
            tracing::warn!(what, %error, "copying fails, and is tried again");
        }
        self.logged.is_some()
    }
}
