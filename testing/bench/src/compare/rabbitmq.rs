//! Three RabbitMQ nodes with their default settings.
//!
//! Their ports are fixed, and stream replication listens on every address. The run's network namespace makes both safe.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tidelog_harness::{Process, Sandbox, run, tool};

use super::contender::COPIES;

/// Each node adds its number, from 0.
pub(super) const AMQP_PORTS: usize = 5672;
pub(super) const STREAM_PORTS: usize = 5552;
const CLUSTER_PORTS: usize = 25672;

/// Returns the nodes' addresses from `ports` on, once all three have joined. A queue made earlier gets fewer copies.
pub(super) fn start(sandbox: &Sandbox, ports: usize) -> (Vec<String>, Vec<Process>) {
    let cookie = sandbox.write(".erlang.cookie", "tidelog-bench");
    std::fs::set_permissions(cookie, Permissions::from_mode(0o400)).expect("the file was just written");
    let plugins = sandbox.write("plugins", if ports == STREAM_PORTS { "[rabbitmq_stream]." } else { "[]." });
    let start = |number: usize| {
        let mut command = command(sandbox, "rabbitmq-server");
        command.envs([
            ("RABBITMQ_NODENAME", name(number)),
            ("RABBITMQ_DIST_PORT", (CLUSTER_PORTS + number).to_string()),
            ("RABBITMQ_CONFIG_FILE", sandbox.write(&format!("{number}.conf"), settings(number))),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", plugins.clone()),
            ("RABBITMQ_MNESIA_BASE", sandbox.path(&format!("data-{number}"))),
            ("RABBITMQ_LOG_BASE", sandbox.path(&format!("logs-{number}"))),
            // The script then becomes the server, so a signal reaches that.
            ("RUNNING_UNDER_SYSTEMD", "true".to_owned()),
        ]);
        Process::start(&mut command)
    };
    let mut nodes: Vec<_> = (0..COPIES).map(start).collect();
    nodes.iter_mut().for_each(|node| drop(node.wait_for_stdout(" completed with ")));
    run(command(sandbox, "rabbitmqctl").args(["--node", &name(0), "await_online_nodes", &COPIES.to_string()]))
        .success();
    ((0..COPIES).map(|number| format!("127.0.0.1:{}", ports + number)).collect(), nodes)
}

/// One of RabbitMQ's programs, at home in the sandbox.
pub(super) fn command(sandbox: &Sandbox, program: &str) -> Command {
    let mut command = Command::new(tool(program));
    command.env("HOME", sandbox.path("")).env("LC_ALL", "C.UTF-8").current_dir(sandbox.path(""));
    command
}

fn name(number: usize) -> String {
    format!("rabbit-{number}@localhost")
}

fn settings(number: usize) -> String {
    let mut lines = vec![
        format!("listeners.tcp.1 = 127.0.0.1:{}", AMQP_PORTS + number),
        format!("stream.listeners.tcp.1 = 127.0.0.1:{}", STREAM_PORTS + number),
        "cluster_formation.peer_discovery_backend = classic_config".to_owned(),
    ];
    lines.extend((0..COPIES).map(|peer| format!("cluster_formation.classic_config.nodes.{peer} = {}", name(peer))));
    lines.join("\n") + "\n"
}
