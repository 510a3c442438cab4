//! What goes wrong with PostgreSQL, sorted by whether waiting can help.

use std::error::Error as _;
use std::io;

/// A result of the relay.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// No message holds a password.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Somebody has to change a flag, the table or the server. The message says which.
    #[error("{0}")]
    Setup(String),
    /// PostgreSQL cannot serve now. Connect again.
    #[error("{0}")]
    Outage(String),
    /// Some text has no equivalent in UTF-8, or in the database's encoding.
    #[error("{0}")]
    Encoding(String),
}

impl Error {
    /// An error that the server sent, with its SQLSTATE `code`.
    pub(crate) fn from_server(code: &str, message: &str, hint: Option<&str>) -> Self {
        let advice = match code {
            "22P05" | "22021" => return Self::Encoding(message.to_owned()),
            "28P01" => Some("check the user and the password: in the URL, or in PGUSER and PGPASSWORD"),
            "28000" => Some("check the user, `sslmode` and the server's pg_hba.conf"),
            "3D000" => Some("create it, or name another in the URL or in PGDATABASE"),
            "3F000" => Some("create it, or name another with --schema"),
            "42501" => Some("grant that to the user, or connect as another"),
            _ => None,
        };
        let text = match hint.or(advice) {
            Some(advice) => format!("PostgreSQL says: {message}; {advice}"),
            None => format!("PostgreSQL says: {message}"),
        };
        // Connections, conflicts, resources, objects in use, shutdowns, the system, and a primary that is one no more.
        let passes = ["08", "40", "53", "55", "57", "58", "XX", "25006"].iter().any(|class| code.starts_with(class));
        if passes { Self::Outage(text) } else { Self::Setup(text) }
    }

    /// Says what was being done.
    pub(crate) fn during(self, what: impl std::fmt::Display) -> Self {
        match self {
            Self::Setup(why) => Self::Setup(format!("{what}: {why}")),
            Self::Outage(why) => Self::Outage(format!("{what}: {why}")),
            Self::Encoding(why) => Self::Encoding(format!("{what}: {why}")),
        }
    }

    fn from_io(error: &io::Error) -> Self {
        match error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()) {
            Some(tls @ (rustls::Error::InvalidCertificate(_) | rustls::Error::AlertReceived(_))) => {
                Self::Setup(format!("TLS failed: {tls}; check the host's name, `sslmode`, `sslrootcert` and `sslcert`"))
            }
            _ => Self::Outage(error.to_string()),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::from_io(&error)
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(said) = error.as_db_error() {
            return Self::from_server(said.code().code(), said.message(), said.hint());
        }
        match error.source() {
            None => Self::Outage(error.to_string()),
            Some(cause) => match cause.downcast_ref() {
                Some(broken) => Self::from_io(broken),
                None => Self::Setup(format!("{error}: {cause}; check the URL and the PG* variables")),
            },
        }
    }
}
