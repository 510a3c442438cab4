//! Three NATS servers with JetStream, and otherwise their default settings.

use std::process::Command;

use tidelog_harness::{Process, Sandbox, request, tool, wait_until};

use super::contender::COPIES;

/// Returns their addresses, once each knows the leader and has caught up with it.
pub(super) fn start(sandbox: &Sandbox) -> (Vec<String>, Vec<Process>) {
    let [servers, routes, monitors] = [(); 3].map(|()| (0..COPIES).map(|_| sandbox.address()).collect::<Vec<_>>());
    let all_routes: Vec<_> = routes.iter().map(|route| format!("nats://{route}")).collect();
    let start = |number: usize| {
        // `tidelog-load` tells the leader's address from its name, which may not have dots.
        let settings = serde_json::json!({
            "server_name": servers[number].replace('.', "-"),
            "listen": servers[number],
            "http": monitors[number],
            "jetstream": { "store_dir": sandbox.path(&format!("data-{number}")) },
            "cluster": { "name": "bench", "listen": routes[number], "routes": all_routes },
        });
        let file = sandbox.write(&format!("{number}.conf"), format!("{settings:#}"));
        Process::start(Command::new(tool("nats-server")).args(["--config", &file]))
    };
    let nodes = (0..COPIES).map(start).collect();
    for monitor in &monitors {
        let is_ready = || request(monitor, "GET", "/healthz", b"").is_ok_and(|reply| reply.status == 200);
        wait_until("JetStream to be ready", is_ready);
    }
    (servers, nodes)
}
