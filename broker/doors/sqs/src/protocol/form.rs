//! The query protocol's form, in which names are paths and lists are numbered.
//!
//! `MessageAttribute.1.Name=a&MessageAttribute.1.Value.DataType=String` becomes
//! `{"MessageAttributes": {"a": {"DataType": "String"}}}`.

use serde_json::{Map, Value};

use crate::fault::{Fault, Faulty, shown};

/// A full batch has 400 or so.
const PAIRS: usize = 2_000;

/// The longest path is that of a value in an attribute of an entry.
const DEPTH: usize = 6;

/// What a numbered name stands for: a list, or a map whose entries have their key under this name.
const COLLECTIONS: [(&str, &str, Option<&str>); 16] = [
    ("Attribute", "Attributes", Some("Name")),
    ("Attributes", "Attributes", Some("Name")),
    ("MessageAttribute", "MessageAttributes", Some("Name")),
    ("MessageSystemAttribute", "MessageSystemAttributes", Some("Name")),
    ("Tag", "Tags", Some("Key")),
    ("Tags", "Tags", Some("Key")),
    ("AttributeName", "AttributeNames", None),
    ("MessageAttributeName", "MessageAttributeNames", None),
    ("MessageSystemAttributeName", "MessageSystemAttributeNames", None),
    ("MessageSystemAttributeNames", "MessageSystemAttributeNames", None),
    ("TagKey", "TagKeys", None),
    ("AWSAccountId", "AWSAccountIds", None),
    ("ActionName", "Actions", None),
    ("SendMessageBatchRequestEntry", "Entries", None),
    ("DeleteMessageBatchRequestEntry", "Entries", None),
    ("ChangeMessageVisibilityBatchRequestEntry", "Entries", None),
];

/// The parameters in some `parts` of a request, in the shapes of the JSON protocol.
pub(crate) fn read<const N: usize>(parts: [&[u8]; N]) -> Faulty<Value> {
    // The parser would put other characters in the place of such bytes.
    if parts.iter().any(|part| percent_encoding::percent_decode(part).decode_utf8().is_err()) {
        return Err(Fault::invalid("The request is not UTF-8 text."));
    }
    let mut tree = Map::new();
    for (count, (path, value)) in parts.into_iter().flat_map(form_urlencoded::parse).enumerate() {
        if count == PAIRS {
            return Err(Fault::invalid(format!("A request may have at most {PAIRS} parameters.")));
        }
        insert(&mut tree, &path, value.into_owned(), DEPTH).ok_or_else(|| {
            Fault::invalid(format!("The parameter {} is given twice, or is nested too deeply.", shown(&path)))
        })?;
    }
    reshape(Value::Object(tree))
}

fn insert(tree: &mut Map<String, Value>, path: &str, value: String, depth: usize) -> Option<()> {
    match path.split_once('.') {
        Some((first, rest)) => {
            let branch = tree.entry(first).or_insert_with(|| Map::new().into()).as_object_mut()?;
            insert(branch, rest, value, depth.checked_sub(1).filter(|left| *left > 0)?)
        }
        None => tree.insert(path.to_owned(), value.into()).is_none().then_some(()),
    }
}

fn reshape(node: Value) -> Faulty<Value> {
    let Value::Object(members) = node else { return Ok(node) };
    let member = |(name, value): (String, Value)| match COLLECTIONS.iter().find(|(its, ..)| *its == name) {
        None => Ok((name, reshape(value)?)),
        Some((_, plural, None)) => Ok(((*plural).to_owned(), elements(value)?.into())),
        Some((_, plural, Some(key))) => {
            let entry = |mut entry: Value| match entry.as_object_mut().map(|it| (it.remove(*key), it.remove("Value"))) {
                Some((Some(Value::String(key)), value)) => Ok((key, value.unwrap_or_else(|| "".into()))),
                _ => Err(Fault::missing(&format!("{name}.{key}"))),
            };
            Ok(((*plural).to_owned(), elements(value)?.into_iter().map(entry).collect::<Faulty<_>>()?))
        }
    };
    // An empty list has no numbered names. SDKs send it as one name without a value, in the singular or the plural.
    let is_empty = |(name, value): &(String, Value)| {
        value == "" && COLLECTIONS.iter().any(|(singular, plural, _)| name == singular || name == plural)
    };
    members.into_iter().filter(|it| !is_empty(it)).map(member).collect()
}

/// In order of their numbers. A single element needs none.
fn elements(node: Value) -> Faulty<Vec<Value>> {
    match node {
        Value::Object(members) if members.keys().all(|name| name.parse::<u32>().is_ok()) => {
            let mut numbered = Vec::from_iter(members);
            numbered.sort_by_key(|(number, _)| number.parse::<u32>().ok());
            numbered.into_iter().map(|(_, element)| reshape(element)).collect()
        }
        single => Ok(vec![reshape(single)?]),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_form_gets_the_shapes_of_json() {
        let entry = "SendMessageBatchRequestEntry";
        let body = format!(
            "{entry}.10.Id=b&{entry}.2.Id=a&{entry}.2.MessageAttribute.1.Name=x.y\
             &{entry}.2.MessageAttribute.1.Value.StringValue=1+%2B+1&AttributeName=All&Tag.Key=k"
        );
        let entries = json!([{"Id": "a", "MessageAttributes": {"x.y": {"StringValue": "1 + 1"}}}, {"Id": "b"}]);
        assert_eq!(
            read([b"Action=X", body.as_bytes()]).unwrap(),
            json!({"Action": "X", "Entries": entries, "AttributeNames": ["All"], "Tags": {"k": ""}})
        );
    }

    #[test]
    fn an_empty_list_is_absent_and_hides_no_other() {
        let form = b"Entries=&TagKey=&MessageAttributeNames=&AttributeNames=&AttributeName.1=All&MessageBody=";
        assert_eq!(read([form]).unwrap(), json!({"AttributeNames": ["All"], "MessageBody": ""}));
    }

    #[test]
    fn a_form_that_is_ambiguous_or_too_much_is_refused() {
        let many = String::from_iter((0..=PAIRS).map(|number| format!("a{number}=&")));
        let refused = [
            ("a=1&a=2", "twice"),
            ("a=1&a.b=2", "twice"),
            ("a.b.c.d.e.f.g=1", "deeply"),
            ("a=%FF", "UTF-8"),
            (&many, "at most"),
        ];
        for (form, cause) in refused {
            assert!(read([form.as_bytes()]).unwrap_err().message.contains(cause), "{cause}");
        }
    }
}
