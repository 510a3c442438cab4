//! The JVMs of Kafka, Pulsar, ElasticMQ and their clients.

use std::process::Command;

use tidelog_harness::in_repository;

pub(super) const ELASTICMQ_JARS: &str = ".tools/kafka/elasticmq/*";
pub(super) const KAFKA_JARS: &str = ".tools/kafka/lib/*";
pub(super) const PULSAR_JARS: &str = ".tools/kafka/pulsar/*";

pub(super) fn java() -> Command {
    Command::new(in_repository(".tools/jdk/bin/java"))
}

/// Runs `main` on a heap of 1 GiB that is touched in advance, so that no run pays for it. It logs only errors.
pub(super) fn command(class_path: &[&str], main: &str) -> Command {
    let mut command = with_class_path(class_path);
    command.args(["-Xms1g", "-Xmx1g", "-XX:+AlwaysPreTouch", main]);
    command
}

/// The same for a program that carries no messages.
pub(super) fn helper(class_path: &[&str], main: &str) -> Command {
    let mut command = with_class_path(class_path);
    command.args(["-Xmx256m", "-XX:TieredStopAtLevel=1", main]);
    command
}

fn with_class_path(class_path: &[&str]) -> Command {
    let class_path =
        std::env::join_paths(class_path.iter().map(|part| in_repository(part))).expect("no part has a colon");
    let mut command = java();
    command.args(["-XX:-UsePerfData", "-XX:MaxDirectMemorySize=2g", "-Djava.net.preferIPv4Stack=true"]);
    command.args(["-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-Dlog4j2.level=error"]);
    // Netty and BookKeeper reach into these, and fall back on slower ways if they may not.
    command.args(["--enable-native-access=ALL-UNNAMED", "--sun-misc-unsafe-memory-access=allow"]);
    command.arg("-Dio.netty.tryReflectionSetAccessible=true");
    for package in ["java.io", "java.lang", "java.nio", "java.util.zip", "jdk.internal.misc", "sun.net", "sun.nio.ch"] {
        command.arg(format!("--add-opens=java.base/{package}=ALL-UNNAMED"));
    }
    command.arg("--class-path").arg(class_path);
    command
}
