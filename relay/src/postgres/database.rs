//! Where the database is and how to get in: a connection string, completed from the `PG*` variables as libpq does.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tidelog_env::Env;
use tokio::net::UnixStream;
use tokio_postgres::config::{ChannelBinding, SslMode};

use super::conninfo::{self, PARAMETERS, Parameters};
use super::tls::Tls;
use super::{Socket, passfile};
use crate::{Error, Result};

const DEFAULT_PORT: u16 = 5432;
const DEFAULT_CONNECT_TIME: Duration = Duration::from_secs(5);

/// Where distributions put the server's socket.
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// A PostgreSQL database. It is not `Debug`, since it may hold a password.
pub struct Database {
    /// Tried in order, until one is the primary.
    pub(super) hosts: Vec<Host>,
    pub(super) tls: Tls,
    pub(super) connect_time: Duration,
    config: tokio_postgres::Config,
    passfile: Option<PathBuf>,
}

/// One server.
#[derive(Clone)]
pub(crate) struct Host {
    /// A name, an address, or the folder of a socket.
    pub(super) name: String,
    /// Where to connect, if not to `name`.
    address: Option<String>,
    port: u16,
}

impl Database {
    /// Reads a connection string, which may be empty, and takes what it leaves out from `variable`.
    pub fn parse(text: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let mut given = conninfo::parse(text).map_err(|why| Error::Setup(format!("--postgres is wrong: {why}")))?;
        if variable("PGSERVICE").is_some() {
            return Err(Error::Setup("PGSERVICE is not supported; unset it, and give --postgres a URL".into()));
        }
        for (name, stand_in) in PARAMETERS {
            if let Some(value) = variable(stand_in) {
                given.entry(name).or_insert(value);
            }
        }
        Self::from_parameters(&given, variable("USER"), variable("HOME").map(PathBuf::from)).map_err(Error::Setup)
    }

    fn from_parameters(given: &Parameters, login: Option<String>, home: Option<PathBuf>) -> Result<Self, String> {
        let get = |name| given.get(name).map(String::as_str);
        let user = get("user").or(login.as_deref()).ok_or("no user is named; put one in the URL, or set PGUSER")?;
        let mut config = tokio_postgres::Config::new();
        config.user(user).dbname(get("dbname").unwrap_or(user));
        config.application_name(get("application_name").unwrap_or("tidelog-relay"));
        if let Some(password) = get("password") {
            config.password(password);
        }
        if let Some(options) = get("options") {
            config.options(options);
        }
        config.channel_binding(match get("channel_binding") {
            Some("disable") => ChannelBinding::Disable,
            Some("prefer") | None => ChannelBinding::Prefer,
            Some("require") => ChannelBinding::Require,
            Some(_) => return Err("`channel_binding` must be disable, prefer or require".into()),
        });
        if !matches!(get("target_session_attrs"), None | Some("any" | "primary" | "read-write")) {
            return Err("the relay deletes rows, so `target_session_attrs` must be read-write or primary".into());
        }
        let connect_time = match get("connect_timeout").map(str::parse::<u16>) {
            None | Some(Ok(0)) => DEFAULT_CONNECT_TIME,
            Some(Ok(seconds)) => Duration::from_secs(seconds.into()),
            Some(Err(_)) => return Err("`connect_timeout` must be a number of seconds".into()),
        };
        let tls = Tls::new(given, home.as_deref())?;
        let passfile = get("passfile").map(PathBuf::from).or(home.map(|home| home.join(".pgpass")));
        Ok(Self { hosts: hosts(given)?, tls, connect_time, config, passfile })
    }

    /// What to tell `host` when connecting.
    pub(super) fn config_for(&self, host: &Host) -> tokio_postgres::Config {
        let mut config = self.config.clone();
        config.ssl_mode(if host.is_socket() { SslMode::Disable } else { self.tls.mode });
        if let (None, Some(path)) = (config.get_password(), &self.passfile) {
            let name = if SOCKET_FOLDERS.contains(&host.name.as_str()) { "localhost" } else { &host.name };
            let [dbname, user] = [self.config.get_dbname(), self.config.get_user()].map(Option::unwrap_or_default);
            if let Some(password) = passfile::look_up(path, [name, &host.port.to_string(), dbname, user]) {
                config.password(password);
            }
        }
        config
    }
}

fn hosts(given: &Parameters) -> Result<Vec<Host>, String> {
    let list = |name| given.get(name).map_or(Vec::new(), |list| list.split(',').map(str::trim).collect());
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if ports.len() > 1 && ports.len() != count {
        return Err(format!("there are {} ports for {count} hosts; give one for all, or one for each", ports.len()));
    }
    let nth = |list: &[&str], index: usize| list.get(index).filter(|item| !item.is_empty()).map(ToString::to_string);
    let host = |index| {
        let port = match nth(&ports, if ports.len() == 1 { 0 } else { index }) {
            Some(port) => port.parse().map_err(|_| "PostgreSQL's port must be a number up to 65535")?,
            None => DEFAULT_PORT,
        };
        let address = nth(&addresses, index);
        let local = || SOCKET_FOLDERS.into_iter().find(|folder| socket(folder, port).exists()).unwrap_or("localhost");
        let name = nth(&names, index).or(address.clone()).unwrap_or_else(|| local().to_owned());
        Ok(Host { name, address, port })
    };
    (0..count).map(host).collect()
}

fn socket(folder: &str, port: u16) -> PathBuf {
    Path::new(folder).join(format!(".s.PGSQL.{port}"))
}

impl Host {
    fn is_socket(&self) -> bool {
        self.address.is_none() && self.name.starts_with('/')
    }

    pub(super) async fn dial(&self, env: &Env) -> Result<Socket> {
        if self.is_socket() {
            return Ok(Box::new(UnixStream::connect(socket(&self.name, self.port)).await?));
        }
        Ok(env.network.connect(&self.to_string()).await?)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address.as_ref().unwrap_or(&self.name) {
            _ if self.is_socket() => socket(&self.name, self.port).display().fmt(f),
            ipv6 if ipv6.contains(':') => write!(f, "[{ipv6}]:{}", self.port),
            name => write!(f, "{name}:{}", self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_fill_in_what_the_url_leaves_out() {
        let variables = [("PGHOST", "ignored"), ("PGPORT", "6432"), ("PGUSER", "ann"), ("PGDATABASE", "")];
        let variable = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        let database = Database::parse("postgres://a,[::1]", &variable).unwrap();
        assert_eq!(database.hosts.iter().map(Host::to_string).collect::<Vec<_>>(), ["a:6432", "[::1]:6432"]);
        assert_eq!((database.config.get_user(), database.config.get_dbname()), (Some("ann"), Some("ann")));
    }
}
