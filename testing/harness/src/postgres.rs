//! A real PostgreSQL server that can be killed and started again, and sessions with it.

use std::cell::RefCell;
use std::process::Command;

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::background::Background;
use crate::{PATIENCE, Process, Sandbox, run, setup, tool, wait_until};

/// Dropping it ends the server and removes its data.
pub struct Postgres {
    /// Its `HOST:PORT`. The user `postgres` needs no password there.
    pub address: String,
    process: RefCell<Option<Process>>,
    /// Its data is in the folder `data`.
    pub sandbox: Sandbox,
}

impl Postgres {
    /// A new server with `wal_level = logical`, ready.
    pub fn start() -> Self {
        let postgres = Self::plan();
        postgres.configure("wal_level = logical");
        postgres.restart();
        postgres
    }

    /// A new server with the default settings, not started.
    pub fn plan() -> Self {
        let sandbox = Sandbox::new();
        let flags = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"];
        run(unprivileged("initdb").args(flags).arg(sandbox.path("data"))).success();
        let postgres = Self { address: sandbox.address(), process: None.into(), sandbox };
        let (host, port) = postgres.address.split_once(':').unwrap();
        postgres.configure(&format!("listen_addresses = '{host}'\nport = {port}\nunix_socket_directories = ''"));
        // Files in its own folder, so that a killed server leaves nothing elsewhere.
        postgres.configure("dynamic_shared_memory_type = mmap");
        postgres
    }

    /// Adds lines to `postgresql.conf`, for its next start.
    pub fn configure(&self, lines: &str) {
        let earlier = std::fs::read_to_string(self.sandbox.path("data/postgresql.conf")).unwrap();
        self.sandbox.write("data/postgresql.conf", format!("{earlier}{lines}\n"));
    }

    /// The URL of the database `postgres`, for the user `postgres`.
    pub fn url(&self) -> String {
        format!("postgres://postgres@{}/postgres", self.address)
    }

    /// Starts it, and waits until it has recovered and serves.
    #[track_caller]
    pub fn restart(&self) {
        let start = || {
            let mut command = unprivileged("postgres");
            command.args(["-D", &self.sandbox.path("data")]);
            match &setup().logs {
                Some(logs) => Process::start_logging(&mut command, &logs.join("postgres.log")),
                None => Process::start(&mut command),
            }
        };
        let mut process = start();
        wait_until("PostgreSQL to serve", || {
            // It refuses to start until the last process of its previous life has ended.
            if !process.is_running() {
                assert!(process.stderr().contains("still in use"), "PostgreSQL has ended");
                process = start();
            }
            Sql::try_connect(&self.url()).is_ok()
        });
        assert!(self.process.replace(Some(process)).is_none(), "PostgreSQL was running already");
    }

    /// kill -9 of all its processes.
    #[track_caller]
    pub fn kill(&self) {
        let mut process = self.process.take().expect("PostgreSQL is not running");
        // Stopped, it starts no more children and reaps none, so their ids stay theirs.
        process.signal(Signal::STOP);
        let stat = format!("/proc/{}/stat", process.id());
        wait_until("PostgreSQL to stand still", || std::fs::read_to_string(&stat).unwrap().contains(") T "));
        children(process.id()).for_each(|child| kill_process(child, Signal::KILL).unwrap());
        process.signal(Signal::KILL);
        process.wait();
    }

    /// A session in the database `postgres`.
    #[track_caller]
    pub fn connect(&self) -> Sql {
        Sql::connect(&self.url())
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // An immediate shutdown, which unlike kill -9 takes its children and its shared memory with it.
        if let Some(process) = self.process.get_mut()
            && process.is_running()
        {
            process.signal(Signal::QUIT);
            process.wait();
        }
    }
}

/// PostgreSQL refuses to run as root. In a user namespace root goes by another id, and still owns its files.
fn unprivileged(program: &str) -> Command {
    if !geteuid().is_root() {
        return Command::new(tool(program));
    }
    let mut command = Command::new("unshare");
    command.args(["--map-user=nobody", "--map-group=65534"]).arg(tool(program));
    command
}

fn children(parent: u32) -> impl Iterator<Item = Pid> {
    std::fs::read_dir("/proc").unwrap().filter_map(move |entry| {
        let entry = entry.ok()?;
        let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
        Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)
            .filter(|_| status.contains(&format!("\nPPid:\t{parent}\n")))
    })
}

/// A session with PostgreSQL.
pub struct Sql {
    client: Client,
    background: Background,
}

impl Sql {
    /// Connects without TLS.
    #[track_caller]
    pub fn connect(url: &str) -> Self {
        Self::try_connect(url).unwrap()
    }

    fn try_connect(url: &str) -> Result<Self, tokio_postgres::Error> {
        let background = Background::new();
        let (client, connection) = background.wait(tokio_postgres::connect(url, NoTls))?;
        background.handle().spawn(connection);
        Ok(Self { client, background })
    }

    /// Runs statements that must succeed. Returns their rows as text, with `|` between the columns.
    #[track_caller]
    pub fn run(&self, sql: &str) -> Vec<String> {
        let answer =
            self.background.wait(async { tokio::time::timeout(PATIENCE, self.client.simple_query(sql)).await });
        let messages = answer.unwrap().unwrap_or_else(|error| panic!("{sql}: {error:?}"));
        let text = |message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|column| row.get(column).unwrap_or("NULL")).collect::<Vec<_>>().join("|"))
            }
            _ => None,
        };
        messages.into_iter().filter_map(text).collect()
    }

    /// The only row of a query.
    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        let [row] = self.run(sql).try_into().unwrap();
        row
    }

    /// Waits until a condition in SQL is true.
    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        wait_until(condition, || self.value(&format!("SELECT {condition}")) == "t");
    }
}
