//! A program written against a release keeps working. The lists in `cli/compatibility/` name what such a program may
//! use, and these tests hold the product to them. They compare names only, and say nothing of types or meanings.

use std::collections::BTreeSet;
use std::path::Path;

use clap::{Command, CommandFactory};
use serde_json::Value;
use tidelog_proto::ErrorCode;

use crate::{Cli, client, credentials, is_setting, process, settings};

/// While it is set, the tests add what is new to the lists. They never remove anything.
const EXTEND: &str = "EXTEND_LISTS";

type Lines = BTreeSet<String>;

#[test]
fn every_listed_command_flag_and_variable_exists_and_no_other() {
    let variables = process::LOG_VARIABLES.into_iter().chain([credentials::TOKEN_VARIABLE]);
    let mut lines: Lines = variables.chain(client::MESSAGE_VARIABLES).map(str::to_owned).collect();
    add_command(&mut lines, "tidelog", &settings::document_all(Cli::command(), is_setting));
    assert_listed("command-line.txt", &lines);
}

#[test]
fn every_listed_route_parameter_and_field_exists_and_no_other() {
    let description = tidelog_broker::openapi_description();
    let mut lines: Lines =
        ErrorCode::ALL.iter().map(|code| format!("error {} {}", code.name(), code.http_status())).collect();
    for (path, methods) in entries(&description["paths"]) {
        for (method, operation) in entries(methods) {
            add_route(&mut lines, &format!("{path} {}", method.to_uppercase()), operation);
        }
    }
    for (name, schema) in entries(&description["components"]["schemas"]) {
        add_schema(&mut lines, name, schema);
    }
    assert_listed("rest.txt", &lines);
}

/// `...` stands for every subcommand.
fn add_command(lines: &mut Lines, path: &str, command: &Command) {
    lines.insert(path.to_owned());
    lines.extend((1..=command.get_positionals().count()).map(|number| format!("{path} <argument {number}>")));
    for arg in command.get_arguments() {
        let Some(flag) = arg.get_long().filter(|flag| *flag != process::EXIT_WITH_STDIN) else { continue };
        let scope = if arg.is_global_set() && command.has_subcommands() { " ..." } else { "" };
        let line = format!("{path}{scope} --{flag}");
        let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
        if let Some((_, variable)) = help.rsplit_once("[env: ") {
            lines.insert(format!("{line} {}", variable.trim_end_matches(']')));
        }
        lines.insert(line);
    }
    for inner in command.get_subcommands() {
        add_command(lines, &format!("{path} {}", inner.get_name()), inner);
    }
}

fn add_route(lines: &mut Lines, route: &str, operation: &Value) {
    const SCHEMA: &str = "/content/application~1json/schema";
    let in_query = elements(&operation["parameters"]).filter(|parameter| parameter["in"] == "query");
    lines.extend(in_query.map(|parameter| format!("{route} ?{}", parameter["name"].as_str().unwrap())));
    if let Some(schema) = operation["requestBody"].pointer(SCHEMA) {
        add_schema(lines, &format!("{route} takes"), schema);
    }
    for (status, answer) in entries(&operation["responses"]).filter(|(status, _)| *status != "default") {
        let place = format!("{route} gives {status}");
        add_schema(lines, &place, answer.pointer(SCHEMA).unwrap_or(&Value::Null));
        lines.insert(place);
    }
}

/// Adds each field as `place.field`, and each schema that is referred to as `place: Name`.
fn add_schema(lines: &mut Lines, place: &str, schema: &Value) {
    if let Some((_, name)) = schema["$ref"].as_str().and_then(|reference| reference.rsplit_once('/')) {
        lines.insert(format!("{place}: {name}"));
    }
    for (name, field) in entries(&schema["properties"]) {
        let place = format!("{place}.{name}");
        add_schema(lines, &place, field);
        lines.insert(place);
    }
    let parts = ["allOf", "oneOf", "anyOf"].into_iter().flat_map(|key| elements(&schema[key]));
    let contents = ["items", "additionalProperties"].into_iter().filter_map(|key| schema.get(key));
    parts.chain(contents).for_each(|inner| add_schema(lines, place, inner));
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn elements(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn assert_listed(name: &str, present: &Lines) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("compatibility").join(name);
    let listed: Lines = std::fs::read_to_string(&path).unwrap().lines().map(str::to_owned).collect();
    let gone = one_a_line(listed.difference(present));
    assert!(
        gone.is_empty(),
        "programs may use these, and they are gone:\n{gone}\
         Bring them back. Only what no release has had may be deleted from cli/compatibility/{name}."
    );
    if std::env::var_os(EXTEND).is_some() {
        return std::fs::write(&path, one_a_line(present.iter())).unwrap();
    }
    let new = one_a_line(present.difference(&listed));
    assert!(
        new.is_empty(),
        "these are not in cli/compatibility/{name}:\n{new}\
         A release makes them permanent, and no existing command or request may come to need them. To list them, run\n\
         {EXTEND}=1 cargo test -p tidelog --bin tidelog compatibility"
    );
}

fn one_a_line<'a>(lines: impl Iterator<Item = &'a String>) -> String {
    lines.map(|line| format!("{line}\n")).collect()
}
