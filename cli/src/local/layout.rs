//! Which nodes a local cluster has, and where they listen. Metadata nodes know each other by address, so the
//! addresses must outlast a restart.
//!
//! They are kept in the text file `layout`, replaced atomically before any node starts:
//!
//! ```text
//! tidelog-layout 1             magic and format version
//! metadata 127.0.0.1:21001     a line for each node, in the order of their numbers
//! bookie 127.0.0.1:24817
//! broker 127.0.0.1:29310       only for brokers that were left to find a free port
//! checksum 5d41402a            CRC-32C of the lines above
//! ```

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, bail};
use tidelog_env::{Env, disk};

use super::child::Role;

const FILE: &str = "layout";
const MAGIC: &str = "tidelog-layout";
const VERSION: &str = "1";

/// Below the ports that kernels give to outgoing connections, any of which could be taken at the next start.
const PORTS: Range<u16> = 20_000..32_768;

const PORT_ATTEMPTS: usize = 100;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Layout {
    nodes: Vec<(Role, SocketAddr)>,
}

impl Layout {
    /// The layout in `dir`, which is empty before the first start.
    pub(super) async fn load(env: &Env, dir: &Path) -> anyhow::Result<Self> {
        let path = dir.join(FILE);
        let context = format!("cannot read {}", path.display());
        match env.on_disk(move |disk| disk::read_file(disk, &path)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            read => read.map_err(Into::into).and_then(|bytes| Self::parse(&bytes)).context(context),
        }
    }

    pub(super) async fn save(&self, env: &Env, dir: &Path) -> anyhow::Result<()> {
        let (path, text) = (dir.to_owned(), self.render());
        let saved = env.on_disk(move |disk| disk::replace_file(disk, &path, FILE, text.as_bytes())).await;
        saved.with_context(|| format!("cannot write {}", dir.join(FILE).display()))
    }

    pub(super) fn addresses(&self, wanted: Role) -> Vec<SocketAddr> {
        self.nodes.iter().filter(|(role, _)| *role == wanted).map(|(_, address)| *address).collect()
    }

    /// Adds nodes on free ports of `host` until `role` has at least `count`.
    pub(super) async fn grow(&mut self, env: &Env, role: Role, count: usize, host: IpAddr) -> anyhow::Result<()> {
        for _ in self.addresses(role).len()..count {
            let address = self.free_address(env, host).await?;
            self.nodes.push((role, address));
        }
        Ok(())
    }

    async fn free_address(&self, env: &Env, host: IpAddr) -> anyhow::Result<SocketAddr> {
        for _ in 0..PORT_ATTEMPTS {
            let address = SocketAddr::new(host, PORTS.start + (env.random.next_u64() % PORTS.len() as u64) as u16);
            let promised = self.nodes.iter().any(|(_, taken)| taken.port() == address.port());
            if !promised && env.network.listen(&address.to_string()).await.is_ok() {
                return Ok(address);
            }
        }
        bail!("found no free port on {host} between {} and {}", PORTS.start, PORTS.end)
    }

    fn render(&self) -> String {
        let mut lines = format!("{MAGIC} {VERSION}\n");
        lines.extend(self.nodes.iter().map(|(role, address)| format!("{} {address}\n", role.command())));
        format!("{lines}checksum {:08x}\n", crc_fast::crc32_iscsi(lines.as_bytes()))
    }

    fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        let mut lines = text.lines().filter_map(|line| line.split_once(' '));
        if let Some((MAGIC, version)) = lines.next()
            && version != VERSION
        {
            bail!("it has format version {version:?}, and this release reads version {VERSION}");
        }
        let node = |(name, address): (&str, &str)| {
            Some((Role::ALL.into_iter().find(|role| role.command() == name)?, address.parse().ok()?))
        };
        Some(Self { nodes: lines.filter_map(node).collect() })
            .filter(|layout| layout.render() == text)
            .context("it is damaged")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_opening_and_anything_else_is_refused() {
        let stored = include_str!("../../fixtures/layout-v1");
        let layout = Layout::parse(stored.as_bytes()).unwrap();
        let ports = Role::ALL.map(|role| layout.addresses(role).iter().map(SocketAddr::port).collect::<Vec<_>>());
        assert_eq!(ports, [vec![21001], vec![24817, 20444], vec![29310]]);

        let refusal = |text: &str| Layout::parse(text.as_bytes()).unwrap_err().to_string();
        assert_eq!(refusal(&stored.replace("24817", "24818")), "it is damaged");
        assert_eq!(refusal(""), "it is damaged");
        assert!(refusal(&stored.replace("layout 1", "layout 2")).contains("format version \"2\""));
    }
}
