//! ElasticMQ: one process, which keeps its messages in memory.

use std::net::TcpStream;

use tidelog_harness::{Process, Sandbox, wait_until};

use super::jvm::{self, ELASTICMQ_JARS};

/// Returns its address. By default it would listen on every interface, and make a debug event of each step.
pub(super) fn start(sandbox: &Sandbox) -> (Vec<String>, Vec<Process>) {
    let server = sandbox.address();
    let (host, port) = server.split_once(':').expect("an address has a port");
    let settings = [
        "include classpath(\"application.conf\")".to_owned(),
        format!("rest-sqs {{ bind-hostname = \"{host}\", bind-port = {port} }}"),
        "generate-node-address = true".to_owned(),
        "pekko.loglevel = ERROR".to_owned(),
    ];
    let file = sandbox.write("elasticmq.conf", settings.join("\n"));
    let mut command = jvm::command(&[ELASTICMQ_JARS], "org.elasticmq.server.Main");
    let node = Process::start(command.env("JDK_JAVA_OPTIONS", format!("\"-Dconfig.file={file}\"")));
    wait_until("ElasticMQ to listen", || TcpStream::connect(&server).is_ok());
    (vec![server], vec![node])
}
