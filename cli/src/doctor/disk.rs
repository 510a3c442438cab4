//! Times what a bookie does for each confirmation: it overwrites one block, past the page cache, and flushes.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tidelog_env::Env;
use tidelog_env::disk::{Access, AlignedBuf, BLOCK_BYTES, Disk};
use tidelog_proto::units::format_size;
use tokio::time::{Instant, timeout};

use super::Finding;

const FLUSHES: usize = 200;

/// A slow disk gets fewer flushes, and one that has stopped gets none after the deadline.
const TIME_BUDGET: Duration = Duration::from_secs(2);
const DEADLINE: Duration = Duration::from_secs(30);

/// A solid-state or network disk stays well under it, and a spinning one does not.
const SLOW_MEDIAN: Duration = Duration::from_millis(5);
const SLOW_WORST: Duration = Duration::from_millis(100);

/// A take-over flushes several times in a row, and is meant to take under a second.
const UNUSABLE_MEDIAN: Duration = Duration::from_millis(250);

const LITTLE_SPACE_BYTES: u64 = 1 << 30;

struct Measured {
    /// In ascending order, and never empty.
    flushes: Vec<Duration>,
    direct: bool,
    in_memory: bool,
    free_bytes: u64,
}

pub(super) async fn examine(env: &Env, dir: PathBuf) -> Vec<Finding> {
    let (shown, name) = (dir.display().to_string(), format!("doctor-{:016x}", env.random.next_u64()));
    let measured = timeout(DEADLINE, env.on_disk(move |disk| measure(disk, &dir, &name))).await;
    match measured.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into())) {
        Ok(measured) => vec![judge_flushes(&measured), judge_space(measured.free_bytes)],
        Err(error) => {
            let fix = match error.kind() {
                ErrorKind::PermissionDenied => {
                    "let the user that runs Tidelog write there, or choose another --data-dir"
                }
                ErrorKind::ReadOnlyFilesystem => "mount it for writing, or choose another --data-dir",
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some space, or choose another --data-dir",
                ErrorKind::NotADirectory => "give --data-dir a directory, not a file",
                _ => "look for errors of this disk in the kernel's log, or choose another --data-dir",
            };
            vec![Finding::failed("disk flush", format!("cannot write in {shown}: {error}"), fix)]
        }
    }
}

fn measure(disk: &dyn Disk, dir: &Path, name: &str) -> io::Result<Measured> {
    // One that is missing would be made on the disk of its nearest ancestor.
    let dir = std::path::absolute(dir)?;
    let dir = dir.ancestors().find(|dir| dir.exists()).unwrap_or(&dir);
    let file = disk.create(&dir.join(name), Access::Direct)?;
    // At once, since a node refuses a directory with a strange file in it.
    disk.remove(&dir.join(name))?;
    file.write_at(&AlignedBuf::zeroed(FLUSHES * BLOCK_BYTES), 0)?;
    file.flush()?;

    let (mut block, mut flushes, started) = (AlignedBuf::zeroed(BLOCK_BYTES), Vec::new(), Instant::now());
    block.fill(0xa5);
    while flushes.is_empty() || (flushes.len() < FLUSHES && started.elapsed() < TIME_BUDGET) {
        let before = Instant::now();
        file.write_at(&block, (flushes.len() * BLOCK_BYTES) as u64)?;
        file.flush()?;
        flushes.push(before.elapsed());
    }
    flushes.sort();
    Ok(Measured {
        flushes,
        direct: file.is_direct(),
        in_memory: is_in_memory(dir),
        free_bytes: disk.available_bytes(dir)?,
    })
}

fn is_in_memory(dir: &Path) -> bool {
    const TMPFS_MAGIC: i128 = 0x0102_1994;
    cfg!(target_os = "linux") && rustix::fs::statfs(dir).is_ok_and(|found| i128::from(found.f_type) == TMPFS_MAGIC)
}

fn judge_flushes(measured: &Measured) -> Finding {
    const CHECK: &str = "disk flush";
    let Measured { flushes, direct, in_memory, .. } = measured;
    let (median, worst) = (flushes[flushes.len() / 2], flushes[flushes.len() - 1]);
    let access = if *direct { "direct I/O" } else { "no direct I/O" };
    let detail = format!("median {median:.1?}, worst {worst:.1?} of {} flushes of 4 KiB, with {access}", flushes.len());
    let faster = "every confirmation waits for a flush: use a solid-state disk, or give this one more IOPS";
    if *in_memory {
        Finding::warning(
            CHECK,
            "the directory is in memory (tmpfs), so a flush keeps nothing",
            "choose a --data-dir on a disk",
        )
    } else if median > UNUSABLE_MEDIAN {
        Finding::failed(CHECK, detail, faster)
    } else if median > SLOW_MEDIAN {
        Finding::warning(CHECK, detail, faster)
    } else if worst > SLOW_WORST {
        Finding::warning(CHECK, detail, "flushes stall now and then: keep other writers off this disk")
    } else {
        Finding::ok(CHECK, detail)
    }
}

fn judge_space(free_bytes: u64) -> Finding {
    let detail = format!("{} free", format_size(free_bytes));
    match free_bytes {
        ..LITTLE_SPACE_BYTES => {
            Finding::warning("disk space", detail, "free some; `tidelog plan` says what a load needs")
        }
        _ => Finding::ok("disk space", detail),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::Status;

    #[test]
    fn a_slow_disk_gets_a_warning_and_a_crawling_one_fails() {
        for (millis, in_memory, expected) in [
            (&[1, 1, 20][..], false, Status::Ok),
            (&[1, 1, 500], false, Status::Warning),
            (&[8, 9, 12], false, Status::Warning),
            (&[3000], false, Status::Failed),
            (&[0], true, Status::Warning),
        ] {
            let flushes = millis.iter().copied().map(Duration::from_millis).collect();
            let finding = judge_flushes(&Measured { flushes, direct: true, in_memory, free_bytes: 0 });
            assert_eq!((finding.status, finding.fix.is_none()), (expected, expected == Status::Ok), "{millis:?}");
        }
    }
}
