//! A long sequence of operations on a small cluster without faults, compared with a naive model after every step.
//!
//! [`draw`] makes the steps, [`spec`] says what each must do, [`snapshot`] reads what the cluster shows, and [`coverage`]
//! sees to it that no operation is left out.

mod coverage;
mod draw;
mod machine;
mod network;
mod snapshot;
mod spec;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::{Instant, sleep, sleep_until};

pub(crate) use self::coverage::Api;
use self::machine::Machine;
use self::snapshot::Snapshot;
use self::spec::{Answer, Model};
use crate::dice::Dice;
use crate::door::{Door, Wire};
use crate::node::Shape;

pub(crate) const NAME: &str = "model";

/// Starts the line on which a sequence tells its campaign what it has drawn.
pub(crate) const DRAWN: &str = "drawn: ";

const STEPS: usize = 150;

/// How long the cluster may take to come to rest where the model says.
const PATIENCE: Duration = Duration::from_secs(12);

/// Shorter than any retention, so that each message is seen before it goes.
const LOOK_GAP: Duration = Duration::from_millis(600);

/// What a step must do to the model, given the answers that it got.
type Effect = Box<dyn Fn(&mut Model) -> Result<()>>;

type Rule<Request, Response> = fn(&mut Model, &Request, &Answer<Response>) -> Result<()>;

/// Runs one seed, and tells how long that took in simulated time. Once for each process.
pub(crate) fn simulate(seed: u64) -> turmoil::Result<Duration> {
    let dice = Dice::new(seed);
    let shape = Shape {
        metadata_nodes: if seed % 12 == 5 { 3 } else { 1 },
        bookies: if dice.one_in(6) { 3 } else { 1 },
        brokers: if dice.one_in(3) { 2 } else { 1 },
        tail_cache_bytes: dice.pick(&[0, 1 << 20, 1 << 20]),
        has_store: !dice.one_in(10),
        ..Shape::USUAL
    };
    // With dice of its own, so that how often the cluster must be looked at does not change the steps.
    Machine::simulate(seed, shape, Dice::new(!seed), |machine| {
        Box::pin(async move {
            let mut sequence = Sequence::new(machine, dice);
            let outcome = sequence.run().await;
            let (story, model) = (sequence.story.join("\n"), &sequence.model);
            outcome
                .with_context(|| format!("on {shape:?}, after these steps:\n{story}\n\nlast at rest with:\n{model}"))?;
            println!("{DRAWN}{}", Vec::from_iter(sequence.drawn).join(" "));
            Ok(())
        })
    })
}

struct Sequence {
    machine: Rc<Machine>,
    dice: Dice,
    model: Model,
    /// The last snapshot that agreed with the model.
    seen: Snapshot,
    /// Those of the present step.
    effects: Vec<Effect>,
    /// The secret that the present step shows, unless that is the administrator's.
    caller: Option<String>,
    /// The topic that the present step is about. The first look after the step is at that alone.
    subject: Cell<Option<String>>,
    memory: draw::Memory,
    /// A line for each call, to be printed after a failure.
    story: Vec<String>,
    api: Api,
    drawn: BTreeSet<String>,
}

impl Sequence {
    fn new(machine: Rc<Machine>, dice: Dice) -> Self {
        let (model, api) = (Model::new(machine.shape, machine.now()), Api::read());
        let (seen, effects, subject, memory, story, drawn) = Default::default();
        Self { machine, dice, model, seen, effects, caller: None, subject, memory, story, api, drawn }
    }

    async fn run(&mut self) -> Result<()> {
        self.machine.start().await?;
        self.until_store_is_recorded().await?;
        let operations = draw::operations(&self.dice);
        for _ in 0..STEPS {
            self.step(&operations).await?;
            if !self.effects.is_empty() {
                self.come_to_rest().await?;
            }
            self.subject.take();
        }
        self.come_to_rest().await
    }

    /// Waits until the cluster shows what the model has after the present step, and nothing is left to do.
    async fn come_to_rest(&mut self) -> Result<()> {
        let (deadline, mut pause) = (Instant::now() + PATIENCE, Duration::from_millis(1));
        loop {
            sleep(pause).await;
            let seen = self.snapshot().await.context("looking at the cluster");
            let agreed = seen.and_then(|seen| Ok((self.account_for(&seen, pause == LOOK_GAP)?, seen)));
            match agreed {
                Ok((model, seen)) => {
                    (self.model, self.seen, self.effects) = (model, seen, Vec::new());
                    return Ok(());
                }
                Err(error) if Instant::now() > deadline => return Err(error),
                Err(error) => tracing::debug!("not at rest: {error:#}"),
            }
            pause = (pause * 4).min(LOOK_GAP);
        }
    }

