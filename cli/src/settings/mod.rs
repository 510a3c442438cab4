//! Settings: flags that may also come from a `TIDELOG_*` variable or a key of `--config FILE`.
//!
//! The clap definitions are the only list of them. The command line is parsed twice: once loosely, to learn the command,
//! its file and which flags were given, and once for real, with the variables' and the file's values as defaults. So a
//! flag beats a variable, a variable beats the file, and one parser checks all three.

mod file;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{BoolishValueParser, TypedValueParser};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, value_parser};

use self::file::ConfigFile;
use crate::exit::Usage;

/// What the name of every variable starts with.
pub(crate) const VARIABLE_PREFIX: &str = "TIDELOG_";

const CONFIG: &str = "config";

/// Says whether a flag is a setting, given the name of the top-level command that it is under and its own long name.
pub(crate) type IsSetting = fn(&str, &str) -> bool;

/// Looks up an environment variable.
pub(crate) type Variables<'a> = &'a dyn Fn(&str) -> Option<OsString>;

/// Parses `arguments`, the program's name first, and fills in the settings that they leave out.
pub(crate) fn parse(
    program: Command,
    is_setting: IsSetting,
    arguments: &[OsString],
    variables: Variables,
) -> anyhow::Result<ArgMatches> {
    let program = document_all(program, is_setting);
    let given = program.clone().ignore_errors(true).try_get_matches_from(arguments)?;
    let program = match given.subcommand() {
        Some((name, given)) => {
            let layers = Layers { is_setting: &|flag| is_setting(name, flag), variables };
            layers.fill_subcommand(program, name, given)?
        }
        None => program,
    };
    Ok(program.try_get_matches_from(arguments)?)
}

/// The program as its help and its completions show it.
pub(crate) fn document_all(program: Command, is_setting: IsSetting) -> Command {
    program.mut_subcommands(|command| {
        let name = command.get_name().to_owned();
        document(command, &|flag| is_setting(&name, flag))
    })
}

fn variable_name(flag: &str) -> String {
    format!("{VARIABLE_PREFIX}{}", flag.to_uppercase().replace('-', "_"))
}

/// Names each setting's variable in the help, and gives `--config` to each command that has settings.
fn document(command: Command, is_setting: &dyn Fn(&str) -> bool) -> Command {
    let command = command.mut_subcommands(|command| document(command, is_setting));
    if !command.get_arguments().filter_map(Arg::get_long).any(is_setting) {
        return command;
    }
    let config = Arg::new(CONFIG)
        .long(CONFIG)
        .value_name("FILE")
        .value_parser(value_parser!(PathBuf))
        .global(true)
        .help("A TOML file with a key for any flag that has a variable; flags and variables come first");
    command.arg(config).mut_args(|arg| match arg.get_long().filter(|flag| *flag == CONFIG || is_setting(flag)) {
        Some(flag) => {
            let variable = format!("[env: {}]", variable_name(flag));
            let help = arg.get_help().map(|help| format!("{help} {variable}"));
            let long_help = arg.get_long_help().map(|help| format!("{help}\n\n{variable}"));
            let arg = arg.help(help.unwrap_or(variable));
            if let Some(long_help) = long_help { arg.long_help(long_help) } else { arg }
        }
        None => arg,
    })
}

/// The sources below the command line.
struct Layers<'a> {
    is_setting: &'a dyn Fn(&str) -> bool,
    variables: Variables<'a>,
}

impl Layers<'_> {
    fn fill_subcommand(&self, parent: Command, name: &str, given: &ArgMatches) -> Result<Command, Usage> {
        let Some(command) = parent.find_subcommand(name).cloned() else { return Ok(parent) };
        let mut command = self.fill(command, given)?;
        if let Some((name, given)) = given.subcommand() {
            command = self.fill_subcommand(command, name, given)?;
        }
        Ok(parent.mut_subcommand(name, |_| command))
    }

    /// Makes the value that a variable or the file has for each of the command's settings its default.
    fn fill(&self, command: Command, given: &ArgMatches) -> Result<Command, Usage> {
        let settings: Vec<(&str, &Arg)> = command
            .get_arguments()
            .filter_map(|arg| Some((arg.get_long()?, arg)))
            .filter(|(flag, _)| *flag != CONFIG && (self.is_setting)(flag))
            .collect();
        if settings.is_empty() {
            return Ok(command);
        }
        let path = given.get_one::<PathBuf>(CONFIG).cloned().or_else(|| self.variable(CONFIG).map(PathBuf::from));
        let file = path.map(|path| ConfigFile::read(&path, command.get_name(), &settings)).transpose()?;

        let mut defaults = Vec::new();
        for (flag, arg) in settings {
            // A wrong value in the file is an error even while something overrides it.
            let from_file = file.as_ref().and_then(|file| file.get(flag));
            let from_file = from_file.map(|(origin, value)| check(arg, &origin, value.into())).transpose()?;
            if given.value_source(arg.get_id().as_str()) != Some(ValueSource::CommandLine) {
                let from_variable = self.variable(flag).map(|value| check(arg, &variable_name(flag), value));
                defaults.extend(from_variable.transpose()?.or(from_file).map(|value| (arg.get_id().clone(), value)));
            }
        }
        // `mut_arg` would move the flag to the end, and with it the order of the usage line.
        Ok(command.mut_args(|arg| match defaults.iter().find(|(id, _)| id == arg.get_id()) {
            Some((_, value)) => arg.required(false).default_value(value),
            None => arg,
        }))
    }

    /// An empty variable counts as unset, since that is what templates and shells leave behind.
    fn variable(&self, flag: &str) -> Option<OsString> {
        (self.variables)(&variable_name(flag)).filter(|value| !value.is_empty())
    }
}

/// Runs a value through its flag's parser on its own, so that an error can say where the value came from.
fn check(arg: &Arg, origin: &str, value: OsString) -> Result<OsString, Usage> {
    let wrong = |problem: &str| Usage(format!("invalid value {value:?} for {origin}: {problem}"));
    let alone = Command::new("check").no_binary_name(true);
    if !arg.get_action().takes_values() {
        let on = BoolishValueParser::new().parse_ref(&alone, None, &value);
        return on.map(|on| on.to_string().into()).map_err(|_| wrong("expected true or false"));
    }
    let positional =
        Arg::new("value").value_parser(arg.get_value_parser().clone()).value_delimiter(arg.get_value_delimiter());
    match alone.arg(positional).try_get_matches_from(["--".into(), value.clone()]) {
        Ok(_) => Ok(value),
        Err(error) => {
            Err(wrong(&std::error::Error::source(&error).map_or(error.kind().to_string(), ToString::to_string)))
        }
    }
}
