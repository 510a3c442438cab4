use tidelog_env::disk::{AlignedBuf, read_file, replace_file};

use super::*;

fn disk_with_file(seed: u64) -> (MemoryDisk, &'static Path) {
    let disk = MemoryDisk::new(seed);
    disk.create_dir(Path::new("/d")).unwrap();
    replace_file(&disk, Path::new("/d"), "f", &[1; 1024]).unwrap();
    (disk, Path::new("/d/f"))
}

/// The first byte of each sector of the file, over many seeds.
fn outcomes(scenario: impl Fn(&MemoryDisk, &'static Path)) -> BTreeSet<Vec<u8>> {
    let outcome = |seed| {
        let (disk, path) = disk_with_file(seed);
        scenario(&disk, path);
        read_file(&disk, path).unwrap().into_iter().step_by(SECTOR_BYTES).collect()
    };
    (0..200).map(outcome).collect()
}

#[test]
fn a_power_cut_keeps_any_subset_of_unflushed_sectors_even_after_a_process_crash() {
    let seen = outcomes(|disk, path| {
        disk.open(path, Access::Buffered).unwrap().write_at(&[2; 1024], 0).unwrap();
        disk.crash_process();
        assert_eq!(read_file(disk, path).unwrap(), [2; 1024]);
        disk.crash();
    });
    assert_eq!(seen, BTreeSet::from([vec![1, 1], vec![1, 2], vec![2, 1], vec![2, 2]]));
}

#[test]
fn an_unfinished_job_stops_at_any_call() {
    let seen = outcomes(|disk, _| {
        let inside = disk.clone();
        drop(disk.run(Box::new(move || replace_file(&inside, Path::new("/d"), "f", &[2; 1024]).unwrap())));
        disk.crash();
    });
    assert_eq!(seen, BTreeSet::from([vec![1, 1], vec![2, 2]]));
}

#[tokio::test]
async fn what_a_finished_job_flushed_survives() {
    for seed in 0..20 {
        let (disk, path) = disk_with_file(seed);
        let inside = disk.clone();
        disk.run(Box::new(move || replace_file(&inside, Path::new("/d"), "f", b"second").unwrap())).await;
        disk.crash();
        assert_eq!(read_file(&disk, path).unwrap(), b"second");
    }
}

#[test]
fn a_crash_ends_handles_and_locks() {
    let (disk, path) = disk_with_file(0);
    let (file, _lock) = (disk.open(path, Access::Buffered).unwrap(), disk.lock(Path::new("/d")).unwrap());
    assert_eq!(disk.lock(Path::new("/d")).unwrap_err().kind(), ErrorKind::WouldBlock);
    disk.crash_process();
    assert!(file.flush().is_err());
    assert!(disk.lock(Path::new("/d")).is_ok());
}

#[test]
fn misaligned_direct_calls_a_full_disk_and_injected_failures_are_errors() {
    let (disk, path) = disk_with_file(0);
    let (file, block) = (disk.open(path, Access::Direct).unwrap(), AlignedBuf::zeroed(BLOCK_BYTES));
    assert_eq!(file.write_at(&block, 512).unwrap_err().kind(), ErrorKind::InvalidInput);
    disk.set_capacity(BLOCK_BYTES as u64);
    assert_eq!(file.write_at(&block, BLOCK_BYTES as u64).unwrap_err().kind(), ErrorKind::StorageFull);
    disk.fail_next(Failure::Write, 1);
    assert!(file.write_at(&block, 0).is_err());
    file.write_at(&block, 0).unwrap();
}

#[test]
fn damage_is_durable() {
    let (disk, path) = disk_with_file(0);
    disk.flip_bit(path, 9).unwrap();
    disk.truncate(path, 3).unwrap();
    disk.crash();
    assert_eq!(read_file(&disk, path).unwrap(), [1, 3, 1]);
}