    /// Lets the cluster run, and follows what it does meanwhile.
    async fn pass(&mut self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while Instant::now() + LOOK_GAP < end {
            sleep(LOOK_GAP).await;
            self.come_to_rest().await?;
        }
        sleep_until(end).await;
        Ok(())
    }

    async fn snapshot(&self) -> Result<Snapshot> {
        let door = self.machine.door();
        let mut seen = match self.subject.take() {
            Some(topic) => self.seen.retake(&door, &topic).await?,
            None => Snapshot::take(&door, &self.seen).await?,
        };
        seen.look_for(&door, self.model.compactable_returns()).await?;
        Ok(seen)
    }

    /// Retention and compaction go at their own pace, so what they have removed may have gone at any point of the step.
    /// If it `is_thorough`, it also tries that some messages have gone before the step and the others after it.
    fn account_for(&self, seen: &Snapshot, is_thorough: bool) -> Result<Model> {
        let with_removals_before = |removals_before: usize, early: &Snapshot| {
            let mut model = self.model.clone();
            model.foresee_removals(seen);
            for (number, effect) in self.effects.iter().enumerate() {
                ensure!(number != removals_before || model.follow_removals(early), "nothing has been removed");
                effect(&mut model)?;
            }
            model.follow(seen)?;
            model.compare(seen).map(|()| model)
        };
        let on_the_way = is_thorough.then(|| self.seen.on_the_way_to(seen)).into_iter().flatten();
        let in_two_goes = on_the_way.map(|early| with_removals_before(0, &early));
        let mut earlier = (0..self.effects.len()).map(|number| with_removals_before(number, seen)).chain(in_two_goes);
        with_removals_before(self.effects.len(), seen)
            .or_else(|objection| earlier.find(Result::is_ok).unwrap_or(Err(objection)))
    }

    /// A door for the present step's caller.
    fn door(&self) -> Door {
        let door = self.machine.door();
        self.caller.as_ref().map_or(door.clone(), |secret| door.with_secret(secret))
    }

    /// Makes a call, and has its answer judged by `rule`.
    async fn call<Request: Wire, Response: Wire>(
        &mut self,
        method: &str,
        request: Request,
        rule: Rule<Request, Response>,
    ) -> Answer<Response> {
        let answer = self.door().call(method, request.clone()).await;
        self.api.note(method, &request, &mut self.drawn);
        self.record(method, request, answer.clone(), rule);
        answer
    }

    fn record<Request: Debug + 'static, Response: Debug + 'static>(
        &mut self,
        method: &str,
        request: Request,
        answer: Answer<Response>,
        rule: Rule<Request, Response>,
    ) {
        self.drawn.extend(answer.is_ok().then(|| method.to_owned()));
        let caller = self.caller.clone();
        let by = caller.as_ref().map_or(String::new(), |secret| format!(" (with the token {secret})"));
        let line = format!("{method}{by} {}\n       -> {:.300}", brief(&request), brief(&answer));
        self.expect(line, move |model| model.judge(caller.clone(), &answer, |model| rule(model, &request, &answer)));
    }

    fn expect(&mut self, line: String, effect: impl Fn(&mut Model) -> Result<()> + 'static) {
        tracing::info!("{line}");
        self.story.push(format!("{:6.2} {line}", turmoil::elapsed().as_secs_f64()));
        self.effects.push(Box::new(effect));
    }
}

/// A request or an answer without the fields that are absent, and without the padding of bodies.
fn brief(value: &impl Debug) -> String {
    let mut text = format!("{value:?}").replace("----------", "");
    for absent in [": None", ": []", ": {}", ": \"\"", ": false"] {
        while let Some(end) = text.find(absent) {
            let start = text[..end].rfind(' ').unwrap_or(0);
            let comma = usize::from(text[end + absent.len()..].starts_with(','));
            text.replace_range(start..end + absent.len() + comma, "");
        }
    }
    text
}
