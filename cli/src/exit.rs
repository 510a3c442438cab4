//! How a command ends: status 0 when it is done, 1 when it failed, 2 when it was used wrongly, and one line on why.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

/// What every error line starts with.
pub(crate) const ERROR_PREFIX: &str = "error: ";

/// The command was used wrongly, so running it again unchanged cannot help. Ends the process with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(pub(crate) String);

/// Whoever read standard output has had enough. Ends the process quietly, with status 0.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
struct ClosedPipe;

/// Turns a failed write to standard output into an error. Only such a write may count as a closed pipe: the same
/// error on a socket is a failure.
pub(crate) fn output_error(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => ClosedPipe.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    }
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic when nobody listens.
pub(crate) fn note(line: impl Display) {
    drop(writeln!(io::stderr(), "{line}"));
}

/// Tells the user how a command ended.
pub(crate) fn report(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    if let Some(parsing) = error.downcast_ref::<clap::Error>() {
        // `--help` and `--version` arrive here too.
        return match parsing.print() {
            _ if parsing.use_stderr() => ExitCode::from(2),
            printed => report(printed.map_err(output_error)),
        };
    }
    if error.is::<ClosedPipe>() {
        return ExitCode::SUCCESS;
    }
    note(format_args!("{ERROR_PREFIX}{}", one_line(&error)));
    if error.is::<Usage>() { ExitCode::from(2) } else { ExitCode::FAILURE }
}

/// An error and its causes. A cause that the message before it already spells out is not repeated.
fn one_line(error: &anyhow::Error) -> String {
    let mut line = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_is_named_once() {
        let error = anyhow::anyhow!("disk full").context("cannot write: disk full").context("the bookie failed");
        assert_eq!(one_line(&error), "the bookie failed: cannot write: disk full");
    }

    #[test]
    fn only_a_closed_standard_output_counts_as_done() {
        let broken = || io::Error::from(io::ErrorKind::BrokenPipe);
        assert_eq!(report(Err(output_error(broken()).context("printing"))), ExitCode::SUCCESS);
        assert_eq!(report(Err(broken().into())), ExitCode::FAILURE);
    }
}
