//! `relay init`: the SQL that makes an outbox. It is safe to run again, and leaves an existing table as it is.

use tidelog_env::Env;

use super::inspect::{check_wal_level, locate};
use super::{Layout, Mode, Outbox};
use crate::Result;
use crate::postgres::{Database, Session, literal};

/// The type of a new outbox's body.
#[derive(Clone, Copy, Debug)]
pub enum BodyType {
    /// Published as UTF-8.
    Text,
    /// Published as it was written.
    Json,
    /// Published as PostgreSQL prints it.
    Jsonb,
    /// Published byte for byte.
    Bytea,
}

/// Runs [`init_sql`] and checks the outcome, as one transaction. Returns the table's full name.
pub async fn init(env: &Env, database: &Database, layout: &Layout, mode: Mode, body: BodyType) -> Result<String> {
    let session = Session::open(env, database).await?;
    if mode == Mode::Cdc {
        check_wal_level(&session).await?;
    }
    // Services that start together each run this, and `IF NOT EXISTS` does not stand a race.
    session.script("BEGIN; SELECT pg_advisory_xact_lock(hashtext('tidelog relay init'))").await?;
    let layout = locate(&session, layout).await?.map_or_else(|| layout.clone(), |(_, found)| found);
    session.script(&tables(&layout, body)).await?;
    let outbox = Outbox::open(&session, &layout).await?;
    session.script(&signal(&layout, mode)).await?;
    session.script("COMMIT").await?;
    Ok(outbox.table)
}

/// The statements for a migration.
pub fn init_sql(layout: &Layout, mode: Mode, body: BodyType) -> String {
    format!("{}\n\n{}", tables(layout, body), signal(layout, mode))
}

fn tables(layout: &Layout, body_type: BodyType) -> String {
    let (table, aside, registry) = (layout.table_sql(), layout.aside_sql(), layout.registry_sql());
    let [id, topic, key, body] = [&layout.id, &layout.topic, &layout.key, &layout.body].map(|name| name.sql());
    let headers = layout.headers_or_default().sql();
    let body_type = match body_type {
        BodyType::Text => "text",
        BodyType::Json => "json",
        BodyType::Jsonb => "jsonb",
        BodyType::Bytea => "bytea",
    };
    format!(
        "\
-- A row here is a message to publish. The relay deletes it once that is confirmed.
CREATE TABLE IF NOT EXISTS {table} (
    {id} bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    {topic} text NOT NULL,
    {key} text,
    {body} {body_type},
    {headers} jsonb
) WITH (vacuum_truncate = false); -- Truncating would lock writers out.

-- Each outbox's own id, which its message ids start with.
CREATE TABLE IF NOT EXISTS {registry} (
    outbox regclass PRIMARY KEY,
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    database name NOT NULL DEFAULT current_database(),
    captured_by oid
);

-- Rows that cannot be published, with the reason, and without one the later rows of their keys.
CREATE TABLE IF NOT EXISTS {aside} (
    position bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    outbox regclass NOT NULL,
    id bigint NOT NULL,
    topic text,
    key bytea,
    body bytea,
    headers text,
    reason text,
    since timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX IF NOT EXISTS tidelog_aside_key ON {aside} (outbox, sha256(key), position) WHERE key IS NOT NULL;"
    )
}

/// What tells the relay of new rows.
fn signal(layout: &Layout, mode: Mode) -> String {
    let (table, function) = (layout.table_sql(), layout.beside("tidelog_notify"));
    let (table_text, id_text) = (literal(&table), literal(&layout.id.0));
    match mode {
        Mode::Poll => format!(
            "\
-- Wakes the relay when a transaction with new rows commits.
CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('tidelog_' || TG_RELID, '');
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER tidelog_notify AFTER INSERT ON {table} EXECUTE FUNCTION {function}();"
        ),
        Mode::Cdc => {
            let block = dollar_quoted(&format!(
                "
BEGIN
    IF NOT EXISTS (
        SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
        WHERE r.prrelid = {table_text}::regclass AND starts_with(p.pubname, 'tidelog_')
    ) THEN
        EXECUTE format(
            'CREATE PUBLICATION %I FOR TABLE %s (%I) WITH (publish = insert, publish_via_partition_root)',
            'tidelog_' || left(gen_random_uuid()::text, 8), {table_text}, {id_text});
    END IF;
END "
            ));
            format!(
                "\
-- Streams the id of each new row to the relay, so writers need not notify it.
DO {block};
DROP TRIGGER IF EXISTS tidelog_notify ON {table};"
            )
        }
    }
}

/// Quotes `code` with a tag that no name in it can end.
fn dollar_quoted(code: &str) -> String {
    let mut tags = (0..).map(|length| format!("${}$", "x".repeat(length)));
    let tag = tags.find(|tag| !code.contains(tag)).expect("some tag is longer than the code");
    format!("{tag}{code}{tag}")
}
