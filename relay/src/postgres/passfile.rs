//! The password file: lines of `host:port:database:user:password`, where `*` matches anything and `\` escapes.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

const MAX_BYTES: u64 = 1 << 20;

/// The password for a host, port, database and user. It is read for each connection, so it can be changed at any time.
pub(super) fn look_up(path: &Path, wanted: [&str; 4]) -> Option<String> {
    let file = File::open(path).ok()?;
    if file.metadata().ok()?.permissions().mode() & 0o077 != 0 {
        tracing::warn!("{} is ignored, because others may read it; run chmod 600 on it", path.display());
        return None;
    }
    let mut text = String::new();
    file.take(MAX_BYTES).read_to_string(&mut text).ok()?;
    find(&text, wanted)
}

pub(crate) fn find(text: &str, wanted: [&str; 4]) -> Option<String> {
    text.lines().filter(|line| !line.starts_with('#')).map(fields).find_map(|fields| {
        let matches = fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        fields.into_iter().nth(wanted.len()).filter(|_| matches)
    })
}

fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            '\\' => field.extend(characters.next()),
            ':' => fields.push(std::mem::take(&mut field)),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_that_matches_has_the_password() {
        let text = "#db:5432:shop:ann:old\ndb:5432\ndb:*:shop:ann:a\\:b\r\n*:*:*:ann:other\n";
        assert_eq!(find(text, ["db", "5432", "shop", "ann"]).unwrap(), "a:b");
        assert_eq!(find(text, ["db", "5432", "mail", "ann"]).unwrap(), "other");
        assert_eq!(find(text, ["db", "5432", "shop", "bob"]), None);
    }
}
