//! The disk's own speed, by fio, past the page cache.

use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use serde_json::Value;
use tidelog_harness::{Sandbox, run, tool};

use super::figures::{Figures, MachineMeasure};

/// A disk that has written this much before its time is up has shown its speed.
const MOST_BYTES: u64 = 20 << 30;

/// A virtual disk may be quick only until its host's cache is full, so it is written for as long as a broker writes it.
pub(super) fn measure(duration: Duration, figures: &mut Figures) -> anyhow::Result<()> {
    let sandbox = Sandbox::new();
    let fio = |file: &str, time: Duration, arguments: String| {
        let mut command = Command::new(tool("fio"));
        command.args(["--name=disk", "--direct=1", "--output-format=json", "--filename", &sandbox.path(file)]);
        command.arg(format!("--runtime={}ms", time.as_millis())).args(arguments.split(' '));
        let printed = serde_json::from_slice::<Value>(&run(&mut command).success().stdout);
        anyhow::Ok(printed.context("fio has printed no figures; it needs 20 GiB of free space")?["jobs"][0].take())
    };
    let number = |value: &Value| value.as_f64().context("fio's output lacks a figure");
    let sequential = "--ioengine=libaio --iodepth=8 --bs=1M";

    let written = fio("large", duration, format!("--rw=write {sequential} --end_fsync=1 --size={MOST_BYTES}"))?;
    let read = fio("large", duration / 2, format!("--rw=read {sequential} --size={}", written["write"]["io_bytes"]))?;
    let flushed =
        fio("small", duration / 4, "--rw=write --bs=4k --sync=dsync --overwrite=1 --size=16M --time_based".into())?;
    let flush_ms = |percentile: &str| anyhow::Ok(number(&flushed["write"]["clat_ns"]["percentile"][percentile])? / 1e6);
    for (measure, value) in [
        (MachineMeasure::WriteBytesPerSecond, number(&written["write"]["bw_bytes"])?),
        (MachineMeasure::ReadBytesPerSecond, number(&read["read"]["bw_bytes"])?),
        (MachineMeasure::FlushP50Ms, flush_ms("50.000000")?),
        (MachineMeasure::FlushP99Ms, flush_ms("99.000000")?),
    ] {
        eprintln!("  disk: {measure:?} {value:.2}");
        figures.add_for_machine(measure, value);
    }
    Ok(())
}
