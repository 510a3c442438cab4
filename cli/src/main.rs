//! The tidelog binary: every role of a cluster, and the commands that talk to one.

mod certs;
mod client;
#[cfg(test)]
mod compatibility;
mod credentials;
mod demo;
mod doctor;
mod exit;
mod local;
mod mirror;
mod outlet;
mod output;
mod plan;
mod process;
mod relay;
mod schema_registry;
mod server;
mod settings;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::certs::CertsArgs;
use crate::client::ClientCommand;
use crate::doctor::DoctorArgs;
use crate::mirror::MirrorArgs;
use crate::plan::PlanArgs;
use crate::relay::RelayArgs;
use crate::server::ServerCommand;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXAMPLES: &str = "\
Examples:
  tidelog dev
  echo paid | tidelog produce orders --key order-7
  tidelog consume orders --group billing
  tidelog COMMAND --help";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  source <(tidelog completions bash)
  tidelog completions zsh > ~/.zfunc/_tidelog
  tidelog completions fish > ~/.config/fish/completions/tidelog.fish";

/// A message broker: one stored log that serves as a partitioned log and as work queues.
#[derive(Parser)]
#[command(name = "tidelog", version, max_term_width = 120, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[arg(long = process::EXIT_WITH_STDIN, global = true, hide = true)]
    exit_with_stdin: bool,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Server(ServerCommand),
    #[command(flatten)]
    Client(ClientCommand),
    /// Publish the rows of an outbox table in PostgreSQL
    Relay(Box<RelayArgs>),
    /// Copy topics from another Tidelog or from a Kafka, at the same offsets and with their groups' offsets
    Mirror(Box<MirrorArgs>),
    /// Check a disk, a store and the way to other nodes, and say how to fix what fails
    Doctor(DoctorArgs),
    /// Work out the machines, disks, bucket and monthly cost that a load needs
    Plan(PlanArgs),
    /// Make an authority for a cluster, and TLS certificates for its nodes
    Certs(CertsArgs),
    /// Print the script with which a shell completes commands and flags
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    process::abort_on_panic();
    exit::report(run())
}

fn parse_arguments() -> anyhow::Result<Cli> {
    let arguments: Vec<_> = std::env::args_os().collect();
    let matches = settings::parse(Cli::command(), is_setting, &arguments, &|name| std::env::var_os(name))?;
    Ok(Cli::from_arg_matches(&matches)?)
}

fn run() -> anyhow::Result<()> {
    let cli = parse_arguments()?;
    process::give_back_free_memory();
    process::start_logging(match &cli.command {
        Command::Server(command) => command.log_filter(),
        Command::Client(_) | Command::Plan(_) | Command::Certs(_) | Command::Completions { .. } => "",
        Command::Relay(_) => "tidelog_relay=info",
        Command::Mirror(_) => "tidelog_mirror=info",
        // What fails is in its findings.
        Command::Doctor(_) => "error",
    })?;
    process::raise_open_files_limit();
    if cli.exit_with_stdin {
        process::exit_with_stdin()?;
    }
    match cli.command {
        Command::Server(command) => process::end_promptly(command.run()),
        Command::Client(command) => process::block_on(1, command.run()),
        Command::Relay(arguments) => process::end_promptly(process::block_on(1, arguments.run())),
        Command::Mirror(arguments) => process::end_promptly(process::block_on(1, arguments.run())),
        Command::Doctor(arguments) => process::block_on(1, arguments.run()),
        Command::Plan(arguments) => arguments.run(),
        Command::Certs(arguments) => arguments.run(),
        Command::Completions { shell } => {
            // The generator panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(
                shell,
                &mut settings::document_all(Cli::command(), is_setting),
                "tidelog",
                &mut script,
            );
            output::print(String::from_utf8_lossy(&script))
        }
    }
}

/// Which flags may also come from a variable or a file.
fn is_setting(command: &str, flag: &str) -> bool {
    ServerCommand::has_subcommand(command)
        || matches!(flag, "server" | "client-zone")
        || credentials::FLAGS.contains(&flag)
        || schema_registry::FLAGS.contains(&flag)
        || (matches!(command, "doctor" | "plan") && flag != "json")
        || (command == "mirror" && !matches!(flag, "json" | "source-is-lost"))
        || (command == "relay" && !matches!(flag, "json" | "print" | "body-type" | "all"))
}
