//! Connection strings in libpq's two forms: `postgres://user@host/db?name=value`, and `name=value name='a value'`.
//!
//! Any part of a malformed string may be a piece of a password, so no error here repeats any of it.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

/// The parameters that are understood, each with the variable that stands in for it.
pub(super) const PARAMETERS: [(&str, &str); 16] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
];

const FORM: &str = "write it as postgres://USER:PASSWORD@HOST:PORT/DATABASE";

/// Values by the names of [`PARAMETERS`]. None is empty.
pub(super) type Parameters = BTreeMap<&'static str, String>;

pub(super) fn parse(text: &str) -> Result<Parameters, String> {
    let text = text.trim();
    let pairs = match ["postgres://", "postgresql://"].iter().find_map(|scheme| text.strip_prefix(scheme)) {
        Some(rest) => url_pairs(rest)?,
        None if text.split('=').next().is_some_and(|start| start.contains(':')) => {
            return Err(format!("it does not start with postgres://; {FORM}"));
        }
        None => keyword_pairs(text)?,
    };
    let mut parameters = Parameters::new();
    for (name, value) in pairs {
        let names = PARAMETERS.map(|(name, _)| name);
        let Some(known) = names.into_iter().find(|known| *known == name) else {
            return Err(format!("it has a parameter that is not one of {}", names.join(", ")));
        };
        if value.contains('\0') {
            return Err(format!("`{known}` has a zero byte in it"));
        }
        if !value.is_empty() {
            parameters.insert(known, value);
        }
    }
    Ok(parameters)
}

fn url_pairs(url: &str) -> Result<Vec<(String, String)>, String> {
    let (authority, rest) = url.split_at(url.find(['/', '?']).unwrap_or(url.len()));
    if rest.contains('@') {
        return Err("it has an @ after the host; in a user or a password, write @ as %40, / as %2F and ? as %3F".into());
    }
    let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (credentials, addresses) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses.split(',').map(host_and_port).unzip();
    let (hosts, ports) = (hosts.join(","), if ports.concat().is_empty() { String::new() } else { ports.join(",") });

    let dbname = path.strip_prefix('/').unwrap_or(path);
    let mut pairs =
        vec![("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", dbname)];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(pair.split_once('=').ok_or("a parameter after the ? has no value; write NAME=VALUE")?);
    }
    let decode = |text| percent_decode_str(text).decode_utf8().map_err(|_| "its %-escapes do not spell UTF-8 text");
    pairs.into_iter().map(|(name, value)| Ok((decode(name)?.into_owned(), decode(value)?.into_owned()))).collect()
}

fn host_and_port(address: &str) -> (&str, &str) {
    match address.strip_prefix('[').and_then(|bracketed| bracketed.split_once(']')) {
        Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
        None => address.split_once(':').unwrap_or((address, "")),
    }
}

fn keyword_pairs(mut text: &str) -> Result<Vec<(String, String)>, String> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let (name, rest) = text.split_once('=').ok_or_else(|| format!("it is not a URL; {FORM}"))?;
        let rest = rest.trim_start();
        let quoted = rest.starts_with('\'');
        let (mut characters, mut value) = (rest[usize::from(quoted)..].chars(), String::new());
        loop {
            match characters.next() {
                None if quoted => return Err("a quoted value does not end".into()),
                None => break,
                Some('\\') => value.extend(characters.next()),
                Some('\'') if quoted => break,
                Some(space) if space.is_whitespace() && !quoted => break,
                Some(character) => value.push(character),
            }
        }
        pairs.push((name.trim().to_owned(), value));
        text = characters.as_str().trim_start();
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn listed(text: &str) -> String {
        parse(text).unwrap().iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn both_forms_are_read() {
        for (text, expected) in [
            ("postgres://", ""),
            ("postgresql://ann:p%2F@ss@db:6432/shop", "dbname=shop|host=db|password=p/@ss|port=6432|user=ann"),
            ("postgres://[::1]:1,b/?sslmode=require", "host=::1,b|port=1,|sslmode=require"),
            ("postgres://a,b", "host=a,b"),
            ("postgres:///shop?host=%2Frun%2Fpostgresql", "dbname=shop|host=/run/postgresql"),
            (r"host = db password='it\'s a:b' user=a\ b", "host=db|password=it's a:b|user=a b"),
        ] {
            assert_eq!(listed(text), expected);
        }
    }

    #[test]
    fn no_error_repeats_a_password() {
        for text in [
            "mysql://ann:hunter2@db",
            "postgres://ann:1/hunter2@db",
            "postgres://ann:1?hunter2@db",
            "postgres://db?password=a&hunter2=b",
            "postgres://db?hunter2",
            "password=a hunter2",
            "password='hunter2",
        ] {
            assert!(!parse(text).unwrap_err().contains("hunter2"), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_password_survives_both_forms(password in "[ -~é]{1,20}") {
            let escaped = percent_encoding::utf8_percent_encode(&password, percent_encoding::NON_ALPHANUMERIC);
            let quoted = password.replace('\\', r"\\").replace('\'', r"\'");
            for text in [format!("postgres://ann:{escaped}@db/shop"), format!("password='{quoted}' host=db")] {
                prop_assert_eq!(&parse(&text).unwrap()["password"], &password);
            }
        }
    }
}
