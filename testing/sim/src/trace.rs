//! Sums up every event that Tidelog's code logs, with its simulated time, so that two runs can be compared.

use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::Level;
use tracing_subscriber::filter::{EnvFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;

/// A hash of the events so far, and their number.
#[derive(Clone, Default)]
pub(crate) struct Digest(Arc<Mutex<(DefaultHasher, u64)>>);

impl io::Write for Digest {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let (hasher, events) = &mut *self.0.lock();
        hasher.write(event);
        *events += 1;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (hasher, events) = &*self.0.lock();
        write!(f, "{events} events, trace {:016x}", hasher.finish())
    }
}

/// Digests all of Tidelog's events, and prints those that pass `filter`. Printing does not change the run.
pub(crate) fn install(filter: Option<&str>) -> anyhow::Result<Digest> {
    let time: fn(&mut Writer<'_>) -> fmt::Result =
        |line| write!(line, "{:8.3}", turmoil::sim_elapsed().unwrap_or_default().as_secs_f64());
    let lines = || tracing_subscriber::fmt::layer().with_ansi(false).with_timer(time);
    let digest = Digest::default();
    let ours = Targets::new().with_target("tidelog", Level::TRACE).with_target("bookkeeper_lite", Level::TRACE);
    let sink = digest.clone();
    let mut layers = vec![lines().with_writer(move || sink.clone()).with_filter(ours).boxed()];
    if let Some(filter) = filter {
        // turmoil's spans name the node; openraft is too talkative unless it is asked for.
        let filter = EnvFilter::try_new(format!("turmoil=off,turmoil::sim=info,openraft=off,{filter}"))?;
        layers.push(lines().with_writer(io::stderr).with_filter(filter).boxed());
    }
    tracing_subscriber::registry().with(layers).try_init()?;
    Ok(digest)
}
