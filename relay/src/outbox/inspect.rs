//! Checks an outbox's tables, so that a mistake is named at the start and not met in the middle of a round.

use super::rows::{Column, Columns};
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
        let (columns, aside_columns) = columns(session, oid, &layout).await?;
        check_privileges(session, &table, &["SELECT", "DELETE"]).await?;
        check_privileges(session, &registry, &["SELECT", "INSERT", "UPDATE"]).await?;
        check_privileges(session, &aside, &["SELECT", "INSERT", "UPDATE", "DELETE"]).await?;

        // A table that is made anew, or copied with its database, hands out row ids that have been used before. Its
        // messages would be taken for duplicates, so it must not inherit the id.
        let register = format!(
            "INSERT INTO {registry} AS known (outbox) VALUES ($1::oid) ON CONFLICT (outbox) DO UPDATE
             SET id = DEFAULT, database = DEFAULT, captured_by = NULL WHERE known.database <> current_database()"
        );
        session.rows(&register, &[&oid]).await?;
        let id = session.value(&format!("SELECT id::text FROM {registry} WHERE outbox = $1::oid"), &[&oid]).await?;
        let database: u32 =
            session.value("SELECT oid FROM pg_database WHERE datname = current_database()", &[]).await?;
        let slot = format!("tidelog_{database}_{oid}");
        Ok(Self { oid, id, table, id_column: layout.id.sql(), aside, registry, slot, columns, aside_columns })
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
                (p.pubinsert AND p.pubviaroot AND r.prqual IS NULL AND r.prattrs::text = a.attnum::text) IS TRUE
            FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
            JOIN pg_attribute a ON a.attrelid = r.prrelid AND a.attname = (parse_ident($2))[1]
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

/// How to read the outbox, and how to read the rows that are set aside.
async fn columns(session: &Session, oid: u32, layout: &Layout) -> Result<(Columns, Columns)> {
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
        find(name, flag).map(|found| Column { sql: name.sql(), is_bytes: found.get::<_, &str>(1) == "bytea" })
    };
    let headers = match column(&layout.headers_or_default(), "headers") {
        Err(_) if layout.headers.is_none() => Column { sql: "NULL".into(), is_bytes: false },
        found => found?,
    };
    let (topic, key, body) =
        (column(&layout.topic, "topic")?, column(&layout.key, "key")?, column(&layout.body, "body")?);
    let is_unencoded = session.value("SELECT current_setting('server_encoding') = 'SQL_ASCII'", &[]).await?;
    Ok((Columns { topic, key, body, headers, is_unencoded }, Columns::of_aside(is_unencoded)))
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
