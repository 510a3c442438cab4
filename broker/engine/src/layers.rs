//! Keeps imports pointing down.

use std::path::Path;

/// From the bottom up. Each may import from those before it, so there can be no circle.
const LAYERS: &[&str] = &[
    "catalogs",
    "identity",
    "signing",
    "config",
    "group_topics",
    "metrics",
    "offset_set",
    "returned",
    "timing",
    "traces",
    "journal",
    "log_state",
    "partition",
    "routing",
    "queue",
    "coordinator",
    "access",
    "services::topics",
    "services::publishing",
    "services::reading",
    "services::groups",
    "services::subscriptions",
    "services::deletions",
    "services::sqs",
    "services::transactions",
    "services::cluster",
    "services::tokens",
    "services::peers",
    "services::monitoring",
    "services",
    "engine",
    "fuzzing",
];

fn layer_of(path: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| format!("{path}::").starts_with(&format!("{layer}::")))
}

/// The paths within this crate that the source of `module` names, from the crate's root.
fn paths_in(module: &str, source: &str) -> Vec<String> {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<String>();
    let in_tests = code.find("mod tests {").unwrap_or(usize::MAX);
    let starts = code.match_indices("crate::").chain(code.match_indices("super::"));
    let mut paths = Vec::new();
    for (at, _) in starts.filter(|(at, _)| !code[..*at].ends_with("::")) {
        let mut base: Vec<_> = module.split("::").chain((at > in_tests).then_some("tests")).collect();
        let mut rest = code[at..].strip_prefix("crate::").inspect(|_| base.clear()).unwrap_or(&code[at..]);
        while let Some(after) = rest.strip_prefix("super::") {
            (rest, _) = (after, base.pop());
        }
        let is_in_path = |c: char| c.is_alphanumeric() || "_:".contains(c);
        let (stem, after) = rest.split_at(rest.find(|c| !is_in_path(c)).unwrap_or(rest.len()));
        let names = after.strip_prefix('{').and_then(|list| list.split('}').next()).unwrap_or_default();
        let base: String = base.iter().map(|name| format!("{name}::")).collect();
        paths.extend(names.split(',').map(|name| format!("{base}{stem}{}", name.trim())));
    }
    paths
}

/// What is wrong with the imports of a module. A name at the crate's root could stand for anything, so it counts too.
fn faults(module: &str, source: &str) -> Vec<String> {
    let Some(own) = layer_of(module) else { return vec![format!("{module} is in no layer")] };
    let upward = paths_in(module, source).into_iter().filter(|path| layer_of(path).is_none_or(|layer| layer > own));
    upward.filter(|path| !path.is_empty()).map(|path| format!("{module} imports {path}")).collect()
}

fn faults_under(module: &str, path: &Path) -> Vec<String> {
    if !path.is_dir() {
        return faults(module.trim_end_matches("::mod"), &std::fs::read_to_string(path).unwrap());
    }
    let children = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let named = children.map(|child| (format!("{module}::{}", child.file_stem().unwrap().display()), child));
    let checked = named.filter(|(name, _)| !["::lib", "::layers"].contains(&name.as_str()));
    checked.flat_map(|(name, child)| faults_under(name.trim_start_matches("::"), &child)).collect()
}

#[test]
fn no_module_imports_one_above_it() {
    assert_eq!(faults_under("", &Path::new(env!("CARGO_MANIFEST_DIR")).join("src")), [""; 0]);
}

#[test]
fn an_import_from_above_is_found_however_it_is_written() {
    for (module, source) in [
        ("partition::owner", "use crate::queue::Queues;"),
        ("partition::owner", "use crate::{timing, routing};"),
        ("partition::owner", "fn f() { super::super::queue::f() }"),
        ("partition", "use crate::Engine;"),
        ("services::topics", "use super::groups::Groups;"),
        ("services::groups::seek", "use crate::services::Services;"),
        ("unlisted", ""),
    ] {
        assert_eq!(faults(module, source).len(), 1, "{module}: {source}");
    }
    assert_eq!(
        faults("queue::live", "use super::Hub; use crate::{routing, timing}; mod tests { use super::*; }"),
        [""; 0]
    );
}
