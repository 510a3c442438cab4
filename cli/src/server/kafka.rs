//! The flags that give a broker a port for Kafka clients.

use std::net::SocketAddr;

use clap::Args;
use tidelog_broker::KafkaPort;
use tidelog_env::Env;

use super::address::{listen_as, parse_address, parse_reachable, split_address, with_real_port};
use super::security::SecurityArgs;
use crate::exit::{Usage, note};

const FLAG: &str = "--kafka-listen";

/// Where `tidelog dev` serves Kafka clients unless told otherwise.
const DEV_LISTEN: &str = "127.0.0.1:9092";

#[derive(Clone)]
enum Listen {
    Off,
    On(String),
}

#[derive(Args, Default)]
pub(crate) struct KafkaArgs {
    /// The address to serve Kafka clients on [default: 127.0.0.1:9092 for dev, and otherwise off]
    #[arg(long, value_name = "HOST:PORT|off", value_parser = parse_listen)]
    kafka_listen: Option<Listen>,
    /// The address where Kafka clients reach this broker [default: --kafka-listen]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_reachable)]
    kafka_advertise: Option<String>,
}

impl KafkaArgs {
    /// The address to listen on and the one to advertise, as far as they are given.
    pub(crate) fn given(&self) -> Result<Option<(&str, Option<&str>)>, Usage> {
        match (&self.kafka_listen, self.kafka_advertise.as_deref()) {
            (Some(Listen::On(address)), advertise) => Ok(Some((address, advertise))),
            (None, Some(_)) => Err(Usage(format!("--kafka-advertise needs {FLAG} HOST:PORT"))),
            (Some(Listen::Off), _) | (None, None) => Ok(None),
        }
    }

    /// Binds the port, if there is to be one, for a broker that other clients reach at `client_address`.
    pub(super) async fn bind(
        &self,
        env: &Env,
        security: &SecurityArgs,
        client_address: &str,
    ) -> anyhow::Result<Option<KafkaPort>> {
        let Some((address, _)) = self.given()? else { return Ok(None) };
        let port = self.bind_to(env, address, client_address).await?;
        security.check(port.listener.address())?;
        Ok(Some(port))
    }

    /// The same for `tidelog dev`. A port that nobody has asked for is no reason not to start.
    pub(super) async fn bind_for_dev(
        &self,
        env: &Env,
        security: &SecurityArgs,
        client_address: &str,
    ) -> anyhow::Result<Option<KafkaPort>> {
        if self.kafka_listen.is_some() {
            return self.bind(env, security, client_address).await;
        }
        let bound = self.bind_to(env, DEV_LISTEN, client_address).await;
        Ok(bound.inspect_err(|error| note(format_args!("warning: Kafka clients are not served: {error}"))).ok())
    }

    async fn bind_to(&self, env: &Env, address: &str, client_address: &str) -> anyhow::Result<KafkaPort> {
        let listener = listen_as(env, address, FLAG).await?;
        let advertise = advertised(self.kafka_advertise.as_deref(), address, listener.address(), client_address);
        Ok(KafkaPort { listener, advertise })
    }
}

/// A wildcard stands for the host that the broker's other clients are told.
fn advertised(advertise: Option<&str>, listen: &str, bound: SocketAddr, client_address: &str) -> String {
    match advertise {
        None if bound.ip().is_unspecified() => format!("{}:{}", split_address(client_address).0, bound.port()),
        _ => with_real_port(advertise.unwrap_or(listen), bound),
    }
}

fn parse_listen(text: &str) -> Result<Listen, &'static str> {
    match text.trim() {
        "off" => Ok(Listen::Off),
        address => {
            parse_address(address).map(Listen::On).map_err(|_| "expected HOST:PORT, such as 127.0.0.1:9092, or off")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kafka_clients_are_never_told_a_wildcard_or_port_zero() {
        let told =
            |advertise, listen, bound: &str| advertised(advertise, listen, bound.parse().unwrap(), "node-1:7650");
        assert_eq!(told(None, "0.0.0.0:0", "0.0.0.0:4000"), "node-1:4000");
        assert_eq!(told(None, "localhost:0", "127.0.0.1:4000"), "localhost:4000");
        assert_eq!(told(Some("gateway:9093"), "0.0.0.0:9092", "0.0.0.0:9092"), "gateway:9093");
    }
}
