//! Finds the column or the JSON field that a flag names.

use tidelog_proto::units::quoted;

/// The place of `wanted` among `names`. If no name is spelled just so, one will do that differs only in case, or in
/// what it has between its words: `order_id` finds `Order ID`. Several such names are an error.
pub(super) fn find<'a>(names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Result<Option<usize>, String> {
    if let Some(exact) = names.clone().position(|name| name == wanted) {
        return Ok(Some(exact));
    }
    let mut alike = names.enumerate().filter(|(_, name)| folded(name).eq(folded(wanted)));
    match (alike.next(), alike.next()) {
        (Some((_, one)), Some((_, other))) => {
            let [wanted, one, other] = [wanted, one, other].map(quoted);
            Err(format!("{wanted} could mean {one} or {other}; give --key-field one of those"))
        }
        (only, _) => Ok(only.map(|(place, _)| place)),
    }
}

fn folded(name: &str) -> impl Iterator<Item = char> {
    name.chars().map(|char| if char.is_whitespace() || char == '-' { '_' } else { char }).flat_map(char::to_lowercase)
}
