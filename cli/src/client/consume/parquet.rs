//! Writes messages as a Parquet file.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType, DataType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;
use tempfile::TempPath;
use tidelog_client::StoredMessage;
use tidelog_proto::json::{self, Decoded};

/// As in `--json`, a key or a body is in the first of its two columns if it is UTF-8, and in the second if not.
const COLUMNS: &str = "
    optional int64 partition;
    optional int64 offset;
    optional int64 timestamp (TIMESTAMP(MILLIS, true));
    optional binary key (STRING);
    optional binary key_bytes;
    optional binary body (STRING);
    optional binary body_bytes;
    optional binary headers (JSON);
    optional binary id (STRING);
    optional int64 priority;
    optional int64 deliver_at (TIMESTAMP(MILLIS, true));
    optional int64 expires_at (TIMESTAMP(MILLIS, true));
";

/// With a schema registry.
const DECODED_COLUMNS: &str = "
    optional binary key_decoded (JSON);
    optional binary body_decoded (JSON);
    optional binary decode_error (STRING);
";

const GROUP_BYTES: usize = 64 << 20;

/// The file gets its name only once it is whole.
pub(super) struct ParquetFile {
    writer: SerializedFileWriter<File>,
    draft: TempPath,
    path: PathBuf,
    rows: Vec<StoredMessage>,
    /// One for each row, if the file has those columns.
    decoded: Option<Vec<Decoded>>,
    size_bytes: usize,
}

impl ParquetFile {
    pub(super) fn create(path: &Path, is_decoded: bool) -> anyhow::Result<Self> {
        anyhow::ensure!(path.metadata().ok().is_none_or(|present| present.is_file()), "it is no regular file");
        let folder = std::path::absolute(path)?.with_file_name("");
        let (file, draft) =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?.into_parts();
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let schema = format!("message tidelog {{ {COLUMNS} {} }}", if is_decoded { DECODED_COLUMNS } else { "" });
        let writer = SerializedFileWriter::new(file, Arc::new(parse_message_type(&schema)?), Arc::new(properties))?;
        Ok(Self {
            writer,
            draft,
            path: path.to_owned(),
            rows: Vec::new(),
            decoded: is_decoded.then(Vec::new),
            size_bytes: 0,
        })
    }

    pub(super) fn add(&mut self, stored: StoredMessage, decoded: Decoded) -> anyhow::Result<()> {
        self.size_bytes += size_of::<(StoredMessage, Decoded)>() + stored.message.size_bytes() + decoded.size_bytes();
        // A filter may take little of each batch.
        self.rows.push(StoredMessage { message: stored.message.detached(), ..stored });
        if let Some(all) = &mut self.decoded {
            all.push(decoded);
        }
        if self.size_bytes >= GROUP_BYTES { self.write_group() } else { Ok(()) }
    }

    pub(super) fn finish(mut self) -> anyhow::Result<()> {
        if !self.rows.is_empty() {
            self.write_group()?;
        }
        self.writer.into_inner()?.sync_all()?;
        Ok(self.draft.persist(self.path)?)
    }

    fn write_group(&mut self) -> anyhow::Result<()> {
        let (rows, mut writer) = (std::mem::take(&mut self.rows), self.writer.next_row_group()?);
        let mut group = Group { writer: &mut writer, rows: &rows };
        group.numbers(|it| Some(it.partition.into()))?;
        group.numbers(|it| Some(it.offset.0 as i64))?;
        group.numbers(|it| Some(it.message.timestamp?.0))?;
        for is_text in [true, false] {
            group.bytes(|it| it.message.key.clone().filter(|key| str::from_utf8(key).is_ok() == is_text))?;
        }
        for is_text in [true, false] {
            group.bytes(|it| it.message.body.clone().filter(|body| str::from_utf8(body).is_ok() == is_text))?;
        }
        group.bytes(|it| {
            (!it.message.headers.is_empty())
                .then(|| serde_json::json!(json::exported(it))["headers"].to_string().into())
        })?;
        group.bytes(|it| it.message.id.clone().map(Bytes::from))?;
        group.numbers(|it| it.message.priority.map(i64::from))?;
        group.numbers(|it| Some(it.message.deliver_at?.0))?;
        group.numbers(|it| Some(it.message.expires_at?.0))?;
        if let Some(rows) = self.decoded.as_mut().map(std::mem::take) {
            let (mut group, cell) =
                (Group { writer: &mut writer, rows: &rows }, |text: &str| Bytes::from(text.to_owned()));
            group.bytes(|it| it.key.as_ref()?.text().ok().map(cell))?;
            group.bytes(|it| it.body.as_ref()?.text().ok().map(cell))?;
            group.bytes(|it| it.failure().map(cell))?;
        }
        writer.close()?;
        self.size_bytes = 0;
        Ok(())
    }
}

/// Takes its columns in the order of the schema.
struct Group<'a, 'file, Row> {
    writer: &'a mut SerializedRowGroupWriter<'file, File>,
    rows: &'a [Row],
}

impl<Row> Group<'_, '_, Row> {
    fn numbers(&mut self, pick: impl Fn(&Row) -> Option<i64>) -> anyhow::Result<()> {
        self.column::<Int64Type>(pick)
    }

    fn bytes(&mut self, pick: impl Fn(&Row) -> Option<Bytes>) -> anyhow::Result<()> {
        self.column::<ByteArrayType>(|row| pick(row).map(ByteArray::from))
    }

    fn column<T: DataType>(&mut self, pick: impl Fn(&Row) -> Option<T::T>) -> anyhow::Result<()> {
        let cells = Vec::from_iter(self.rows.iter().map(pick));
        let presence = Vec::from_iter(cells.iter().map(|cell| i16::from(cell.is_some())));
        let mut column = self.writer.next_column()?.expect("the schema has a column for each call");
        column.typed::<T>().write_batch(&Vec::from_iter(cells.into_iter().flatten()), Some(&presence), None)?;
        Ok(column.close()?)
    }
}
