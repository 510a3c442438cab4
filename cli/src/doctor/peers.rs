//! Whether this machine reaches the nodes that it is told of, and those that the cluster knows by their advertised
//! addresses.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::Duration;

use futures::future::join_all;
use tidelog_client::{Client, ClientOptions};
use tidelog_env::Env;
use tidelog_metadata::{MetadataClient, NodeRole};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::Finding;

const DEADLINE: Duration = Duration::from_secs(5);

/// More than any answer of `/readyz`.
const MAX_ANSWER_BYTES: u64 = 4096;

/// The role at each address.
type Peers = BTreeMap<String, &'static str>;

pub(super) async fn examine(
    env: &Env,
    metadata: &[String],
    brokers: &[String],
    options: ClientOptions,
) -> Vec<Finding> {
    let mut peers = Peers::new();
    peers.extend(metadata.iter().map(|address| (address.clone(), "metadata")));
    peers.extend(brokers.iter().map(|address| (address.clone(), "broker")));
    let mut findings = Vec::new();
    if !metadata.is_empty() {
        findings.push(ask_leader(env, metadata, &mut peers).await);
    }
    if !brokers.is_empty() {
        findings.push(ask_broker(brokers, options, &mut peers).await);
    }
    findings.extend(join_all(peers.iter().map(|(address, role)| reach(env, role, address))).await);
    findings
}

async fn ask_leader(env: &Env, addresses: &[String], peers: &mut Peers) -> Finding {
    const CHECK: &str = "metadata leader";
    let asking = async {
        let client = MetadataClient::connect(env, addresses).await.ok()?;
        Some((client.sync().await.ok()?, client.status().await.ok()?))
    };
    let Ok(Some((catalog, status))) = timeout(DEADLINE, asking).await else {
        let fix = "start a majority of the metadata nodes, each with the same --peers, or correct --metadata";
        return Finding::failed(CHECK, format!("none answered within {DEADLINE:?}"), fix);
    };
    peers.extend(status.members.iter().map(|member| (member.address.clone(), "metadata")));
    for (role, name) in [(NodeRole::Bookie, "bookie"), (NodeRole::Broker, "broker")] {
        peers.extend(catalog.nodes(role).filter(|node| !node.lost).map(|node| (node.address.clone(), name)));
    }
    let silent: Vec<_> = status.members.iter().filter(|member| !member.up).map(|member| &*member.address).collect();
    if silent.is_empty() {
        Finding::ok(CHECK, format!("it hears from {0} of {0} members", status.members.len()))
    } else {
        let fix = "start each, open the way to it from the leader, or run `tidelog cluster replace-metadata`";
        Finding::failed(CHECK, format!("it does not hear from {}", silent.join(", ")), fix)
    }
}

async fn ask_broker(addresses: &[String], options: ClientOptions, peers: &mut Peers) -> Finding {
    const CHECK: &str = "cluster health";
    let cluster = match async { Client::connect_with(addresses, options).await?.cluster().await }.await {
        Ok(cluster) => cluster,
        Err(error) => return Finding::failed(CHECK, error.to_string(), "start a broker, or correct --server"),
    };
    let kept = cluster.nodes.iter().filter(|node| node.state != "lost");
    peers.extend(kept.map(|node| (node.address.clone(), node.role().name())));
    if cluster.problems.is_empty() {
        Finding::ok(CHECK, format!("cluster {} reports no problem", cluster.id))
    } else {
        Finding::failed(
            CHECK,
            cluster.problems.join("; "),
            "see to the nodes that `tidelog cluster status` does not show as up",
        )
    }
}

async fn reach(env: &Env, role: &str, address: &str) -> Finding {
    let (check, started) = (format!("{role} {address}"), Instant::now());
    let answer =
        timeout(DEADLINE, ask_readiness(env, address)).await.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()));
    let (detail, fix) = match answer {
        Ok(answer) if answer.starts_with(b"HTTP/1.1 200") => {
            return Finding::ok(&check, format!("ready, and answered in {:.1?}", started.elapsed()));
        }
        Ok(answer) if answer.starts_with(b"HTTP/1.1 503") => {
            ("it runs, and is not ready".to_owned(), "its log says what it waits for, which is usually metadata")
        }
        Ok(answer) if answer.ends_with(b"https://\n") => ("it speaks TLS".to_owned(), "give --tls-dir or --tls-ca"),
        Ok(_) => ("what listens there is no Tidelog node".to_owned(), "correct the address"),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            ("nothing listens there".to_owned(), "start the node, or correct its --listen and --advertise")
        }
        Err(error) if error.kind() == ErrorKind::TimedOut => (
            format!("no answer within {DEADLINE:?}"),
            "open the port in the firewalls on the way, and check that the node is not frozen",
        ),
        Err(error) => (error.to_string(), "check that this machine can resolve the name and has a route to it"),
    };
    Finding::failed(&check, detail, fix)
}

async fn ask_readiness(env: &Env, address: &str) -> io::Result<Vec<u8>> {
    let mut connection = env.network.connect(address).await?;
    connection
        .write_all(format!("GET /readyz HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n\r\n").as_bytes())
        .await?;
    let mut answer = Vec::new();
    connection.take(MAX_ANSWER_BYTES).read_to_end(&mut answer).await?;
    Ok(answer)
}
