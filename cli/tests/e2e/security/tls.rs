//! A secured cluster of separate processes.

use std::path::Path;

use tidelog_client::Trust;
use tidelog_env::Env;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;
use tonic::Code;

use super::walk::{call, rpcs};
use super::{ADMIN, WRONG};
use crate::harness::{Cluster, Sandbox, run, run_with_input, tidelog, wait_until};
use crate::kafka::kcat;
use crate::steps::cli;

/// Makes or renews an authority in the folder `dir`, with the node `n`, and returns that node's folder.
fn certs(sandbox: &Sandbox, dir: &str) -> String {
    run(&mut tidelog(["certs", "--dir", &sandbox.path(dir), &format!("n={}", sandbox.host())])).success();
    sandbox.path(&format!("{dir}/n"))
}

pub(crate) fn secured(bookies: usize, brokers: usize) -> Cluster {
    let cluster = Cluster::plan(1, bookies, brokers);
    let (dir, token) = (certs(&cluster.sandbox, "certs"), cluster.sandbox.write("admin.token", ADMIN));
    let variables = vec![("TIDELOG_TLS_CA", format!("{dir}/ca.crt")), ("TIDELOG_TOKEN", ADMIN.to_owned())];
    let cluster =
        ["metadata", "bookie", "broker"].iter().fold(cluster, |all, role| all.with_flag(role, "--tls-dir", &dir));
    cluster.with_flag("broker", "--admin-token-file", &token).with_variables(variables).started()
}

fn trusting(dir: &str) -> Env {
    Env::real().with_client_tls(&Trust::file(format!("{dir}/ca.crt")).unwrap())
}

