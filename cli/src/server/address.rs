//! The address that a node listens on, and those that it tells others to use.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::anyhow;
use tidelog_env::Env;
use tidelog_env::network::Listener;
use tidelog_env::rpc::check_address;

use crate::exit::Usage;

/// Reads `HOST:PORT`.
pub(crate) fn parse_address(text: &str) -> Result<String, String> {
    let address = text.trim();
    check_address(address).map_err(|_| "expected HOST:PORT, such as 127.0.0.1:7650")?;
    Ok(address.to_owned())
}

/// Reads a `HOST:PORT` that others are to connect to.
pub(super) fn parse_reachable(text: &str) -> Result<String, String> {
    let address = parse_address(text)?;
    if address.parse::<SocketAddr>().is_ok_and(|parsed| parsed.ip().is_unspecified()) {
        return Err("nobody can connect to a wildcard address; give a host name or the address of one interface".into());
    }
    Ok(address)
}

/// The host and the port of an address that [`parse_address`] has accepted.
pub(crate) fn split_address(address: &str) -> (&str, u16) {
    let split = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    split.expect("the address has been checked")
}

/// Binds `address`, or says what to do about it.
pub(crate) async fn listen(env: &Env, address: &str) -> anyhow::Result<Box<dyn Listener>> {
    listen_as(env, address, "--listen").await
}

/// The same, for the address that `flag` sets.
pub(crate) async fn listen_as(env: &Env, address: &str, flag: &str) -> anyhow::Result<Box<dyn Listener>> {
    env.network.listen(address).await.map_err(|error| {
        let problem = match error.kind() {
            io::ErrorKind::AddrInUse => format!("the port is in use; stop what uses it, or choose another with {flag}"),
            io::ErrorKind::AddrNotAvailable => format!("this machine has no such address; choose another with {flag}"),
            io::ErrorKind::PermissionDenied => format!("permission denied; choose a port above 1023 with {flag}"),
            _ => error.to_string(),
        };
        anyhow!("cannot listen on {address}: {problem}")
    })
}

/// `address`, with port 0 standing for the port that was `bound`.
pub(super) fn with_real_port(address: &str, bound: SocketAddr) -> String {
    match split_address(address) {
        (host, 0) => format!("{host}:{}", bound.port()),
        _ => address.to_owned(),
    }
}

/// The address for other nodes: `--advertise`, else `--listen`. A guess at which of its interfaces a wildcard should
/// stand for would be recorded in metadata and fail on some other machine, so there is none.
pub(super) fn advertised(advertise: Option<&str>, listen: &str, bound: SocketAddr) -> Result<String, Usage> {
    if advertise.is_none() && bound.ip().is_unspecified() {
        return Err(Usage(format!(
            "other nodes cannot connect to the wildcard address {listen}; add --advertise HOST:{} with this machine's \
             name or address",
            split_address(listen).1
        )));
    }
    Ok(with_real_port(advertise.unwrap_or(listen), bound))
}

/// How this machine reaches a port that it has `bound`.
pub(crate) fn from_this_machine(bound: SocketAddr) -> SocketAddr {
    match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, bound.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, bound.port()).into(),
        _ => bound,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advertises(advertise: Option<&str>, listen: &str, bound: &str) -> String {
        advertised(advertise, listen, bound.parse().unwrap()).unwrap_or_else(|error| error.to_string())
    }

    #[test]
    fn a_node_advertises_the_port_it_really_has_under_the_name_it_was_given() {
        assert_eq!(advertises(None, "node-1:0", "10.0.0.1:4000"), "node-1:4000");
        assert_eq!(advertises(None, "[::1]:0", "[::1]:4000"), "[::1]:4000");
        assert_eq!(advertises(Some("node-1:0"), "0.0.0.0:0", "0.0.0.0:4000"), "node-1:4000");
        assert_eq!(advertises(Some("gateway:443"), "0.0.0.0:4000", "0.0.0.0:4000"), "gateway:443");
    }

    #[test]
    fn a_wildcard_is_never_advertised() {
        for (wildcard, loopback) in [("0.0.0.0:7650", "127.0.0.1:7650"), ("[::]:7650", "[::1]:7650")] {
            assert!(advertises(None, wildcard, wildcard).contains("add --advertise HOST:7650"));
            assert!(parse_reachable(wildcard).is_err());
            assert_eq!(from_this_machine(wildcard.parse().unwrap()).to_string(), loopback);
        }
    }
}
