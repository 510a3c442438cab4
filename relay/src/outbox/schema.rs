//! `relay init`: the SQL that makes an outbox. It is safe to run again. An existing table only gains a column.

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
    session.script(&stamps(&layout)).await?;
    session.script(&signal(&layout, mode)).await?;
    session.script("COMMIT").await?;
    Ok(outbox.table)
}

/// The statements for a migration.
pub fn init_sql(layout: &Layout, mode: Mode, body: BodyType) -> String {
    [tables(layout, body), stamps(layout), signal(layout, mode)].join("\n\n")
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
    {headers} jsonb,
    tidelog_stamp uuid NOT NULL DEFAULT gen_random_uuid() -- The message id starts with it.
) WITH (vacuum_truncate = false); -- Truncating would lock writers out.

-- Each outbox's own id, and whether its replication slot can be trusted.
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
    since timestamptz NOT NULL DEFAULT now(),
    stamp uuid
);
CREATE INDEX IF NOT EXISTS tidelog_aside_key ON {aside} (outbox, sha256(key), position) WHERE key IS NOT NULL;"
    )
}

/// Adds stamps to tables that have none: the service's own, or those of version 1. No table is rewritten, and one that
/// has them is not locked.
pub(super) fn stamps(layout: &Layout) -> String {
    let (table, aside, registry) = (layout.table_sql(), layout.aside_sql(), layout.registry_sql());
    let (table_text, aside_text, id_text) = (literal(&table), literal(&aside), literal(&layout.id.0));
    let index = stamp_index(layout);
    let block = dollar_quoted(&format!(
        "
DECLARE
    target regclass := {table_text};
    listed record;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = target AND attname = 'tidelog_stamp') THEN
        -- The rows that are there may have been published already, under the outbox's id.
        EXECUTE format('ALTER TABLE %s ADD tidelog_stamp uuid NOT NULL DEFAULT %L', target, coalesce(
            (SELECT id FROM {registry} WHERE outbox = target AND database = current_database()), gen_random_uuid()));
        ALTER TABLE {table} ALTER tidelog_stamp SET DEFAULT gen_random_uuid();
    END IF;
    IF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = {aside_text}::regclass AND attname = 'stamp') THEN
        ALTER TABLE {aside} ADD stamp uuid;
    END IF;
    -- A publication of ids becomes one of stamps, and its slot goes on from where it is.
    FOR listed IN
        SELECT p.oid AS publication, p.pubname, r.oid AS membership
        FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
        JOIN pg_attribute a ON a.attrelid = r.prrelid AND a.attnum::text = r.prattrs::text
        WHERE r.prrelid = target AND starts_with(p.pubname, 'tidelog_') AND a.attname = {id_text}
    LOOP
        EXECUTE format('ALTER PUBLICATION %I SET TABLE %s (tidelog_stamp)', listed.pubname, target);
        UPDATE {registry}
        SET captured_by = (SELECT oid FROM pg_publication_rel WHERE prpubid = listed.publication AND prrelid = target)
        WHERE outbox = target AND captured_by = listed.membership;
        {index}
    END LOOP;
END "
    ));
    format!("-- Gives stamps to the rows of an outbox that has none.\nDO {block};")
}

/// PL/pgSQL that makes the index by which the rows that the stream names are found. The outbox is `target`.
fn stamp_index(layout: &Layout) -> String {
    format!(
        "IF NOT EXISTS (
            SELECT FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0]
            WHERE indrelid = target AND attname = 'tidelog_stamp'
        ) THEN
            CREATE INDEX ON {} (tidelog_stamp);
        END IF;",
        layout.table_sql()
    )
}

/// The function of the trigger for polling.
pub(super) fn notify_function(layout: &Layout) -> String {
    format!(
        "\
-- Wakes the relay when a transaction with new rows commits. One that has notified cannot be prepared, so where
-- two-phase commit is enabled the relay looks more often instead.
CREATE OR REPLACE FUNCTION {}() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('max_prepared_transactions') = '0' THEN
        PERFORM pg_notify('tidelog_' || TG_RELID, '');
    END IF;
    RETURN NULL;
END $$;",
        layout.beside("tidelog_notify")
    )
}

/// What tells the relay of new rows.
fn signal(layout: &Layout, mode: Mode) -> String {
    let table = layout.table_sql();
    match mode {
        Mode::Poll => format!(
            "{}\nCREATE OR REPLACE TRIGGER tidelog_notify AFTER INSERT ON {table} EXECUTE FUNCTION {}();",
            notify_function(layout),
            layout.beside("tidelog_notify")
        ),
        Mode::Cdc => {
            let (table_text, index) = (literal(&table), stamp_index(layout));
            let block = dollar_quoted(&format!(
                "
DECLARE
    target regclass := {table_text};
BEGIN
    IF NOT EXISTS (
        SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
        WHERE r.prrelid = target AND starts_with(p.pubname, 'tidelog_')
    ) THEN
        EXECUTE format(
            'CREATE PUBLICATION %I FOR TABLE %s (tidelog_stamp) WITH (publish = insert, publish_via_partition_root)',
            'tidelog_' || left(gen_random_uuid()::text, 8), target);
        {index}
    END IF;
END "
            ));
            format!(
                "\
-- Streams the stamp of each new row to the relay, so writers need not notify it. A column that a publication lists
-- cannot change its type, which is why it lists none of the service's.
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