/// The whole answer to a request over HTTPS. `request` is a method and a path.
async fn https(env: &Env, address: &str, token: &str, request: &str, body: &str) -> std::io::Result<String> {
    let (mut connection, mut answer) = (env.network.connect(address).await?, String::new());
    let head =
        format!("host: x\r\nconnection: close\r\nauthorization: Bearer {token}\r\ncontent-length: {}", body.len());
    connection.write_all(format!("{request} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes()).await?;
    connection.read_to_string(&mut answer).await.map(|_| answer)
}

#[test]
fn every_door_works_over_tls_and_the_broker_that_forwards_checks_the_token() {
    let (cluster, runtime) = (secured(3, 2), Runtime::new().unwrap());
    let env = trusting(&cluster.sandbox.path("certs"));
    run(&mut cli(&cluster, "topic create orders")).success();
    run(&mut cli(&cluster, "subscription create orders mail")).success();
    let [shop, other] = ["shop --produce orders --consume orders", "other --admin other"]
        .map(|token| run(&mut cli(&cluster, &format!("token create {token}"))).success().text().trim().to_owned());
    // One of the two brokers forwards.
    for broker in &cluster.brokers {
        let post = |token, path| {
            let (request, body) =
                (format!("POST /v1/topics/orders/{path}"), if path == "messages" { r#"{"body": "rest"}"# } else { "" });
            runtime.block_on(https(&env, &broker.address, token, &request, body)).unwrap()
        };
        for path in ["messages", "subscriptions/mail/receive"] {
            assert!(post(&other, path).starts_with("HTTP/1.1 403"));
            assert!(post(&shop, path).starts_with("HTTP/1.1 20"));
        }
    }
    run_with_input(cli(&cluster, "produce orders").env("TIDELOG_TOKEN", &shop), b"grpc\n").success();

    let ca = cluster.sandbox.path("certs/ca.crt");
    let login = |token| {
        format!(
            "-X security.protocol=SASL_SSL -X ssl.ca.location={ca} -X sasl.mechanism=PLAIN -X sasl.username=x -X sasl.password={token}"
        )
    };
    run_with_input(
        &mut kcat(&cluster, &format!("{} -P -t orders -X enable.idempotence=true", login(&*shop))),
        b"kafka\n",
    )
    .success();
    let read = run(&mut kcat(&cluster, &format!("{} -q -e -X auto.offset.reset=earliest -G g orders", login(&shop))))
        .success();
    assert_eq!(read.text(), "rest\nrest\ngrpc\nkafka\n");
    run(&mut kcat(&cluster, &format!("{} -L -m 2", login(WRONG)))).failure(1, &["the token is unknown"]);

    assert!(cluster.broker().get("/healthz").text.contains("speaks TLS"));
    run(cli(&cluster, "topic list").env_remove("TIDELOG_TLS_CA")).failure(1, &["without TLS"]);
    let (metadata, dir) = (&cluster.metadata[0].address, cluster.sandbox.path("certs/n"));
    run(&mut cli(&cluster, &format!("doctor --metadata {metadata} --tls-dir {dir}"))).success();
    let status = run(&mut cli(&cluster, "cluster status")).success();
    assert_eq!(status.text().matches(env!("CARGO_PKG_VERSION")).count(), 6, "{}", status.text());
}

#[test]
fn no_client_reaches_a_bookie_or_a_metadata_node() {
    let (cluster, runtime) = (secured(1, 1), Runtime::new().unwrap());
    let (sandbox, own) = (&cluster.sandbox, cluster.sandbox.path("certs/n"));
    let as_node = |dir: &str| runtime.block_on(tidelog_node::tls::with_node_tls(&Env::real(), Path::new(dir))).unwrap();
    // It believes the cluster's authority, and the cluster does not believe its own.
    let stranger = certs(sandbox, "strangers");
    let authorities = [&stranger, &own].map(|dir| std::fs::read_to_string(format!("{dir}/ca.crt")).unwrap());
    sandbox.write("strangers/n/ca.crt", authorities.concat());
    let (client, stranger, node) = (trusting(&own), as_node(&stranger), as_node(&own));

    for (target, folder) in
        [(&cluster.bookies[0], "bookie/v1"), (&cluster.metadata[0], "metadata/v1"), (cluster.broker(), "queue/v1")]
    {
        let paths = rpcs(&[folder]);
        assert!(paths.len() >= 2);
        for path in paths {
            let refusal = |env| runtime.block_on(call(env, &target.address, ADMIN, &path, Vec::new())).err();
            assert_eq!(refusal(&client).unwrap().code(), Code::PermissionDenied, "{path}");
            assert_ne!(refusal(&node).map(|status| status.code()), Some(Code::PermissionDenied), "{path}");
            for outsider in [&stranger, &Env::real()] {
                let broken = runtime.block_on(call(outsider, &target.address, ADMIN, &path, Vec::new())).unwrap_err();
                assert!(std::error::Error::source(&broken).is_some(), "{path}: {broken:?}");
            }
        }
        assert!(runtime.block_on(https(&client, &target.address, "", "GET /readyz", "")).unwrap().ends_with("ready\n"));
    }
}

#[test]
fn certificates_and_their_authority_are_changed_without_a_restart() {
    let (cluster, runtime) = (secured(1, 1), Runtime::new().unwrap());
    let (sandbox, broker, dir) = (&cluster.sandbox, cluster.broker(), cluster.sandbox.path("certs/n"));
    let (old, next) = (trusting(&dir), certs(sandbox, "next"));
    let is_believed = |env: &Env, address| runtime.block_on(env.network.connect(address)).is_ok();
    run(&mut cli(&cluster, "topic create t --replicas 1")).success();

    std::fs::copy(format!("{next}/tls.key"), format!("{dir}/tls.key")).unwrap();
    broker.process().wait_for_stderr("going on with the old ones");
    assert!(is_believed(&old, &broker.address));
    for file in ["tls.crt", "ca.crt"] {
        std::fs::copy(format!("{next}/{file}"), format!("{dir}/{file}")).unwrap();
    }
    let new = trusting(&next);
    for port in cluster.nodes().map(|node| &node.address).chain([&broker.kafka]) {
        wait_until("the new certificate", || is_believed(&new, port) && !is_believed(&old, port));
    }
    cluster.bookies[0].kill();
    cluster.bookies[0].restart();
    run_with_input(&mut cli(&cluster, "produce t"), b"renewed\n").success();
    let metrics = runtime.block_on(https(&new, &broker.address, ADMIN, "GET /metrics", "")).unwrap();
    assert!(metrics.contains("\ntidelog_certificate_expiry_timestamp_seconds "));
}

#[test]
fn files_that_cannot_work_are_named_at_the_start() {
    let sandbox = Sandbox::new();
    let (good, other) = (certs(&sandbox, "good"), certs(&sandbox, "other"));
    let read = |dir: &str, file| std::fs::read(format!("{dir}/{file}")).unwrap();
    let cases = [
        ("tls.key", read(&other, "tls.key"), "does not fit its certificate"),
        ("tls.key", read(&good, "tls.crt"), "no private key"),
        ("ca.crt", read(&other, "ca.crt"), "signed by ca.crt"),
        ("tls.crt", vec![0xff; 100], "no certificate"),
        ("public.crt", read(&good, "tls.crt"), "public.key: cannot read it"),
    ];
    for (number, (file, content, cause)) in cases.into_iter().enumerate() {
        let dir = certs(&sandbox, &number.to_string());
        for file in ["ca.crt", "tls.crt", "tls.key"] {
            std::fs::write(format!("{dir}/{file}"), read(&good, file)).unwrap();
        }
        std::fs::write(format!("{dir}/{file}"), content).unwrap();
        run(&mut tidelog(["broker", "--metadata", "127.0.0.1:1", "--tls-dir", &dir])).failure(2, &[cause]);
    }
    run(&mut tidelog(["certs", "--dir", &sandbox.path("good"), "../up"])).failure(2, &["not a valid node name"]);
    run(&mut tidelog(["certs", "--dir", &sandbox.path("good"), "n=host:7650"])).failure(2, &["leave any port out"]);
    sandbox.write("good/ca.key", read(&other, "tls.key"));
    run(&mut tidelog(["certs", "--dir", &sandbox.path("good"), "n"])).failure(1, &["is not the certificate of"]);
}
