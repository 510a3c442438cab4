//! The flags that name a schema registry.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use tidelog_env::Env;
use tidelog_schemas::{Address, Registry};

use crate::credentials::read_secret;
use crate::exit::Usage;

/// Those of the flags below, which are settings of every command that has them.
pub(crate) const FLAGS: [&str; 2] = ["schema-registry", "schema-registry-login-file"];

#[derive(Args, Clone, Default)]
pub(crate) struct RegistryArgs {
    /// Show Avro, Protobuf and JSON Schema messages as JSON, by the schemas of this registry
    #[arg(long, value_name = "URL")]
    schema_registry: Option<Address>,
    /// A file with USER:PASSWORD for it
    #[arg(long, value_name = "FILE")]
    schema_registry_login_file: Option<PathBuf>,
}

impl RegistryArgs {
    pub(crate) fn open(&self) -> Result<Option<Arc<Registry>>, Usage> {
        let read = |path: &PathBuf| read_secret(path)?.parse().map_err(|error| format!("{}: {error}", path.display()));
        let login = self.schema_registry_login_file.as_ref().map(read).transpose();
        match (
            &self.schema_registry,
            login.map_err(|problem| Usage(format!("--schema-registry-login-file {problem}")))?,
        ) {
            (Some(address), login) => {
                let registry = Registry::new(Env::real(), address.clone(), login);
                Ok(Some(Arc::new(registry.map_err(|error| Usage(format!("--schema-registry: {error}")))?)))
            }
            (None, Some(_)) => Err(Usage("--schema-registry-login-file needs --schema-registry".to_owned())),
            (None, None) => Ok(None),
        }
    }

    /// The same for a broker in another process.
    pub(crate) fn flags(&self) -> impl Iterator<Item = OsString> {
        let address = self.schema_registry.iter().map(|address| format!("--schema-registry={address}").into());
        let login = self
            .schema_registry_login_file
            .iter()
            .flat_map(|path| ["--schema-registry-login-file".into(), path.into()]);
        address.chain(login)
    }
}
