use std::path::Path;

use clap::CommandFactory;

use super::*;
use crate::{Cli, is_setting};

/// Parses a command line of the real program, and returns the matches of its innermost command.
fn parse_line(line: &str, variables: &[(&str, &str)]) -> anyhow::Result<ArgMatches> {
    let arguments: Vec<OsString> = ["tidelog"].into_iter().chain(line.split(' ')).map(Into::into).collect();
    let lookup = |name: &str| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.into());
    let mut matches = parse(Cli::command(), is_setting, &arguments, &lookup)?;
    while let Some((_, inner)) = matches.remove_subcommand() {
        matches = inner;
    }
    Ok(matches)
}

fn parse_with_file(line: &str, variables: &[(&str, &str)], content: impl AsRef<[u8]>) -> anyhow::Result<ArgMatches> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("node.toml");
    std::fs::write(&path, content).unwrap();
    parse_line(line, &[variables, &[("TIDELOG_CONFIG", path.to_str().unwrap())]].concat())
}

fn values(matches: &ArgMatches, id: &str) -> Vec<String> {
    matches.get_raw(id).unwrap().map(|value| value.to_str().unwrap().to_owned()).collect()
}

#[test]
fn the_flag_definitions_are_consistent() {
    Cli::command().debug_assert();
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file_which_beats_the_default() {
    let file = "metadata = 'file:1'\nzone = 'file'\nlisten = 'file:2'\nadvertise = 'file:3'";
    let variables = [("TIDELOG_METADATA", "variable:1"), ("TIDELOG_ZONE", "variable"), ("TIDELOG_ADVERTISE", "")];
    let matches = parse_with_file("broker --metadata flag:1", &variables, file).unwrap();
    let found = ["metadata", "zone", "listen", "advertise"].map(|id| values(&matches, id).concat());
    assert_eq!(found, ["flag:1", "variable", "file:2", "file:3"]);
}

#[test]
fn a_file_is_read_as_people_write_it() {
    let plain = "metadata = ['a:1', 'b:2']\nlisten = 'c:3'\nmax-disk = '1GiB'\n";
    let utf16: Vec<u8> = "\u{feff}".encode_utf16().chain(plain.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let windows = "\u{feff}# a bookie\r\nmetadata = \"a:1, b:2\"\r\nlisten = 'c:3'\r\nmax_disk = 1073741824";
    for content in [plain.as_bytes(), &utf16, windows.as_bytes()] {
        let matches = parse_with_file("bookie", &[], content).unwrap();
        assert_eq!(matches.get_many::<String>("metadata").unwrap().collect::<Vec<_>>(), ["a:1", "b:2"]);
        assert_eq!(matches.get_one::<u64>("max_disk"), Some(&(1 << 30)));
    }
}

#[test]
fn a_switch_can_be_set_and_unset_from_outside() {
    let joins =
        |variables, file| parse_with_file("metadata --id 1 --peers 1=a:1", variables, file).unwrap().get_flag("join");
    assert!(!joins(&[], ""));
    assert!(joins(&[], "join = true"));
    assert!(joins(&[("TIDELOG_JOIN", "1")], ""));
    assert!(!joins(&[("TIDELOG_JOIN", "no")], "join = true"));
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_place() {
    let mistakes = [
        ("data_dri = 'x'", "unknown key \"data_dri\" for `tidelog bookie`; the nearest known one is \"data-dir\""),
        ("[bookie]\nzone = 'a'", "unknown section \"bookie\""),
        ("max_disk = 'lots'", "invalid value \"lots\" for key \"max_disk\" in "),
        ("listen = 7650", "expected HOST:PORT"),
        ("metadata = []", "key \"metadata\" is an empty list"),
        ("zone = { name = 'a' }", "key \"zone\" is a table"),
        ("max-disk = 1\nmax_disk = 2", "are one setting"),
        ("zone = 'a'\nlisten = 127.0.0.1:1", "line 2 is not valid TOML"),
    ];
    for (content, expected) in mistakes {
        let error = parse_with_file("bookie --metadata a:1 --listen b:2", &[], content).unwrap_err();
        let message = error.to_string();
        assert!(error.is::<Usage>() && message.contains(expected) && message.contains("node.toml"), "{message}");
    }
}

#[test]
fn a_wrong_variable_is_named_unless_a_flag_overrides_it() {
    let variables = [("TIDELOG_LISTEN", "tcp://a:1")];
    let message = parse_line("dev", &variables).unwrap_err().to_string();
    assert!(message.starts_with("invalid value \"tcp://a:1\" for TIDELOG_LISTEN: expected HOST:PORT"), "{message}");
    assert_eq!(values(&parse_line("dev --listen a:1", &variables).unwrap(), "listen"), ["a:1"]);
}

#[test]
fn help_names_each_variable_whatever_is_wrong_with_the_settings() {
    let help = parse_line("bookie --help", &[("TIDELOG_CONFIG", "/missing")]).unwrap_err().to_string();
    assert!(help.contains("TIDELOG_MAX_DISK") && help.contains("--config <FILE>"), "{help}");
}

#[test]
fn the_example_deployment_is_complete_and_its_roles_find_each_other() {
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/systemd");
    let machine = std::fs::read_to_string(deploy.join("machine.env")).unwrap();
    let variables: Vec<_> =
        machine.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('=')).collect();
    let [metadata, bookie, broker] = ["metadata", "bookie", "broker"].map(|role| {
        parse_with_file(role, &variables, std::fs::read(deploy.join(format!("{role}.toml"))).unwrap()).unwrap()
    });
    let peers: Vec<_> = metadata.get_many::<(u64, String)>("peers").unwrap().map(|peer| peer.1.clone()).collect();
    for member in [bookie, broker] {
        assert_eq!(values(&member, "metadata"), peers);
        assert!(member.contains_id("advertise") && member.contains_id("zone"));
    }
}

#[test]
fn a_client_command_takes_its_server_and_nothing_else_from_outside() {
    let variables = [("TIDELOG_SERVER", "a:1,b:2"), ("TIDELOG_JSON", "true")];
    for line in ["topic list", "consume orders"] {
        let matches = parse_line(line, &variables).unwrap();
        assert_eq!(values(&matches, "server"), ["a:1", "b:2"]);
        assert!(!matches.get_flag("json"));
        assert_eq!(values(&parse_with_file(line, &[], "server = ['c:3']").unwrap(), "server"), ["c:3"]);
        assert_eq!(values(&parse_line(&format!("{line} --server d:4"), &variables).unwrap(), "server"), ["d:4"]);
    }
}
