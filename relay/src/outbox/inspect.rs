//! Checks an outbox's tables, so that a mistake is named at the start and not met in the middle of a round.

use super::columns::{Column, Columns, Content};
use super::{Layout, Name, Outbox};
use crate::postgres::Session;
use crate::{Error, Result};

const INTEGERS: [&str; 3] = ["bigint", "integer", "smallint"];
const RUN_INIT: &str = "run `tidelog relay init` with the same flags";

impl Outbox {
    /// Finds and checks the outbox, and gives it an id if it has none.
    pub(crate) async fn open(session: &Session, layout: &Layout) -> Result<Self> {
        let Some((oid, layout)) = locate(session, layout).await? else {
            let (table, database) = (&layout.table, session.value::<String>("SELECT current_database()", &[]).await?);
            return Err(Error::Setup(format!(
                "database {database:?} has no table {table}; {RUN_INIT} to create it, or name yours with --table and \
                 --schema, in its exact case and without SQL's quoting"
            )));
        };
        let (table, aside, registry) = (layout.table_sql(), layout.aside_sql(), layout.registry_sql());
        // First, so that a change in the middle of what follows is noticed too.
        let column_types = session.value(&format!("SELECT {}", column_types(oid)), &[]).await?;
        let encoding: String = session.value("SELECT current_setting('server_encoding')", &[]).await?;
        let text = if encoding == "SQL_ASCII" { Content::Unconverted } else { Content::Text };
        let [topic, key, body, headers] = columns(session, oid, &layout, text).await?;
        check_privileges(session, &table, &["SELECT", "DELETE"]).await?;
        check_privileges(session, &registry, &["SELECT", "INSERT", "UPDATE"]).await?;
        check_privileges(session, &aside, &["SELECT", "INSERT", "UPDATE", "DELETE"]).await?;

        // A table that is made anew, or copied with its database, is another outbox, and does not inherit the id.
        let register = format!(
            "INSERT INTO {registry} AS known (outbox) VALUES ($1::oid) ON CONFLICT (outbox) DO UPDATE
             SET id = DEFAULT, database = DEFAULT, captured_by = NULL WHERE known.database <> current_database()"
        );
        session.rows(&register, &[&oid]).await?;
        let id: String =
            session.value(&format!("SELECT id::text FROM {registry} WHERE outbox = $1::oid"), &[&oid]).await?;
        let database: u32 =
            session.value("SELECT oid FROM pg_database WHERE datname = current_database()", &[]).await?;

        let is_stamped = "
            SELECT count(*) = 2 FROM pg_attribute
            WHERE (attrelid, attname) IN (($1, 'tidelog_stamp'), (to_regclass($2), 'stamp'))";
        let is_stamped = session.value(is_stamped, &[&oid, &aside]).await?;
        let stamp = |column| format!("coalesce({}::text, '{id}')", if is_stamped { column } else { "NULL" });
        Ok(Self {
            columns: Columns { topic, key, body, headers, stamp: stamp("tidelog_stamp") },
            aside_columns: Columns::of_aside(text, stamp("stamp")),
            id_column: layout.id.sql(),
            slot: format!("tidelog_{database}_{oid}"),
            is_utf8: encoding == "UTF8",
            oid,
            id,
            table,
            aside,
            registry,
            column_types,
            layout,
            is_stamped,
        })
    }

    /// Fails if a later insert may get a lower id, since ids are all that polling knows of order.
    pub(crate) async fn check_ids_rise(&self, session: &Session) -> Result<()> {
        let unfit = "
            SELECT seqrelid::regclass::text FROM pg_sequence
            WHERE seqrelid = to_regclass(pg_get_serial_sequence($1, (parse_ident($2))[1]))
              AND (seqcache > 1 OR seqincrement < 0 OR seqcycle)";
        match session.column::<String>(unfit, &[&self.table, &self.id_column]).await?.pop() {
            None => Ok(()),
            Some(sequence) => Err(Error::Setup(format!(
                "the ids of {} do not always rise, so rows would lose their order; run: ALTER SEQUENCE {sequence} \
                 INCREMENT 1 CACHE 1 NO CYCLE",
                self.table
            ))),
        }
    }

    /// The name of the publication that `relay init` made, and what identifies the outbox's membership in it.
    pub(crate) async fn publication(&self, session: &Session) -> Result<(String, u32)> {
        check_wal_level(session).await?;
        let find = "
            SELECT p.pubname::text, r.oid,
                (p.pubinsert AND p.pubviaroot AND r.prqual IS NULL AND r.prattrs::text IN (
                    SELECT attnum::text FROM pg_attribute
                    WHERE attrelid = $1 AND attname IN ('tidelog_stamp', (parse_ident($2))[1]))) IS TRUE
            FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
            WHERE r.prrelid = $1 AND starts_with(p.pubname, 'tidelog_') ORDER BY r.oid";
        let why = match session.row(find, &[&self.oid, &self.id_column]).await? {
            Some(found) if found.get(2) => return Ok((found.get(0), found.get(1))),
            Some(found) => {
                format!("publication {:?} has other settings than it needs; drop it, and", found.get::<_, &str>(0))
            }
            None => format!("table {} has no publication for --mode cdc;", self.table),
        };
        Err(Error::Setup(format!("{why} {RUN_INIT}")))
    }
}

