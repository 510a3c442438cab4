//! The commands that run nodes.

mod address;
mod dev;
mod kafka;
mod new_topics;
mod roles;
mod security;
mod store;
mod supervisor;
mod traces;

use std::path::PathBuf;

use clap::{Args, Subcommand};

pub(crate) use self::address::{from_this_machine, listen, listen_as, parse_address, split_address};
use self::dev::DevArgs;
pub(crate) use self::kafka::KafkaArgs;
pub(crate) use self::new_topics::NewTopicsArgs;
use self::roles::{BookieArgs, BrokerArgs, MetadataArgs};
pub(crate) use self::security::{OidcArgs, SecurityArgs};
pub(crate) use self::store::{ReadOnlyArg, StoreArg};
pub(crate) use self::supervisor::READY;
use crate::local::LocalArgs;
use crate::outlet::STDOUT;
use crate::process::{allow_huge_pages, block_on};

/// Where a broker listens unless told otherwise.
pub(crate) const DEFAULT_LISTEN: &str = "127.0.0.1:7650";

#[derive(Subcommand)]
pub(crate) enum ServerCommand {
    /// Run a whole cluster in one process, for development
    Dev(DevArgs),
    /// Run a cluster on this machine, with a process for each node
    Local(LocalArgs),
    /// Kill a broker and a bookie of a temporary cluster under load, and show that nothing is lost
    #[command(after_help = "Examples:\n  tidelog demo")]
    Demo,
    /// Run a metadata node, which keeps topics, owners and segment lists
    Metadata(MetadataArgs),
    /// Run a bookie, which keeps messages on its disk
    Bookie(BookieArgs),
    /// Run a broker, which serves clients and keeps nothing
    Broker(BrokerArgs),
}

impl ServerCommand {
    /// What the command adds to the default filter of logs.
    pub(crate) fn log_filter(&self) -> &'static str {
        match self {
            // The leader would warn that the nodes beside it are down each time the process stops.
            Self::Dev(_) => "tidelog_metadata::server::leader=error,tidelog::audit=info",
            _ => "tidelog::audit=info",
        }
    }

    /// Only a broker's work grows with cores. Each further thread costs the others memory and wake-ups.
    pub(crate) fn run(self) -> anyhow::Result<()> {
        // A bookie asks for them for the buffers that it hands to the disk.
        allow_huge_pages(matches!(self, Self::Bookie(_)));
        match self {
            Self::Dev(arguments) => block_on(1, arguments.run()),
            Self::Local(arguments) => block_on(1, arguments.run()),
            Self::Demo => block_on(1, crate::demo::run()),
            Self::Metadata(arguments) => block_on(2, arguments.run()),
            Self::Bookie(arguments) => block_on(arguments.member.threads_up_to(4), arguments.run()),
            Self::Broker(arguments) => block_on(arguments.member.threads_up_to(16), arguments.run()),
        }
    }
}

#[derive(Args)]
pub(crate) struct DataDirArg {
    /// Where the data is kept; created if it is missing, and refused if it holds anything else
    #[arg(long = "data-dir", id = "data_dir", value_name = "DIR", default_value = "./tidelog-data")]
    pub(crate) path: PathBuf,
}

/// Prints what a server has to tell whoever started it. It serves on whether or not anyone reads that.
pub(crate) fn announce(text: impl std::fmt::Display) {
    STDOUT.line(text);
}
