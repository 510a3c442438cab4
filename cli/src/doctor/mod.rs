//! `tidelog doctor`: whether this machine's disk, the store and the other nodes are fit for a node to run on.

mod disk;
mod peers;
mod store;

use std::path::PathBuf;

use anyhow::ensure;
use clap::Args;
use serde::Serialize;
use serde_json::json;
use tidelog_env::Env;
use tidelog_stores::canonical_url;

use crate::credentials::Credentials;
use crate::exit::Usage;
use crate::output::{print, print_json};
use crate::server::{SecurityArgs, parse_address};

const EXAMPLES: &str = "\
Examples:
  tidelog doctor --data-dir /var/lib/tidelog --store s3://logs/production
  tidelog doctor --metadata metadata-1:7630,metadata-2:7630,metadata-3:7630
  tidelog doctor --server broker-1:7650 --json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct DoctorArgs {
    /// Time flushes on the disk of this directory, which may be in use or not exist yet
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Try each kind of request on this store, under its prefix `doctor/`
    #[arg(long, value_name = "URL", value_parser = canonical_url)]
    store: Option<String>,
    /// Reach these metadata nodes, their leader, and every node that it knows
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = parse_address)]
    metadata: Vec<String>,
    /// Reach these brokers and every node that they know, and ask for the cluster's health
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = parse_address)]
    server: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    credentials: Credentials,
    /// Reach nodes as the node whose certificates are in this folder, which --metadata needs in a secured cluster
    #[arg(long, value_name = "DIR")]
    tls_dir: Option<PathBuf>,
}

impl DoctorArgs {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        if self.data_dir.is_none() && self.store.is_none() && self.metadata.is_empty() && self.server.is_empty() {
            return Err(
                Usage("name something to check, with --data-dir, --store, --metadata or --server".into()).into()
            );
        }
        let (options, trust) = (self.credentials.options()?, self.credentials.trust()?);
        let network = match (self.tls_dir, trust) {
            (None, Some(trust)) => Env::real().with_client_tls(&trust),
            (tls_dir, _) => SecurityArgs { tls_dir, insecure: false }.env().await?,
        };
        // One after the other, so that none is part of another's timing.
        let (env, mut findings) = (Env::real(), Vec::new());
        if let Some(dir) = self.data_dir {
            findings.extend(disk::examine(&env, dir).await);
        }
        if let Some(url) = &self.store {
            findings.extend(store::examine(&env, url).await);
        }
        findings.extend(peers::examine(&network, &self.metadata, &self.server, options).await);

        let failed = findings.iter().filter(|finding| finding.status == Status::Failed);
        let failed: Vec<_> = failed.map(|finding| finding.check.as_str()).collect();
        let printed = match self.json {
            true => print_json(&json!({ "healthy": failed.is_empty(), "checks": findings })),
            false => print(describe(&findings)),
        };
        // A script that reads only the first line still needs the true exit status.
        ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
        printed
    }
}

/// The outcome of one check.
#[derive(Debug, Serialize)]
struct Finding {
    check: String,
    status: Status,
    detail: String,
    /// What to do about it, unless it is fine.
    fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// A node runs, and worse than it could.
    Warning,
    Failed,
}

impl Finding {
    fn ok(check: &str, detail: impl Into<String>) -> Self {
        Self { check: check.into(), status: Status::Ok, detail: detail.into(), fix: None }
    }

    fn warning(check: &str, detail: impl Into<String>, fix: &str) -> Self {
        Self { status: Status::Warning, fix: Some(fix.into()), ..Self::ok(check, detail) }
    }

    fn failed(check: &str, detail: impl Into<String>, fix: &str) -> Self {
        Self { status: Status::Failed, ..Self::warning(check, detail, fix) }
    }
}

fn describe(findings: &[Finding]) -> String {
    let width = findings.iter().map(|finding| finding.check.chars().count()).max().unwrap_or(0);
    let lines = findings.iter().map(|Finding { check, status, detail, fix }| {
        let status = match status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Failed => "FAILED",
        };
        let fix = fix.as_ref().map(|fix| format!("\n{:7}  {:width$}  fix: {fix}", "", "")).unwrap_or_default();
        format!("{status:7}  {check:width$}  {detail}{fix}")
    });
    lines.collect::<Vec<_>>().join("\n")
}
