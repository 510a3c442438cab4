//! A real Kafka.

use std::net::TcpStream;
use std::process::Command;

use crate::harness::{Process, Sandbox, in_repository, wait_for};

/// One broker with these settings, and the address at which it listens.
pub(super) fn start(sandbox: &Sandbox, settings: impl FnOnce([&str; 2]) -> Vec<String>) -> (Process, String) {
    let [address, controller] = [(); 2].map(|()| sandbox.address());
    let ports = [&address, &controller].map(|address| address.rsplit_once(':').unwrap().1);
    let mut command = Command::new(in_repository("testing/kafka/broker"));
    command.arg(sandbox.path("kafka")).arg(sandbox.host()).args(ports).args(settings([&address, &controller]));
    let mut kafka = Process::start(&mut command);
    wait_for("Kafka to listen", || {
        assert!(kafka.is_running(), "{}", kafka.stderr());
        TcpStream::connect(&address).ok()
    });
    (kafka, address)
}
