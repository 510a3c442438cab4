//! A real MinIO, on a loopback address of its own and with its data in a sandbox.

#[cfg(feature = "containers")]
mod container;

use std::any::Any;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use tidelog_stores::{S3Access, Stores};

use crate::{Process, Sandbox, Store, request, tool, wait_until};

const ACCESS_KEY_ID: &str = "tidelog-test";
const SECRET_ACCESS_KEY: &str = "tidelog-test-secret";
const REGION: &str = "us-east-1";

/// The server's variables. It calls nobody, and given a region, it refuses requests that are signed for another.
const SETTINGS: [(&str, &str); 5] = [
    ("MINIO_ROOT_USER", ACCESS_KEY_ID),
    ("MINIO_ROOT_PASSWORD", SECRET_ACCESS_KEY),
    ("MINIO_SITE_REGION", REGION),
    ("MINIO_UPDATE", "off"),
    ("MINIO_BROWSER", "off"),
];

/// Environment variables, for `Command::envs`.
pub type Variables = Vec<(&'static str, String)>;

/// Dropping it kills the server and removes its data.
pub struct Minio {
    /// Its `HOST:PORT`.
    pub address: String,
    buckets: AtomicU32,
    _server: Box<dyn Any + Send + Sync>,
    /// Last, so that it outlives the server.
    _sandbox: Sandbox,
}

impl Minio {
    /// A ready server: in a container where Docker runs, and as a child process where it does not.
    pub fn start() -> Self {
        #[cfg(feature = "containers")]
        if container::docker_runs() {
            return Self::start_with(container::Container::start);
        }
        Self::start_process()
    }

    /// A ready server, as a child process.
    pub fn start_process() -> Self {
        Self::start_with(process)
    }

    /// A child process that speaks only TLS, and may not be ready yet. `certify` is given its host, and returns the paths of
    /// a chain and a key.
    pub fn start_with_tls(certify: impl FnOnce(&str) -> [String; 2]) -> Self {
        let sandbox = Sandbox::new();
        let (address, home) = (sandbox.address(), sandbox.path("minio"));
        std::fs::create_dir(&home).unwrap();
        for (path, name) in certify(crate::network::host(&address)).iter().zip(["public.crt", "private.key"]) {
            std::fs::copy(path, format!("{home}/{name}")).unwrap();
        }
        let server = process(&home, &["server", &format!("{home}/data"), "--address", &address, "--certs-dir", &home]);
        Self { address, buckets: AtomicU32::new(0), _server: Box::new(server), _sandbox: sandbox }
    }

    fn start_with<Server: Any + Send + Sync>(start: impl FnOnce(&str, &[&str]) -> Server) -> Self {
        let sandbox = Sandbox::new();
        let (address, home) = (sandbox.address(), sandbox.path("minio"));
        std::fs::create_dir(&home).unwrap();
        let server = start(&home, &["server", &format!("{home}/data"), "--address", &address]);
        wait_until("MinIO to be ready", || {
            request(&address, "GET", "/minio/health/cluster", b"").is_ok_and(|reply| reply.status == 200)
        });
        Self { address, buckets: AtomicU32::new(0), _server: Box::new(server), _sandbox: sandbox }
    }

    /// The way to it from this process, for [`Stores::with_access`].
    pub fn access(&self) -> S3Access {
        access_at(&self.address)
    }

    /// The `AWS_*` variables that lead a child process to it.
    pub fn variables(&self) -> Variables {
        variables_at(&self.address)
    }

    /// The URL of a prefix in a bucket that does not exist.
    pub fn fresh_url(&self) -> String {
        format!("s3://bucket-{}/tidelog", self.buckets.fetch_add(1, Ordering::Relaxed))
    }

    /// A prefix in a new bucket.
    pub fn store(&self) -> Store {
        Store::create(&Stores::creating().with_access(self.access()), &self.fresh_url())
    }
}

fn process(home: &str, arguments: &[&str]) -> Process {
    Process::start(Command::new(tool("minio")).args(arguments).env_clear().envs(SETTINGS).env("HOME", home))
}

pub(crate) fn access_at(address: &str) -> S3Access {
    S3Access {
        endpoint: format!("http://{address}"),
        region: REGION.into(),
        access_key_id: ACCESS_KEY_ID.into(),
        secret_access_key: SECRET_ACCESS_KEY.into(),
    }
}

/// Without the region, which is the default.
pub(crate) fn variables_at(address: &str) -> Variables {
    let S3Access { endpoint, access_key_id, secret_access_key, .. } = access_at(address);
    vec![
        ("AWS_ENDPOINT_URL", endpoint),
        ("AWS_ACCESS_KEY_ID", access_key_id),
        ("AWS_SECRET_ACCESS_KEY", secret_access_key),
    ]
}
