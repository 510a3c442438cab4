//! One server process that can be killed, frozen, wiped and started again on the same address.

use std::cell::{RefCell, RefMut};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use rustix::process::Signal;

use crate::command::node_command;
use crate::{Output, Process, Reply, Sandbox, Variables, request, setup, wait_until};

/// Dropping it kills its process.
pub struct Node {
    /// Its `HOST:PORT`.
    pub address: String,
    /// Where a broker serves Kafka clients: on the port after that.
    pub kafka: String,
    /// A broker has none.
    pub data_dir: String,
    pub(crate) binary: RefCell<PathBuf>,
    arguments: Vec<String>,
    variables: Variables,
    /// The file of its network namespace, if it has one of its own.
    pub(crate) namespace: Option<String>,
    /// Every process that the node has been, the latest last, so that a failing test prints all their logs.
    lives: RefCell<Vec<Process>>,
}

impl Node {
    /// A node that runs `tidelog ROLE FLAGS...` on `address` once it is started.
    pub fn new(sandbox: &Sandbox, role: &str, address: String, flags: &[&str]) -> Self {
        let data_dir = sandbox.path(&format!("{role}-{}", address.replace(':', "-")));
        // With `--exit-with-stdin` it ends even if the tests themselves are killed.
        let mut arguments = vec![role, "--listen", &address, "--exit-with-stdin"];
        if role != "broker" {
            arguments.extend(["--data-dir", &data_dir]);
        }
        let (host, port) = address.rsplit_once(':').unwrap();
        let kafka = format!("{host}:{}", port.parse::<u16>().unwrap() + 1);
        if ["broker", "dev"].contains(&role) {
            arguments.extend(["--kafka-listen", &kafka]);
        }
        if let ("bookie" | "broker", Some(threads)) = (role, setup().threads) {
            arguments.extend(["--threads", threads]);
        }
        let arguments = arguments.iter().chain(flags).map(ToString::to_string).collect();
        let (binary, lives) = (setup().binary.clone().into(), RefCell::default());
        Self { address, kafka, data_dir, binary, arguments, variables: Vec::new(), namespace: None, lives }
    }

    /// Such as `bookie` or `dev`.
    pub fn role(&self) -> &str {
        &self.arguments[0]
    }

    /// Gives it a flag from its next start on, in the place of any value that the flag had.
    pub fn set_flag(&mut self, flag: &str, value: &str) {
        match self.arguments.iter().position(|argument| argument == flag) {
            Some(position) => value.clone_into(&mut self.arguments[position + 1]),
            None => self.arguments.extend([flag.to_owned(), value.to_owned()]),
        }
    }

    fn has_flag(&self, flag: &str) -> bool {
        self.arguments.iter().any(|argument| argument == flag)
    }

    /// Gives it environment variables from its next start on, in the place of any values that they had.
    pub fn set_variables(&mut self, variables: &[(&'static str, String)]) {
        self.variables.extend_from_slice(variables);
    }

    /// Has it run another build from its next start on.
    pub fn set_binary(&self, binary: &Path) {
        self.binary.replace(binary.to_owned());
    }

    /// Its latest process.
    #[track_caller]
    pub fn process(&self) -> RefMut<'_, Process> {
        RefMut::map(self.lives.borrow_mut(), |lives| lives.last_mut().expect("the node was never started"))
    }

    /// Also true while it is frozen.
    pub fn is_running(&self) -> bool {
        self.lives.borrow_mut().last_mut().is_some_and(Process::is_running)
    }

    /// Starts it, without waiting.
    #[track_caller]
    pub fn start(&self) {
        assert!(!self.is_running(), "{} is running already", self.address);
        let mut command = node_command(&self.binary.borrow(), self.namespace.as_deref(), &self.arguments);
        command.envs(self.variables.clone());
        match &setup().logs {
            Some(logs) => {
                let log = logs.join(format!("{}-{}.log", self.role(), self.address));
                self.lives.replace(vec![Process::start_logging(&mut command, &log)]);
            }
            None => self.lives.borrow_mut().push(Process::start(&mut command)),
        }
    }

    /// Waits until `path` answers 200.
    #[track_caller]
    pub fn wait_for_ok(&self, path: &str) {
        wait_until(&format!("{path} of {}", self.address), || {
            assert!(self.is_running(), "{} has ended", self.address);
            request(&self.address, "GET", path, b"").is_ok_and(|reply| reply.status == 200)
        });
    }

    /// Waits until it serves.
    #[track_caller]
    pub fn wait_ready(&self) {
        match self.has_flag("--tls-dir") {
            true => drop(self.process().wait_for_stdout(" is ready on ")),
            false => self.wait_for_ok("/readyz"),
        }
    }

    /// Starts it and waits until it is ready.
    #[track_caller]
    pub fn restart(&self) {
        self.start();
        self.wait_ready();
    }

    /// kill -9.
    #[track_caller]
    pub fn kill(&self) {
        self.end(Signal::KILL);
    }

    /// SIGTERM, which must end it with status 0.
    #[track_caller]
    pub fn stop(&self) -> Output {
        self.end(Signal::TERM).success()
    }

    #[track_caller]
    fn end(&self, signal: Signal) -> Output {
        let mut process = self.process();
        process.signal(signal);
        process.wait()
    }

    /// SIGSTOP.
    #[track_caller]
    pub fn freeze(&self) {
        self.process().signal(Signal::STOP);
    }

    /// SIGCONT.
    #[track_caller]
    pub fn thaw(&self) {
        self.process().signal(Signal::CONT);
    }

    /// Removes the data directory of a node that is not running.
    #[track_caller]
    pub fn wipe(&self) {
        assert!(!self.is_running(), "{} is still running", self.address);
        std::fs::remove_dir_all(&self.data_dir).unwrap();
    }

    /// Sends a request that must be answered.
    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> Reply {
        match request(&self.address, method, path, body.as_ref()) {
            Ok(reply) => reply,
            Err(error) => panic!("{method} {path} on {} got no answer: {error}", self.address),
        }
    }

    /// Sends a GET that must be answered.
    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, "")
    }

    /// `body` is text or a JSON value.
    #[track_caller]
    pub fn post(&self, path: &str, body: impl Display) -> Reply {
        self.send("POST", path, body.to_string())
    }

    /// `body` is text or a JSON value.
    #[track_caller]
    pub fn put(&self, path: &str, body: impl Display) -> Reply {
        self.send("PUT", path, body.to_string())
    }
}

impl Node {
    /// A program that runs where this node does.
    pub fn beside(&self, program: &Path, arguments: &[&str]) -> std::process::Command {
        node_command(program, self.namespace.as_deref(), &Vec::from_iter(arguments.iter().map(ToString::to_string)))
    }
}

impl Display for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.role(), self.address)
    }
}
