//! The stored files of format version 1 keep opening.

use tidelog_env::disk::replace_file;

use super::*;

/// Two entries in a closed extent, then one entry and a fence in the open one, whose unwritten end is left off.
const VERSION_1: [(&str, &[u8]); 4] = [
    ("manifest", include_bytes!("../../../fixtures/store-v1/manifest")),
    ("000000000001-c6017c948e27697b.extent", include_bytes!("../../../fixtures/store-v1/closed.extent")),
    ("000000000001-c6017c948e27697b.index", include_bytes!("../../../fixtures/store-v1/closed.index")),
    ("000000000002-958b761dabe5f6d0.extent", include_bytes!("../../../fixtures/store-v1/open.extent")),
];

fn with_fixture(edit: impl Fn(&str, &mut Vec<u8>)) -> Machine {
    let machine = Machine::new(0);
    for (name, stored) in VERSION_1 {
        let mut bytes = stored.to_vec();
        if name == VERSION_1[3].0 {
            bytes.resize(EXTENT as usize, 0);
        }
        edit(name, &mut bytes);
        replace_file(&machine.disk, &machine.config.dir, name, &bytes).unwrap();
    }
    machine
}

#[tokio::test(start_paused = true)]
async fn version_1_keeps_opening() {
    let mut machine = with_fixture(|_, _| {});
    let store = machine.start().await;
    assert_eq!(store.read_all(segment(1)).await, [0, 1, 2].map(|number| entry(segment(1), number, 20)));
    assert_eq!(store.fence_one(segment(1), 0).await, (6, Some(3)));
    assert_eq!(store.fence_one(segment(2), 0).await, (3, None));
    assert_eq!(store.fence_one(segment(5), 0).await, (Epoch::DELETED.0, Some(0)));
}

#[tokio::test(start_paused = true)]
async fn an_unknown_version_is_refused_by_name() {
    let salt = |file: usize| files::ExtentId::from_file_name(VERSION_1[file].0).unwrap().salt.to_le_bytes();
    let cases = [(0, vec![], VERSION_1[0].1.len() - 4), (2, salt(1).into(), 16), (3, [salt(3), [0; 8]].concat(), 20)];
    for (file, seed, covered_bytes) in cases {
        let mut machine = with_fixture(|name, bytes| {
            if name == VERSION_1[file].0 {
                bytes[0] = 2;
                let checksum = files::checksum(&[&seed, &bytes[..covered_bytes]]);
                bytes[covered_bytes..][..4].copy_from_slice(&checksum.to_le_bytes());
            }
        });
        let refusal = machine.try_start().await.err().unwrap().to_string();
        assert!(refusal.starts_with(&format!("`{}` has format version 2", VERSION_1[file].0)), "{refusal}");
    }
}
