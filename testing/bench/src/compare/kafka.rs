//! Three Kafka nodes, each a broker and a controller.

use std::net::TcpStream;

use tidelog_harness::{Process, Sandbox, run, wait_until};

use super::contender::COPIES;
use super::jvm::{self, KAFKA_JARS};

/// With Kafka's defaults in their place, it publishes half as fast here. Deleted topics leave the disk at once.
const SETTINGS: &str = "
process.roles=broker,controller
controller.listener.names=CONTROLLER
min.insync.replicas=2
socket.send.buffer.bytes=-1
socket.receive.buffer.bytes=-1
replica.socket.receive.buffer.bytes=-1
replica.fetch.max.bytes=8388608
num.network.threads=2
num.io.threads=2
group.share.partition.max.record.locks=4000
offsets.topic.num.partitions=1
transaction.state.log.num.partitions=1
add.partitions.to.txn.retry.backoff.ms=1
share.coordinator.state.topic.num.partitions=1
log.segment.delete.delay.ms=0
log.initial.task.delay.ms=0
";

/// Returns their addresses. If they `flush`, each copy of a write is on disk before it counts.
pub(super) fn start(sandbox: &Sandbox, flush: bool) -> (Vec<String>, Vec<Process>) {
    let [servers, controllers] = [(); 2].map(|()| (0..COPIES).map(|_| sandbox.address()).collect::<Vec<_>>());
    let voters: Vec<_> = controllers.iter().enumerate().map(|(id, address)| format!("{id}@{address}")).collect();
    let start = |id: usize| {
        let listeners = format!("PLAINTEXT://{},CONTROLLER://{}", servers[id], controllers[id]);
        let own = [
            format!("node.id={id}\nlog.dirs={}", sandbox.path(&format!("data-{id}"))),
            format!("listeners={listeners}\nadvertised.listeners={listeners}"),
            format!("controller.quorum.voters={}", voters.join(",")),
            if flush { "log.flush.interval.messages=1" } else { "" }.to_owned(),
        ];
        let file = sandbox.write(&format!("{id}.properties"), SETTINGS.to_owned() + &own.join("\n"));
        let format = ["format", "--cluster-id=dGlkZWxvZy1iZW5jaC0wMQ", "--config", &file];
        run(jvm::helper(&[KAFKA_JARS], "kafka.tools.StorageTool").args(format)).success();
        Process::start(jvm::command(&[KAFKA_JARS], "kafka.Kafka").arg(&file))
    };
    let nodes = (0..COPIES).map(start).collect();
    // A broker listens only once the controller lets it have partitions.
    servers.iter().for_each(|server| wait_until("Kafka to listen", || TcpStream::connect(server).is_ok()));
    (servers, nodes)
}
