//! `tidelog doctor`, and through it the ways in which a process finds S3.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Cluster, Minio, Sandbox, Store, run, tidelog};

const STORE_CHECKS: usize = 7;

fn doctor(flags: &[&str]) -> Command {
    let mut command = tidelog(["doctor", "--json"]);
    command.args(flags);
    command
}

/// Runs it, and returns the checks that passed and those that failed, each as `check: detail: fix`.
#[track_caller]
fn findings(command: &mut Command) -> (Vec<String>, Vec<String>) {
    let output = run(command);
    let report: Value = serde_json::from_slice(&output.stdout).expect(&output.stderr);
    let lines = |failed: bool| -> Vec<_> {
        let checks =
            report["checks"].as_array().unwrap().iter().filter(|check| (check["status"] == "failed") == failed);
        checks.map(|check| ["check", "detail", "fix"].map(|key| check[key].as_str().unwrap_or("")).join(": ")).collect()
    };
    let (passed, failed) = (lines(false), lines(true));
    assert_eq!(output.status.code(), Some(i32::from(!failed.is_empty())), "{}", output.stderr);
    assert_eq!(report["healthy"], failed.is_empty());
    (passed, failed)
}

#[track_caller]
fn assert_passes(command: &mut Command, checks: usize) {
    let (passed, failed) = findings(command);
    assert!(failed.is_empty() && passed.len() == checks, "passed {passed:#?}, failed {failed:#?}");
}

#[track_caller]
fn assert_fails(command: &mut Command, words: &[&str]) {
    let (_, failed) = findings(command);
    assert!(failed.iter().any(|line| words.iter().all(|word| line.contains(word))), "{words:?}: {failed:#?}");
}

#[test]
fn it_needs_something_to_check() {
    run(&mut doctor(&[])).failure(2, &["--data-dir, --store, --metadata or --server"]);
    run(&mut doctor(&["--store", "logs"])).failure(2, &["s3://bucket/prefix"]);
}

#[test]
fn a_disk_is_timed_and_left_as_it_was() {
    let sandbox = Sandbox::new();
    assert_passes(doctor(&[]).env("TIDELOG_DATA_DIR", sandbox.path("not/yet")), 2);
    assert_eq!(std::fs::read_dir(sandbox.path("")).unwrap().count(), 0);

    let output = run(&mut tidelog(["doctor", "--data-dir", &sandbox.write("file", "")])).failure(1, &["disk flush"]);
    assert!(output.text().starts_with("FAILED") && output.text().contains("fix: give --data-dir a directory"));
}

#[test]
fn a_sound_store_passes_and_is_left_as_it_was() {
    let (minio, sandbox) = (Minio::start(), Sandbox::new());
    for store in [minio.store(), Store::folder(&sandbox)] {
        store.write("doctor/other", "another's");
        store.abandon_upload("segment");
        assert_passes(doctor(&["--store", store.url()]).envs(minio.variables()), STORE_CHECKS);
        assert_eq!(store.objects(), [("doctor/other".to_owned(), 9)]);
        assert_eq!(store.open_uploads(), ["segment"]);
    }
}

#[test]
fn each_fault_of_a_store_comes_with_its_fix() {
    let (minio, sandbox) = (Minio::start(), Sandbox::new());
    let store = minio.store();
    let with = |url: &str| {
        let mut command = doctor(&["--store", url]);
        command.envs(minio.variables());
        command
    };
    assert_fails(&mut with(&minio.fresh_url()), &["store access", "does not exist", ": create it"]);
    assert_fails(&mut with(&format!("file://{}", sandbox.path("missing"))), &["does not exist", "create or mount"]);
    for (variable, value, fix) in [
        ("AWS_ACCESS_KEY_ID", "stranger", "correct AWS_ACCESS_KEY_ID"),
        ("AWS_SECRET_ACCESS_KEY", "wrong", "correct AWS_SECRET_ACCESS_KEY"),
        ("AWS_SECRET_ACCESS_KEY", "", "set both"),
        ("AWS_REGION", "eu-west-1", "set AWS_REGION=us-east-1"),
        ("AWS_ENDPOINT_URL_S3", &minio.address, "correct AWS_ENDPOINT_URL"),
        ("AWS_ENDPOINT_URL_S3", &format!("http://{}", sandbox.address()), "Connection refused"),
    ] {
        assert_fails(with(store.url()).env(variable, value), &[fix]);
    }
    let mut keyless = with(store.url());
    assert_fails(keyless.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY"), &["no credentials"]);
}

#[test]
fn keys_from_variables_or_a_profile_leave_instance_metadata_alone() {
    let (minio, sandbox) = (Minio::start(), Sandbox::new());
    let (store, access) = (minio.store(), minio.access());
    let stand_in = TcpListener::bind(sandbox.address()).unwrap();
    let profile = format!(
        "[profile logs]\nendpoint_url = {}\naws_access_key_id = {}\naws_secret_access_key = {}\n",
        access.endpoint, access.access_key_id, access.secret_access_key
    );
    let by_profile = vec![("AWS_CONFIG_FILE", sandbox.write("config", profile)), ("AWS_PROFILE", "logs".into())];
    for variables in [minio.variables(), by_profile] {
        let mut command = doctor(&["--store", store.url()]);
        command.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", format!("http://{}", stand_in.local_addr().unwrap()));
        assert_passes(command.env_remove("AWS_EC2_METADATA_DISABLED").envs(variables), STORE_CHECKS);
    }
    stand_in.set_nonblocking(true).unwrap();
    assert_eq!(stand_in.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn every_node_is_found_from_one_address_and_a_dead_one_is_named() {
    let cluster = Cluster::start(1, 3, 1);
    cluster.wait_healthy();
    let ways = [["--metadata", &cluster.metadata[0].address], ["--server", &cluster.brokers[0].address]];
    for way in &ways {
        assert_passes(&mut doctor(way), 6);
    }
    cluster.bookies[0].kill();
    for way in &ways {
        assert_fails(&mut doctor(way), &[&cluster.bookies[0].to_string(), "nothing listens there: start the node"]);
    }
    cluster.kill_all();
    assert_fails(&mut doctor(&ways[0]), &["metadata leader", "start a majority"]);
    assert_fails(&mut doctor(&ways[1]), &["cluster health", "start a broker"]);
}
