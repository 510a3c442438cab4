//! Random work, crashes and rot, against a naive model of what was answered.

use futures::FutureExt;
use rand::Rng;
use tokio::time::timeout;

use super::*;

const PARTITIONS: u64 = 4;

/// What the store has promised about one partition, and the most that it can have.
#[derive(Clone, Copy, Default)]
struct Promised {
    stored: u64,
    sent: u64,
    epoch: u64,
}

fn sized(partition: u64, number: u64) -> Entry {
    entry(segment(partition), number, [0, 40, 700, 3891, 9000][((partition + number * 7) % 5) as usize])
}

/// Works until it is dropped. Partitions past the model's are written and dropped, so that extents are moved and recycled.
async fn work(store: &Store, model: &Mutex<Vec<Promised>>, partition: u64, mut random: StdRng) {
    loop {
        let Promised { stored, epoch, .. } = model.lock()[partition as usize];
        let promise = |change: &dyn Fn(&mut Promised)| change(&mut model.lock()[partition as usize]);
        match random.random_range(0..10) {
            0 => {
                store.fence_one(segment(partition), epoch + 1).await;
                promise(&|promised| promised.epoch = epoch + 1);
            }
            1..3 => {
                let passing = segment(random.random_range(100..u64::MAX));
                store.put(entries(passing, 0..random.random_range(1..40))).await;
                store.drop_segment(passing);
            }
            3 => tokio::time::sleep(Duration::from_millis(random.random_range(0..80))).await,
            _ => {
                let end = stored + random.random_range(1..4);
                promise(&|promised| promised.sent = promised.sent.max(end));
                let batch = (stored..end).map(|number| sized(partition, number)).collect();
                let results = store.offer(batch, Source::Owner(Epoch(epoch))).await;
                assert!(results.iter().all(|result| *result == AppendResult::Stored), "{results:?}");
                promise(&|promised| promised.stored = end);
            }
        }
    }
}

async fn work_for_a_while(store: &Store, model: &Mutex<Vec<Promised>>, random: &mut StdRng) {
    let workers: Vec<_> =
        (0..PARTITIONS).map(|partition| work(store, model, partition, StdRng::from_rng(random))).collect();
    timeout(Duration::from_millis(random.random_range(0..60)), futures::future::join_all(workers).map(drop)).await.ok();
}

#[tokio::test(start_paused = true)]
async fn all_that_was_answered_survives_any_crash() {
    for seed in 0..30 {
        let (mut machine, mut random) = (Machine::new(seed), StdRng::seed_from_u64(seed));
        let model = Mutex::new(vec![Promised::default(); PARTITIONS as usize]);
        for _ in 0..8 {
            // The restart is cut short too, now and then.
            let patience =
                Duration::from_millis(if random.random_bool(0.2) { random.random_range(0..4) } else { 1000 });
            if let Ok(store) = timeout(patience, machine.start()).await {
                for partition in 0..PARTITIONS {
                    let Promised { stored, sent, epoch } = model.lock()[partition as usize];
                    let (fence, holding) = store.fence_one(segment(partition), 0).await;
                    let held = holding.unwrap_or_else(|| panic!("seed {seed}: a crash was taken for damage"));
                    assert!((stored..=sent).contains(&held) && fence >= epoch, "seed {seed}");
                    let expected: Vec<_> = (0..held).map(|number| sized(partition, number)).collect();
                    assert!(store.read_all(segment(partition)).await == expected, "seed {seed}");
                    // A holding is a promise too, both ways.
                    model.lock()[partition as usize] = Promised { stored: held, sent: held, epoch: fence };
                }
                work_for_a_while(&store, &model, &mut random).await;
            }
            machine.task = None;
            if random.random() { machine.disk.crash() } else { machine.disk.crash_process() }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn rot_never_yields_wrong_data_a_lost_fence_or_a_false_absence() {
    let mut noticed = 0;
    for seed in 0..120 {
        let (mut machine, mut random) = (Machine::new(seed), StdRng::seed_from_u64(seed));
        let model = Mutex::new(vec![Promised::default(); PARTITIONS as usize]);
        let store = machine.start().await;
        work_for_a_while(&store, &model, &mut random).await;
        store.mark().await.unwrap();
        machine.cut_power();
        let files = machine.disk.files();
        for _ in 0..random.random_range(1..6) {
            let (path, size_bytes) = &files[random.random_range(0..files.len())];
            let block = random.random_range(0..=*size_bytes) / 4096 * 4096;
            let place = block + random.random_range(0..[130, 4096][random.clone().random_range(0..2)]);
            match random.random_range(0..5) {
                0 => machine.disk.truncate(path, place).unwrap(),
                _ => machine.disk.flip_bit(path, place * 8).unwrap(),
            }
        }

        machine.start().await;
        let store = machine.restart().await;
        for partition in 0..PARTITIONS {
            let Promised { stored, epoch, .. } = model.lock()[partition as usize];
            for number in 0..stored {
                let read = store.read(Query::entries(segment(partition), EntryId(number)..EntryId(stored), 0)).await;
                assert!(read.ok().is_none_or(|read| read == [sized(partition, number)]), "seed {seed}");
            }
            let (fence, holding) = store.fence_one(segment(partition), 0).await;
            assert!(holding.is_none_or(|held| held >= stored), "seed {seed}");
            assert!(fence >= epoch || store.loss().is_some(), "seed {seed}");
            noticed += u32::from(holding.is_none());
        }
    }
    assert!(noticed > 50, "the faults hit too little: {noticed}");
}
