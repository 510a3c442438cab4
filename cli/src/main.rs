//! The tidelog binary: every role of a cluster, and the commands that talk to one.

mod client;
mod exit;
mod process;
mod settings;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A message broker: one stored log that serves as a partitioned log and as work queues.
#[derive(Parser)]
#[command(name = "tidelog", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Client(client::ClientCommand),
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Client(command) => command.run().await,
        }
    }
}

fn main() -> ExitCode {
    process::abort_on_panic();
    exit::report(run())
}

fn run() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args_os().collect();
    let matches = settings::parse(Cli::command(), is_setting, &arguments, &|name| std::env::var_os(name))?;
    process::start_logging()?;
    process::raise_open_files_limit();
    process::block_on(1, async { Cli::from_arg_matches(&matches)?.command.run().await })
}

/// Which flags may also come from a variable or a file.
fn is_setting(_command: &str, flag: &str) -> bool {
    flag == "server"
}
