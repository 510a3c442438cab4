//! What destroys data says first what it would take, and asks if a person is there.

use std::io::{self, IsTerminal, Write};

use anyhow::ensure;
use clap::Args;
use serde_json::json;
use tidelog_env::Env;

use super::Common;
use crate::output::{print, print_json};

#[derive(Args)]
pub(crate) struct Caution {
    /// Show what would change, and change nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Do not ask first on a terminal
    #[arg(long, short)]
    yes: bool,
}

impl Caution {
    /// Only where all three streams are a terminal, so that no pipeline and no script with a log waits for an answer.
    pub(super) fn asks(&self, common: &Common) -> bool {
        let is_attended = io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal();
        is_attended && !(self.yes || self.dry_run || common.json)
    }

    /// False after a dry run, and an error after a no. `effect` goes on from "this would", and is awaited only if it is shown.
    pub(super) async fn allows(
        &self,
        common: &Common,
        effect: impl Future<Output = anyhow::Result<String>>,
    ) -> anyhow::Result<bool> {
        if self.dry_run {
            let effect = effect.await?;
            let printed = if common.json {
                print_json(&json!({ "dry_run": true, "would": effect }))
            } else {
                print(format_args!("this would {effect}"))
            };
            return printed.map(|()| false);
        }
        if self.asks(common) {
            write!(io::stderr(), "This would {}. Go on? [y/N] ", effect.await?)?;
            let answer = Env::real().compute(|| io::stdin().lines().next().transpose()).await?.unwrap_or_default();
            ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was changed");
        }
        Ok(true)
    }
}
