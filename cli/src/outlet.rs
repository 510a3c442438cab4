//! Standard output and standard error for a process that serves, and so cannot wait for whoever reads them.
//!
//! A write to a pipe that nobody empties blocks for ever, and would take the thread that logs with it. So another
//! thread writes. While that keeps up, each line is written before its call returns. When it falls behind, lines are
//! queued, and past the queue's bound they are dropped and counted.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

/// How long a caller waits for its line. It is far below the time after which a silent node is taken for dead.
const PATIENCE: Duration = Duration::from_millis(50);

const QUEUED_LINES: usize = 4_096;

pub(crate) static STDOUT: LazyLock<Outlet> = LazyLock::new(|| Outlet::new(io::stdout(), |_| {}));

pub(crate) static STDERR: LazyLock<Outlet> = LazyLock::new(|| {
    Outlet::new(io::stderr(), |lines| tracing::warn!(lines, "dropped log lines, because standard error was not read"))
});

pub(crate) struct Outlet {
    queue: SyncSender<Line>,
    backlog: Arc<Backlog>,
}

struct Line {
    text: Vec<u8>,
    /// Dropped once the text is written.
    _done: SyncSender<()>,
}

#[derive(Default)]
struct Backlog {
    /// Set when a caller has waited in vain, and until the queue is empty again.
    is_behind: AtomicBool,
    dropped_lines: AtomicU64,
}

impl Outlet {
    /// `report_dropped` is told how many lines were lost, once lines are written again.
    fn new(output: impl Write + Send + 'static, report_dropped: impl Fn(u64) + Send + 'static) -> Self {
        let ((queue, lines), backlog) = (sync_channel(QUEUED_LINES), Arc::new(Backlog::default()));
        let shared = backlog.clone();
        // Without the thread, every line is dropped.
        let thread = std::thread::Builder::new().name("output".to_owned());
        drop(thread.spawn(move || write_lines(&lines, output, &shared, report_dropped)));
        Self { queue, backlog }
    }

    /// Writes `text` and a line break.
    pub(crate) fn line(&self, text: impl std::fmt::Display) {
        self.send(format!("{text}\n").into_bytes());
    }

    /// Waits until all that has been queued is written, and says whether that happened within `patience`.
    pub(crate) fn drain(&self, patience: Duration) -> bool {
        self.enqueue(Vec::new()).is_some_and(|done| is_written(&done, patience))
    }

    fn send(&self, text: Vec<u8>) {
        let Backlog { is_behind, dropped_lines } = &*self.backlog;
        match self.enqueue(text) {
            None => drop(dropped_lines.fetch_add(1, Relaxed)),
            Some(done) if !is_behind.load(Relaxed) && !is_written(&done, PATIENCE) => is_behind.store(true, Relaxed),
            Some(_) => {}
        }
    }

    fn enqueue(&self, text: Vec<u8>) -> Option<Receiver<()>> {
        let (done, waiter) = sync_channel(0);
        self.queue.try_send(Line { text, _done: done }).ok().map(|()| waiter)
    }
}

fn is_written(done: &Receiver<()>, patience: Duration) -> bool {
    done.recv_timeout(patience) != Err(std::sync::mpsc::RecvTimeoutError::Timeout)
}

fn write_lines(lines: &Receiver<Line>, mut output: impl Write, backlog: &Backlog, report_dropped: impl Fn(u64)) {
    while let Ok(first) = lines.recv() {
        for line in std::iter::once(first).chain(lines.try_iter()) {
            // A closed pipe or a full disk is nothing that could be reported.
            drop(output.write_all(&line.text));
        }
        if let dropped @ 1.. = backlog.dropped_lines.swap(0, Relaxed) {
            report_dropped(dropped);
        }
        backlog.is_behind.store(false, Relaxed);
    }
}

/// Each write is taken for a line, as the logger makes them.
impl Write for &Outlet {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        self.send(text.to_vec());
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn lines_that_nobody_reads_hold_nobody_up_and_each_is_written_or_counted() {
        const LINES: u64 = 3 * QUEUED_LINES as u64;
        let ((reader, writer), (report, reported)) = (io::pipe().unwrap(), std::sync::mpsc::channel());
        let outlet = Outlet::new(writer, move |lines| report.send(lines).unwrap());
        (0..LINES).for_each(|number| outlet.line(format_args!("{number:0100}")));
        assert!(!outlet.drain(Duration::ZERO));

        drop(outlet);
        let written: Vec<u64> = BufReader::new(reader).lines().map(|line| line.unwrap().parse().unwrap()).collect();
        assert!(written.is_sorted() && written.len() >= QUEUED_LINES);
        assert_eq!(written.len() as u64 + reported.iter().sum::<u64>(), LINES);
    }
}
