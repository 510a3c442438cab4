//! A TCP load balancer, for clients that know only one address.

use std::io;

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};

use crate::Cluster;
use crate::background::Background;

/// Gives each connection to the next broker that accepts it. A connection ends with its broker, and nothing is sent again.
pub struct Balancer {
    /// Its `HOST:PORT`.
    pub address: String,
    _background: Background,
}

impl Balancer {
    /// A balancer in front of all brokers.
    pub fn start(cluster: &Cluster) -> Self {
        let (background, address, mut servers) = (Background::new(), cluster.sandbox.address(), cluster.servers());
        #[expect(clippy::disallowed_methods, reason = "the harness is never simulated")]
        let listener = background.wait(TcpListener::bind(&address)).unwrap();
        background.handle().spawn(async move {
            loop {
                let (client, _) = listener.accept().await.unwrap();
                servers.rotate_left(1);
                tokio::spawn(relay(client, servers.clone()));
            }
        });
        Self { address, _background: background }
    }
}

async fn relay(mut client: TcpStream, servers: Vec<String>) -> io::Result<()> {
    for server in servers {
        #[expect(clippy::disallowed_methods, reason = "the harness is never simulated")]
        let Ok(mut server) = TcpStream::connect(server).await else { continue };
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        return copy_bidirectional(&mut client, &mut server).await.map(drop);
    }
    Ok(())
}
