//! `tidelog plan`.

use serde_json::Value;

use crate::harness::{Sandbox, run, tidelog};

const WEEK: [&str; 7] = ["plan", "--rate", "100000", "--size", "1kB", "--retention", "7d"];

#[test]
fn the_page_shows_the_plan_that_is_printed() {
    let printed = run(&mut tidelog(WEEK)).success();
    let (figures, assumptions) = printed.text().split_once("Assumptions:").unwrap();
    assert!(include_str!("../../../docs/cli.md").contains(figures.trim_end()), "{figures}");
    assert!(assumptions.contains("a GiB in the bucket 0.023") && assumptions.contains("Left out"), "{assumptions}");
}

#[test]
fn prices_come_from_flags_variables_and_a_file() {
    let sandbox = Sandbox::new();
    let file = sandbox.write("prices.toml", "machine_price = 10\nstore_price = 0.0\nput_price = 0");
    let mut command = tidelog(WEEK);
    command.args(["--json", "--config", &file, "--disk-price", "0"]).env("TIDELOG_GET_PRICE", "0");
    let plan: Value = serde_json::from_slice(&run(&mut command).success().stdout).unwrap();
    assert_eq!(plan["tiered"]["monthly_cost"]["total"], 110.0);
    assert_eq!(plan["replicated"]["monthly_cost"]["total"], 490.0);
    assert_eq!(plan["tiered"]["bucket_bytes"], 60_480_000_000_000_u64);
    assert!(plan["assumptions"].to_string().contains("A machine costs 10,"));
}

#[test]
fn the_traffic_between_zones_is_priced_for_clients_that_stay_in_theirs_and_that_do_not() {
    let factors = |flags: &str| {
        let output =
            run(tidelog(["plan", "--json", "--rate", "1024", "--size", "1MiB", "--replays", "0"])
                .args(flags.split(' ')));
        let zones = serde_json::from_slice::<Value>(&output.success().stdout).unwrap()["between_zones"].take();
        // A GiB each second of 730 hours, at 0.02.
        assert_eq!(
            zones["clients_in_zone"]["monthly_cost"],
            zones["clients_in_zone"]["factor"].as_f64().unwrap() * 52_560.0
        );
        ["clients_anywhere", "clients_in_zone"].map(|way| zones[way]["factor"].as_f64().unwrap())
    };
    assert_eq!(factors("--consumers 3"), [4.67, 2.0]);
    assert_eq!(factors("--consumers 3 --zones 1"), [0.0, 0.0]);
    assert_eq!(factors("--consumers 9 --zones 2 --replicas 1"), [5.5, 1.5]);
}

#[test]
fn absurd_input_is_wrong_usage() {
    for (flags, problem) in [
        ("", "--rate"),
        ("--rate 0", "above 0"),
        ("--rate -5", "above 0"),
        ("--rate NaN", "above 0"),
        ("--rate 1e999", "at most 1e12"),
        ("--rate 1 --size 0", "above 0"),
        ("--rate 1 --size -1", "not a size"),
        ("--rate 1 --size 9MiB", "at most 8 MiB"),
        ("--rate 1 --retention 0s", "at least 1s"),
        ("--rate 1 --retention 99999999999999999999d", "not a duration"),
        ("--rate 1 --partitions 0", "--partitions"),
        ("--rate 1 --machine-disk 0", "above 0"),
        ("--rate 1 --disk-price -0.1", "from 0 to"),
        ("--rate 1 --store-price inf", "from 0 to"),
        ("--rate 1e12 --size 8MiB --retention 36500d", "beyond any cluster"),
        ("--rate 1e9 --replays 1e12 --broker-throughput 1", "beyond any cluster"),
    ] {
        let output = run(tidelog(["plan"]).args(flags.split_whitespace())).failure(2, &[problem]);
        assert_eq!(output.text(), "");
    }
}
