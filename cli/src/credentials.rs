//! The flags with which a command gets into a secured cluster.

use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Args;
use tidelog_client::{ClientOptions, Secret, Trust};

use crate::exit::Usage;

/// There is no flag for the token itself, since anyone on the machine can read a command line.
pub(crate) const TOKEN_VARIABLE: &str = "TIDELOG_TOKEN";

/// More than any token, so that a wrong file is an error and not a wait.
const TOKEN_FILE_BYTES: u64 = 16 << 10;

/// Those of the flags below, which are settings of every command that has them.
pub(crate) const FLAGS: [&str; 5] = ["token-file", "tls-ca", "tls", "tls-cert", "tls-key"];

#[derive(Args)]
pub(crate) struct Credentials {
    /// A file with the token to show [default: the token in TIDELOG_TOKEN, if any]
    #[arg(long, global = true, value_name = "FILE", display_order = 102)]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust the authorities in this file
    #[arg(long, global = true, value_name = "FILE", display_order = 103)]
    tls_ca: Option<PathBuf>,
    /// Use TLS, and trust the system's authorities unless there is a --tls-ca
    #[arg(long, global = true, display_order = 104)]
    tls: bool,
    /// Use TLS, and log in with the client certificate in this file
    #[arg(long, global = true, value_name = "FILE", display_order = 105)]
    tls_cert: Option<PathBuf>,
    /// Its key [default: in the same file]
    #[arg(long, global = true, value_name = "FILE", display_order = 106)]
    tls_key: Option<PathBuf>,
}

impl Credentials {
    pub(crate) fn options(&self) -> Result<ClientOptions, Usage> {
        let mut options = ClientOptions::default();
        if let Some(trust) = self.trust()? {
            options = options.tls(trust);
        }
        if let Some(token) = self.token()? {
            options = options.token(token);
        }
        Ok(options)
    }

    pub(crate) fn trust(&self) -> Result<Option<Trust>, Usage> {
        trust("--tls", self.tls, [&self.tls_ca, &self.tls_cert, &self.tls_key])
    }

    fn token(&self) -> Result<Option<Secret>, Usage> {
        if let Some(path) = &self.token_file {
            return read_token(path).map(Some).map_err(|problem| Usage(format!("--token-file {problem}")));
        }
        let text = std::env::var_os(TOKEN_VARIABLE).filter(|text| !text.is_empty());
        let token = text.map(|text| text.to_string_lossy().parse()).transpose();
        token.map_err(|error| Usage(format!("{TOKEN_VARIABLE}: {error}")))
    }
}

/// What the `flag` asks for, with those for the authorities, the certificate and the key that are named after it.
pub(crate) fn trust(flag: &str, is_set: bool, [ca, cert, key]: [&Option<PathBuf>; 3]) -> Result<Option<Trust>, Usage> {
    let trust = match ca {
        Some(path) => Some(Trust::file(path).map_err(|error| Usage(format!("{flag}-ca {error}")))?),
        None => (is_set || cert.is_some()).then(Trust::system),
    };
    match (cert, key) {
        (Some(chain), key) => {
            let shown = trust.map(|trust| trust.showing(chain, key.as_ref().unwrap_or(chain))).transpose();
            shown.map_err(|error| Usage(format!("{flag}-cert {error}")))
        }
        (None, Some(_)) => Err(Usage(format!("{flag}-key needs {flag}-cert"))),
        (None, None) => Ok(trust),
    }
}

/// The token in a file. An error names the file, and shows none of it.
pub(crate) fn read_token(path: &Path) -> Result<Secret, String> {
    read_secret(path)?.parse().map_err(|error| format!("{}: {error}", path.display()))
}

pub(crate) fn read_secret(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(TOKEN_FILE_BYTES).read_to_end(&mut bytes));
    read.map_err(|error| format!("{}: cannot read it: {error}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