/// An expression for the types of a table's columns. What is worked out from them is stale once it has another value.
pub(crate) fn column_types(table: u32) -> String {
    format!("ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = '{table}' AND attnum > 0 ORDER BY attnum)")
}

pub(super) async fn check_wal_level(session: &Session) -> Result<()> {
    match session.value::<String>("SELECT current_setting('wal_level')", &[]).await?.as_str() {
        "logical" => Ok(()),
        level => Err(Error::Setup(format!(
            "--mode cdc needs wal_level = logical, and the server has {level}; run `ALTER SYSTEM SET wal_level = \
             logical` and restart it, or use --mode poll, which needs no setting"
        ))),
    }
}

/// The table's oid, and the layout with the schema that it is in.
pub(super) async fn locate(session: &Session, layout: &Layout) -> Result<Option<(u32, Layout)>> {
    let find = "
        SELECT c.oid, n.nspname::text, c.relkind IN ('r', 'p') AND c.relpersistence = 'p'
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = to_regclass($1)";
    let Some(found) = session.row(find, &[&layout.table_sql()]).await? else { return Ok(None) };
    if !found.get::<_, bool>(2) {
        let table = &layout.table;
        return Err(Error::Setup(format!(
            "{table} is not a logged table; name one that survives a crash with --table"
        )));
    }
    Ok(Some((found.get(0), Layout { schema: Some(Name(found.get(1))), ..layout.clone() })))
}

/// The columns of the topic, the key, the body and the headers. `text` is how this database's text is taken.
async fn columns(session: &Session, oid: u32, layout: &Layout, text: Content) -> Result<[Column; 4]> {
    let list = "
        SELECT a.attname::text, coalesce(nullif(t.typbasetype, 0), t.oid)::regtype::text, a.attnotnull AND EXISTS (
            SELECT FROM pg_index WHERE indrelid = a.attrelid AND indkey[0] = a.attnum AND indnkeyatts = 1
                AND indisunique AND indisvalid AND indpred IS NULL)
        FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
        WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum";
    let (listed, table) = (session.rows(list, &[&oid]).await?, layout.table_sql());
    let find = |name: &Name, flag: &str| {
        listed.iter().find(|column| column.get::<_, &str>(0) == name.0).ok_or_else(|| {
            let names: Vec<_> = listed.iter().map(|column| Name(column.get(0)).to_string()).collect();
            let names = names.join(", ");
            Error::Setup(format!("table {table} has no column {name}; add it, or give --{flag}-column one of {names}"))
        })
    };
    let id = find(&layout.id, "id")?;
    if !INTEGERS.contains(&id.get(1)) || !id.get::<_, bool>(2) {
        return Err(Error::Setup(format!(
            "column {} of {table} is not an integer that is unique and NOT NULL; name one with --id-column, such as \
             after: ALTER TABLE {table} ADD relay_id bigint GENERATED ALWAYS AS IDENTITY UNIQUE",
            layout.id
        )));
    }
    let column = |name: &Name, flag: &str| {
        let is_bytes = find(name, flag)?.get::<_, &str>(1) == "bytea";
        Ok::<_, Error>(Column { sql: name.sql(), content: if is_bytes { Content::Bytes } else { text } })
    };
    let headers = match column(&layout.headers_or_default(), "headers") {
        Err(_) if layout.headers.is_none() => Column { sql: "NULL".into(), content: text },
        found => found?,
    };
    Ok([column(&layout.topic, "topic")?, column(&layout.key, "key")?, column(&layout.body, "body")?, headers])
}

async fn check_privileges(session: &Session, table: &str, privileges: &[&str]) -> Result<()> {
    let ask = "
        SELECT bool_and(has_table_privilege(to_regclass($1), privilege)), quote_ident(current_user)
        FROM unnest($2::text[]) privilege";
    match session.row(ask, &[&table, &privileges]).await?.map(|answer| (answer.get(0), answer.get::<_, String>(1))) {
        Some((Some(true), _)) => Ok(()),
        Some((Some(false), user)) => {
            let grant = format!("GRANT {} ON {table} TO {user}", privileges.join(", "));
            Err(Error::Setup(format!("the user lacks a privilege; run: {grant}")))
        }
        _ => Err(Error::Setup(format!("the relay's own table {table} is missing; {RUN_INIT}"))),
    }
}
