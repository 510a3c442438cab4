//! What the machine's cores spend, and what the network alone would cost them.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use tokio::time::Instant;

use super::figures::{Figures, MachineMeasure};
use super::turn::BODY_BYTES;

/// As much as a full batch of the load generator.
const WRITE_BYTES: usize = 256 << 10;

/// The unit of the times in `/proc`.
const TICK_MILLIS: u64 = 10;

/// How long the machine's cores have worked, for programs and for the kernel.
pub(super) fn busy_time() -> anyhow::Result<Duration> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let ticks = stat.split_whitespace().skip(1).take(7).map(str::parse).collect::<Result<Vec<u64>, _>>()?;
    let &[user, nice, system, _idle, _waiting, interrupts, soft_interrupts] = &ticks[..] else {
        anyhow::bail!("/proc/stat is too short")
    };
    Ok(Duration::from_millis(TICK_MILLIS * (user + nice + system + interrupts + soft_interrupts)))
}

/// The part of that which this process has taken.
pub(super) fn own_time() -> anyhow::Result<Duration> {
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let ticks = after_name.split_whitespace().skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    Ok(Duration::from_millis(TICK_MILLIS * ticks))
}

/// Notes the processor time that one body takes from one thread to another, over TCP and with nothing else to do.
pub(super) fn measure_hop(duration: Duration, figures: &mut Figures) -> anyhow::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (mut sender, (mut receiver, _)) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
    let (busy_before, started) = (busy_time()?, Instant::now());
    let sending = std::thread::Builder::new().spawn(move || {
        let batch = vec![1; WRITE_BYTES];
        std::iter::repeat(()).take_while(|()| started.elapsed() < duration).try_for_each(|()| sender.write_all(&batch))
    })?;
    let (mut buffer, mut received_bytes) = (vec![0; WRITE_BYTES], 0);
    while let count @ 1.. = receiver.read(&mut buffer)? {
        received_bytes += count;
    }
    sending.join().expect("a panic ends the process")?;
    let micros = (busy_time()? - busy_before).as_secs_f64() * 1e6 * f64::from(BODY_BYTES) / received_bytes as f64;
    eprintln!("  a hop: {micros:.2} µs");
    figures.add_for_machine(MachineMeasure::HopMicros, micros);
    Ok(())
}
