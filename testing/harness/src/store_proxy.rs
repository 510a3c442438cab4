//! A proxy in front of MinIO, through which a test makes the store slow or unavailable.
//!
//! It reads the head of each request, and copies everything else blindly, which is cheap enough for a benchmark. That
//! works because S3 clients state the length of a body, and wait for one answer before they send the next request.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tidelog_stores::S3Access;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, copy_buf, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::background::Background;
use crate::minio::{access_at, variables_at};
use crate::{Minio, Variables};

const BUFFER_BYTES: usize = 256 << 10;
const MAX_HEAD_BYTES: u64 = 64 << 10;
const UNAVAILABLE: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

/// What a [`StoreProxy`] does to the requests that reach it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProxyMode {
    /// Passes them on.
    #[default]
    Pass,
    /// Answers each with 503.
    Unavailable,
    /// Passes each on after this long.
    Delay(Duration),
    /// Holds the parts of multipart uploads until the mode changes, and passes the rest on.
    HoldParts,
}

/// Dropping it closes its connections.
pub struct StoreProxy {
    /// Its `HOST:PORT`.
    pub address: String,
    shared: Arc<Shared>,
    _background: Background,
}

#[derive(Default)]
struct Shared {
    mode: watch::Sender<ProxyMode>,
    requests: AtomicU64,
    writes: AtomicU64,
    refused: AtomicU64,
    held_parts: AtomicU64,
}

impl StoreProxy {
    /// A proxy that passes everything on.
    pub fn start(minio: &Minio) -> Self {
        let (background, shared) = (Background::new(), Arc::<Shared>::default());
        let (host, _) = minio.address.rsplit_once(':').unwrap();
        #[expect(clippy::disallowed_methods, reason = "the harness is never simulated")]
        let listener = background.wait(TcpListener::bind((host, 0))).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        background.handle().spawn(shared.clone().serve(listener, minio.address.clone()));
        Self { address, shared, _background: background }
    }

    /// Applies to every request from now on, and to the parts that are held.
    pub fn set(&self, mode: ProxyMode) {
        self.shared.mode.send_replace(mode);
    }

    /// The way to MinIO through it, from this process.
    pub fn access(&self) -> S3Access {
        access_at(&self.address)
    }

    /// The `AWS_*` variables that lead a child process to MinIO through it.
    pub fn variables(&self) -> Variables {
        variables_at(&self.address)
    }

    /// How many requests have reached it.
    pub fn requests(&self) -> u64 {
        self.shared.requests.load(Ordering::Relaxed)
    }

    /// How many of those were neither GET nor HEAD.
    pub fn writes(&self) -> u64 {
        self.shared.writes.load(Ordering::Relaxed)
    }

    /// How many of them it has answered with 503.
    pub fn refused(&self) -> u64 {
        self.shared.refused.load(Ordering::Relaxed)
    }

    /// How many parts it has held, now or earlier.
    pub fn held_parts(&self) -> u64 {
        self.shared.held_parts.load(Ordering::Relaxed)
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, listener: TcpListener, server: String) {
        loop {
            let (client, _) = listener.accept().await.unwrap();
            // Whoever is still there learns of a broken connection by its closing.
            tokio::spawn(self.clone().relay(client, server.clone()));
        }
    }

    async fn relay(self: Arc<Self>, mut client: TcpStream, server: String) -> io::Result<()> {
        #[expect(clippy::disallowed_methods, reason = "the harness is never simulated")]
        let mut server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((requests, mut to_client), (answers, mut to_server)) = (client.split(), server.split());
        let mut requests = BufReader::with_capacity(BUFFER_BYTES, requests);
        let mut answers = BufReader::with_capacity(BUFFER_BYTES, answers);
        tokio::select! {
            closed = copy_buf(&mut answers, &mut to_client) => return closed.map(drop),
            refused = self.forward_until_refusal(&mut requests, &mut to_server) => refused?,
        }
        self.refused.fetch_add(1, Ordering::Relaxed);
        to_client.write_all(UNAVAILABLE).await
    }

    async fn forward_until_refusal(
        &self,
        requests: &mut (impl AsyncBufRead + Unpin),
        server: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        loop {
            let head = Head::read(requests).await?;
            let mut body = requests.take(head.body_bytes());
            self.requests.fetch_add(1, Ordering::Relaxed);
            self.writes
                .fetch_add((!head.0.starts_with("GET ") && !head.0.starts_with("HEAD ")).into(), Ordering::Relaxed);
            let mut mode = *self.mode.borrow();
            if mode == ProxyMode::HoldParts && head.is_part() {
                self.held_parts.fetch_add(1, Ordering::Relaxed);
                mode = *self.mode.subscribe().wait_for(|mode| *mode != ProxyMode::HoldParts).await.unwrap();
            }
            match mode {
                // Closing on a body that is unread would reset the connection, and the answer with it.
                ProxyMode::Unavailable => return copy_buf(&mut body, &mut sink()).await.map(drop),
                ProxyMode::Delay(delay) => tokio::time::sleep(delay).await,
                ProxyMode::Pass | ProxyMode::HoldParts => {}
            }
            server.write_all(head.0.as_bytes()).await?;
            copy_buf(&mut body, server).await?;
        }
    }
}

/// A request up to its body.
struct Head(String);

impl Head {
    async fn read(requests: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Self> {
        let (mut text, mut rest) = (String::new(), requests.take(MAX_HEAD_BYTES));
        while !text.ends_with("\r\n\r\n") {
            if rest.read_line(&mut text).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(Self(text))
    }

    fn header(&self, wanted: &str) -> Option<&str> {
        let mut headers = self.0.lines().filter_map(|line| line.split_once(':'));
        headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value.trim())
    }

    fn body_bytes(&self) -> u64 {
        assert_eq!(self.header("transfer-encoding"), None, "the proxy needs the length of a body");
        self.header("content-length").map_or(0, |length| length.parse().unwrap())
    }

    fn is_part(&self) -> bool {
        self.0.lines().next().is_some_and(|line| line.starts_with("PUT ") && line.contains("partNumber="))
    }
}
