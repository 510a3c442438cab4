//! What AWS's own tools take from the environment, and nodes must too. MinIO stands in for S3.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, Minio, Sandbox, in_repository, run, tidelog, wait_until};

#[test]
fn a_credentials_file_is_read_again_once_its_keys_are_refused() {
    let (minio, mut cluster) = (Minio::start(), Cluster::plan(1, 1, 1));
    let (store, access) = (minio.store(), minio.access());
    let write_keys = |sandbox: &Sandbox, id: &str| {
        let secret = &access.secret_access_key;
        sandbox.write("credentials", format!("[default]\naws_access_key_id={id}\naws_secret_access_key={secret}\n"))
    };
    let file = write_keys(&cluster.sandbox, "withdrawn");
    cluster.bookies[0]
        .set_variables(&[("AWS_SHARED_CREDENTIALS_FILE", file), ("AWS_ENDPOINT_URL", access.endpoint.clone())]);
    for node in [&mut cluster.metadata[0], &mut cluster.brokers[0]] {
        node.set_variables(&minio.variables());
        node.set_flag("--store", store.url());
    }
    cluster.start_all();
    cluster.create_topic("t", json!({"replicas": 1, "segment_age": "1s"}));
    cluster.broker().post("/v1/topics/t/messages", json!({"body": "a"})).json(201);
    wait_until("the refusal", || cluster.status()["problems"].to_string().contains("does not know the access key"));

    write_keys(&cluster.sandbox, &access.access_key_id);
    wait_until("an object", || cluster.status()["store"]["objects"] == 1);
}

#[test]
fn a_private_authority_is_trusted_by_its_bundle_and_uploads_carry_a_checksum() {
    let sandbox = Sandbox::new();
    let (certs, bundle) = (sandbox.path("certs"), sandbox.path("certs/ca.crt"));
    let minio = Minio::start_with_tls(|host| {
        run(&mut tidelog(["certs", "--dir", &certs, &format!("s3={host}")])).success();
        ["tls.crt", "tls.key"].map(|name| format!("{certs}/s3/{name}"))
    });
    let (endpoint, mut variables) = (format!("https://{}", minio.address), minio.variables());
    variables.extend([("AWS_ENDPOINT_URL", endpoint.clone()), ("AWS_CA_BUNDLE", bundle)]);
    let s3 = |arguments: &str| {
        let mut command = Command::new(in_repository(".tools/venv/bin/aws"));
        command.env_clear().envs(variables.clone()).env("AWS_EC2_METADATA_DISABLED", "true");
        run(command.args(["--endpoint-url", &endpoint, "--region", "us-east-1", "s3api"]).args(arguments.split(' ')))
    };
    wait_until("a bucket", || s3("create-bucket --bucket locked --object-lock-enabled-for-bucket").status.success());
    let lock = "ObjectLockEnabled=Enabled,Rule={DefaultRetention={Mode=GOVERNANCE,Days=1}}";
    s3(&format!("put-object-lock-configuration --bucket locked --object-lock-configuration {lock}")).success();

    let doctor = |bundle: &str| {
        run(tidelog(["doctor", "--store", "s3://locked"]).envs(variables.clone()).env("AWS_CA_BUNDLE", bundle))
    };
    assert!(doctor("").text().contains("UnknownIssuer"));
    assert!(doctor(&sandbox.write("empty.pem", "")).text().contains("no certificate in PEM"));
    doctor(&sandbox.path("certs/ca.crt")).success();

    let _cluster = Cluster::plan_dev().with_store("s3://locked").with_variables(variables.clone()).started();
    let first = s3("list-objects-v2 --bucket locked --query Contents[0].Key --output text").success();
    let head = s3(&format!("head-object --bucket locked --checksum-mode ENABLED --key {}", first.text().trim()));
    let head: Value = serde_json::from_slice(&head.success().stdout).unwrap();
    assert!(head["ChecksumSHA256"].is_string() && head["ObjectLockMode"] == "GOVERNANCE", "{head}");
}
