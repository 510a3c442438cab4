//! Pulsar: ZooKeeper, three bookies that flush their journals, and one broker. More brokers would only idle.

use std::net::TcpStream;

use tidelog_harness::{Process, Sandbox, request, run, wait_until};

use super::contender::COPIES;
use super::jvm::{self, PULSAR_JARS};

/// The last five let deleted topics leave the disk soon.
const BOOKIE_SETTINGS: &str = "
allowLoopback=true
diskUsageThreshold=0.99
diskUsageWarnThreshold=0.98
ledgerStorageClass=org.apache.bookkeeper.bookie.storage.ldb.DbLedgerStorage
dbStorage_writeCacheMaxSizeMb=256
dbStorage_readAheadCacheMaxSizeMb=256
dbStorage_readAheadCacheBatchSize=1000
journalSyncData=true
journalFlushWhenQueueEmpty=true
gcWaitTime=1000
flushInterval=2000
logSizeLimit=134217728
journalMaxSizeMB=128
journalMaxBackups=0
";

const BROKER_SETTINGS: &str = "
clusterName=bench
managedLedgerDefaultEnsembleSize=3
managedLedgerDefaultWriteQuorum=3
managedLedgerDefaultAckQuorum=2
brokerDeduplicationEnabled=true
backlogQuotaCheckEnabled=false
maxUnackedMessagesPerConsumer=0
maxUnackedMessagesPerSubscription=0
loadBalancerEnabled=false
";

/// Returns the broker's address.
pub(super) fn start(sandbox: &Sandbox) -> (Vec<String>, Vec<Process>) {
    let (host, [zookeeper, broker]) = (sandbox.host(), [(); 2].map(|()| sandbox.address()));
    let port = |address: &str| address.rsplit_once(':').and_then(|it| it.1.parse::<u16>().ok()).expect("it has a port");
    let await_port = |address: &str| wait_until("a part of Pulsar to listen", || TcpStream::connect(address).is_ok());
    let (store, web) = (format!("zk:{zookeeper}"), format!("{host}:{}", port(&broker) + 1));

    let own =
        format!("dataDir={}\nclientPortAddress={host}\nclientPort={}", sandbox.path("zookeeper"), port(&zookeeper));
    let file = sandbox.write("zookeeper.conf", format!("{own}\nadmin.enableServer=false"));
    let mut nodes =
        vec![Process::start(jvm::helper(&[PULSAR_JARS], "org.apache.zookeeper.server.ZooKeeperServerMain").arg(file))];
    await_port(&zookeeper);
    let mut setup = jvm::helper(&[PULSAR_JARS], "org.apache.pulsar.PulsarClusterMetadataSetup");
    setup.args(["--cluster", "bench", "--metadata-store", &store, "--configuration-metadata-store", &store]);
    run(setup.args([
        "--web-service-url",
        &format!("http://{web}"),
        "--broker-service-url",
        &format!("pulsar://{broker}"),
    ]))
    .success();

    let bookies: Vec<_> = (0..COPIES).map(|_| sandbox.address()).collect();
    for (number, address) in bookies.iter().enumerate() {
        let [journal, ledgers] = ["journal", "ledgers"].map(|name| sandbox.path(&format!("{name}-{number}")));
        let own = format!(
            "bookiePort={}\nadvertisedAddress={host}\njournalDirectories={journal}\nledgerDirectories={ledgers}\n\
             metadataServiceUri=zk+hierarchical://{zookeeper}/ledgers",
            port(address)
        );
        let file = sandbox.write(&format!("bookie-{number}.conf"), BOOKIE_SETTINGS.to_owned() + &own);
        nodes.push(Process::start(
            jvm::command(&[PULSAR_JARS], "org.apache.bookkeeper.server.Main").args(["--conf", &file]),
        ));
    }
    bookies.iter().for_each(|address| await_port(address));

    let own = format!(
        "metadataStoreUrl={store}\nbindAddress={host}\nadvertisedAddress={host}\nbrokerServicePort={}\nwebServicePort={}",
        port(&broker),
        port(&web)
    );
    let file = sandbox.write("broker.conf", BROKER_SETTINGS.to_owned() + &own);
    nodes.push(Process::start(
        jvm::command(&[PULSAR_JARS], "org.apache.pulsar.PulsarBrokerStarter").args(["--broker-conf", &file]),
    ));
    let is_ready = || request(&web, "GET", "/admin/v2/brokers/ready", b"").is_ok_and(|reply| reply.status == 200);
    wait_until("Pulsar to be ready", is_ready);
    (vec![broker], nodes)
}
