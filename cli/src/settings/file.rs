//! The file of `--config`: flat TOML whose keys are the names of a command's flags.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Arg;
use tidelog_proto::units::{format_size, quoted};
use toml::Value;

use crate::exit::Usage;

/// Far more than any configuration, and little enough that naming the wrong file costs nothing.
const MAX_BYTES: u64 = 1 << 20;

/// A file whose keys are all known. Its values are yet to be checked.
pub(super) struct ConfigFile {
    path: PathBuf,
    /// By flag: the key as it was written, and its value as it would stand on the command line.
    values: BTreeMap<String, (String, String)>,
}

impl ConfigFile {
    /// Reads the file for `command`, whose `settings` are named by their flags.
    pub(super) fn read(path: &Path, command: &str, settings: &[(&str, &Arg)]) -> Result<Self, Usage> {
        let wrong = |problem: String| Usage(format!("{}: {problem}", path.display()));
        let mut values = BTreeMap::new();
        for (key, value) in read_table(path).map_err(wrong)? {
            let flag = key.replace('_', "-");
            if !settings.iter().any(|(known, _)| *known == flag) {
                return Err(wrong(unknown_key(&key, &value, command, settings)));
            }
            let text = as_flag_value(&value).map_err(|problem| wrong(format!("key {} {problem}", quoted(&key))))?;
            if let Some((other, _)) = values.insert(flag, (key.clone(), text)) {
                return Err(wrong(format!("keys {} and {} are one setting; keep one", quoted(&other), quoted(&key))));
            }
        }
        Ok(Self { path: path.to_owned(), values })
    }

    /// Where the file sets `flag`, in words, and to what.
    pub(super) fn get(&self, flag: &str) -> Option<(String, &str)> {
        let (key, value) = self.values.get(flag)?;
        Some((format!("key {} in {}", quoted(key), self.path.display()), value))
    }
}

fn read_table(path: &Path) -> Result<toml::Table, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read this configuration file: {error}"))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(format!("a configuration file holds at most {}", format_size(MAX_BYTES)));
    }
    // A byte order mark is dropped, and selects UTF-16 if it says so.
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        return Err("this is not text; save it as UTF-8".to_owned());
    }
    text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        format!("line {} is not valid TOML: {}", before.matches('\n').count() + 1, error.message().trim_end())
    })
}

fn unknown_key(key: &str, value: &Value, command: &str, settings: &[(&str, &Arg)]) -> String {
    if value.is_table() {
        return format!("unknown section {}: all keys stand at the top level", quoted(key));
    }
    let typed = key.to_lowercase().replace('_', "-");
    let visible = settings.iter().filter(|(_, arg)| !arg.is_hide_set()).map(|(flag, _)| *flag);
    let nearest = visible.max_by(|a, b| strsim::jaro_winkler(a, &typed).total_cmp(&strsim::jaro_winkler(b, &typed)));
    let hint = nearest.map(|flag| format!("; the nearest known one is {}", quoted(flag))).unwrap_or_default();
    format!("unknown key {} for `tidelog {command}`{hint}", quoted(key))
}

fn as_flag_value(value: &Value) -> Result<String, &'static str> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        Value::Boolean(on) => Ok(on.to_string()),
        Value::Datetime(time) => Ok(time.to_string()),
        Value::Array(items) if items.is_empty() => Err("is an empty list; give it a value or remove it"),
        Value::Array(items) => Ok(items.iter().map(as_flag_value).collect::<Result<Vec<_>, _>>()?.join(",")),
        Value::Table(_) => Err("is a table; write it as a string or a list of strings, as the flag takes it"),
    }
}
