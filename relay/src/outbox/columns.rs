//! How the values of a row become the bytes of a message.

/// What a column holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    /// A `bytea`, which is taken as it is.
    Bytes,
    /// Any other type, whose text is converted to UTF-8.
    Text,
    /// Text that is taken in the database's own encoding: `SQL_ASCII` says nothing of what its bytes mean, and other
    /// encodings accept bytes that stand for no character.
    Unconverted,
}

#[derive(Clone)]
pub(super) struct Column {
    pub(super) sql: String,
    pub(super) content: Content,
}

impl Column {
    /// An expression of the type `bytea`.
    pub(super) fn bytes(&self) -> String {
        let sql = &self.sql;
        match self.content {
            Content::Bytes => format!("{sql}::bytea"),
            Content::Text => format!("convert_to({sql}::text, 'UTF8')"),
            Content::Unconverted => format!("convert_to({sql}::text, 'SQL_ASCII')"),
        }
    }

    /// An expression of the type `text`.
    pub(super) fn text(&self) -> String {
        let sql = &self.sql;
        if self.content == Content::Bytes { format!("encode({sql}, 'escape')") } else { format!("{sql}::text") }
    }
}

/// The columns of the outbox, or of the rows that are set aside.
#[derive(Clone)]
pub(super) struct Columns {
    pub(super) topic: Column,
    pub(super) key: Column,
    pub(super) body: Column,
    pub(super) headers: Column,
    /// An expression for the row's stamp, as text.
    pub(super) stamp: String,
}

impl Columns {
    /// `text` is how this database's text is taken.
    pub(super) fn of_aside(text: Content, stamp: String) -> Self {
        let [topic, key, body, headers] =
            [("topic", text), ("key", Content::Bytes), ("body", Content::Bytes), ("headers", text)]
                .map(|(name, content)| Column { sql: name.to_owned(), content });
        Self { topic, key, body, headers, stamp }
    }

    /// Each column, with the part of a message that it holds.
    pub(super) fn parts_mut(&mut self) -> [(&'static str, &mut Column); 4] {
        let Self { topic, key, body, headers, .. } = self;
        [("topic", topic), ("key", key), ("body", body), ("headers", headers)]
    }
}
