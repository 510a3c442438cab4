//! An answer as its fields, each with a path such as `MetadataResponse.topics[orders].partitions[0].leader_epoch`.

use std::collections::{BTreeMap, BTreeSet};

pub(super) type Fields = BTreeMap<String, String>;

/// The first of these that an element has names it in its list, whose order then does not count.
const NAMES: [&str; 13] = [
    "name",
    "topic",
    "topic_name",
    "resource_name",
    "group_id",
    "key",
    "topic_id",
    "partition_index",
    "partition",
    "index",
    "producer_id",
    "api_key",
    "member_id",
];

/// The value of a field that one side lacks.
pub(super) const ABSENT: &str = "absent";

#[derive(Debug)]
pub(super) struct Found {
    pub(super) path: String,
    pub(super) kafka: String,
    pub(super) tidelog: String,
}

impl Found {
    /// The path without the names of elements.
    pub(super) fn field(&self) -> String {
        self.path.split('[').map(|part| part.rsplit(']').next().unwrap()).collect()
    }

    /// Only the first of each kind is reported.
    pub(super) fn kind(&self) -> String {
        let is_code = self.path.ends_with("error_code") || self.kafka.len() + self.tidelog.len() < 7;
        let setting = self.path.split("configs[").nth(1).unwrap_or_default();
        format!("{} {setting} {:?}", self.field(), is_code.then_some((&self.kafka, &self.tidelog)))
    }
}

/// Where two error codes differ, what stands beside them is not compared. Nor is what lies within an element that one lacks.
pub(super) fn compare(kafka: &Fields, tidelog: &Fields) -> Vec<Found> {
    let value = |fields: &Fields, path| fields.get(path).cloned().unwrap_or(ABSENT.to_owned());
    let paths = BTreeSet::from_iter(kafka.keys().chain(tidelog.keys()));
    let found = paths.into_iter().map(|path| Found {
        path: path.clone(),
        kafka: value(kafka, path),
        tidelog: value(tidelog, path),
    });
    let found = Vec::from_iter(found.filter(|it| it.kafka != it.tidelog));
    let causes = Vec::from_iter(found.iter().filter_map(|it| match it.path.strip_suffix(".error_code") {
        _ if it.kafka == ABSENT || it.tidelog == ABSENT => Some((it.path.clone(), it.path.clone())),
        parent => Some((parent?.to_owned(), it.path.clone())),
    }));
    let follows = |it: &Found| {
        causes.iter().any(|(within, cause)| {
            it.path != *cause && it.path.strip_prefix(within).is_some_and(|rest| rest.starts_with(['.', '[']))
        })
    };
    found.into_iter().filter(|it| !follows(it)).collect()
}

/// Reads the form that `{:#?}` gives, which is all that the protocol's types have in common.
pub(super) fn of(pretty: &str) -> Fields {
    let mut lines = pretty.lines().map(|line| line.trim().trim_end_matches(','));
    let (first, mut fields) = (lines.next().unwrap(), Fields::new());
    Value::parse(first, &mut lines).flatten(first.trim_end_matches(" {").to_owned(), &mut fields);
    fields
}

enum Value {
    Plain(String),
    Struct(Vec<(String, Value)>),
    List(Vec<Value>),
}

impl Value {
    fn parse(first: &str, rest: &mut dyn Iterator<Item = &str>) -> Self {
        if !first.ends_with(['{', '[', '(']) {
            return if first == "[]" {
                Self::List(Vec::new())
            } else {
                Self::Plain(first.trim_matches('"').to_owned())
            };
        }
        let mut parts = Vec::new();
        while let Some(line) = rest.next().filter(|line| !["}", "]", ")"].contains(line)) {
            let (name, first) = line.split_once(": ").filter(|_| first.ends_with('{')).unwrap_or(("", line));
            parts.push((name.to_owned(), Self::parse(first, rest)));
        }
        match first.chars().last() {
            Some('{') => Self::Struct(parts),
            Some('[') => Self::List(parts.into_iter().map(|(_, value)| value).collect()),
            _ => parts.remove(0).1,
        }
    }

    fn name(&self) -> Option<&str> {
        let Self::Struct(fields) = self else { return None };
        NAMES.iter().find_map(|wanted| match fields.iter().find(|(name, _)| name == wanted)? {
            (_, Self::Plain(name)) if !["", "None", "00000000-0000-0000-0000-000000000000"].contains(&&**name) => {
                Some(&**name)
            }
            _ => None,
        })
    }

    fn flatten(&self, path: String, fields: &mut Fields) {
        match self {
            Self::Plain(value) => drop(fields.insert(path, value.clone())),
            Self::Struct(parts) => {
                parts.iter().for_each(|(name, value)| value.flatten(format!("{path}.{name}"), fields))
            }
            Self::List(elements) => {
                let mut plain = Vec::new();
                for (place, element) in elements.iter().enumerate() {
                    if let Self::Plain(value) = element {
                        plain.push(&**value);
                        continue;
                    }
                    let path = format!("{path}[{}]", element.name().map_or(place.to_string(), str::to_owned));
                    fields.insert(path.clone(), "present".to_owned());
                    element.flatten(path, fields);
                }
                plain.sort_unstable();
                fields.insert(path, format!("[{}]", plain.join(", ")));
            }
        }
    }
}
