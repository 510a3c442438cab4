//! gRPC connections over the network seam, with the HTTP/2 settings that both ends share.

use std::time::Duration;

use hyper_util::rt::TokioIo;
use tonic::transport::{Channel, Endpoint};

use crate::Env;

/// How much of a stream may be on its way.
///
/// With HTTP/2's default 64 KiB windows and 16 KiB frames, a stream of large batches spends its time on window updates.
pub const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// The same for all streams of a connection together.
pub const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
/// The largest HTTP/2 frame.
pub const FRAME_BYTES: u32 = 1 << 20;

/// A peer that vanished without closing its connections is noticed after the sum of this and [`PING_TIMEOUT`].
pub const PING_INTERVAL: Duration = Duration::from_secs(5);
/// A connection whose ping has no answer for this long is closed.
pub const PING_TIMEOUT: Duration = Duration::from_secs(10);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// An address that is not of the form `HOST:PORT`.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0:?} is not an address: expected HOST:PORT, such as 127.0.0.1:7650")]
pub struct BadAddress(pub String);

/// Checks that `address` is `HOST:PORT` and nothing more.
pub fn check_address(address: &str) -> Result<(), BadAddress> {
    match address.parse::<http::uri::Authority>() {
        Ok(parsed) if parsed.port_u16().is_some() && !parsed.host().is_empty() && !address.contains('@') => Ok(()),
        _ => Err(BadAddress(address.to_owned())),
    }
}

/// A connection of its own to `address`, made on first use and again after it breaks. Calls on it have no deadline:
/// each caller sets one. Its I/O runs on the runtime that calls this function.
pub fn channel(env: &Env, address: &str) -> Result<Channel, BadAddress> {
    check_address(address)?;
    let endpoint = Endpoint::from_shared(format!("http://{address}"))
        .map_err(|_| BadAddress(address.to_owned()))?
        .connect_timeout(CONNECT_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT);
    let (network, address) = (env.network.clone(), address.to_owned());
    Ok(endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
        let (network, address) = (network.clone(), address.clone());
        async move { network.connect(&address).await.map(TokioIo::new) }
    })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port_and_nothing_more() {
        for good in ["127.0.0.1:7650", "bookie-1.tidelog:1", "[::1]:7650"] {
            assert!(check_address(good).is_ok(), "{good}");
        }
        for bad in ["", "host", ":7650", "host:70000", "http://host:1", "host:1/path", "me@host:1", "a b:1"] {
            assert!(check_address(bad).is_err(), "{bad}");
        }
    }
}
