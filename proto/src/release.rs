//! What a node runs, so that adjacent releases can run side by side.

/// A release, and what it can read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Release {
    /// For people.
    pub version: String,
    /// The newest data format that it reads. It reads all earlier ones too.
    pub format: u32,
}

impl Release {
    /// The format of the first release is 1. Whatever that release could not read, or would drop from a record that it
    /// rewrites, is written only once the catalog's format has reached this one.
    pub const FORMAT_2: u32 = 2;

    /// Stands for all that nodes store and send each other. Raise it with any change that the release before could not
    /// read, and write the new form only once the catalog's format has reached the new number.
    pub const FORMAT: u32 = Self::FORMAT_2;

    /// This program's.
    pub fn current() -> Self {
        Self { version: env!("CARGO_PKG_VERSION").to_owned(), format: Self::FORMAT }
    }

    /// Fails unless it reads what a cluster of `format` writes.
    pub fn check_reads(&self, format: u32) -> crate::Result<()> {
        let Self { version, format: newest } = self;
        if *newest >= format {
            return Ok(());
        }
        let why = format!(
            "the cluster has moved on to data format {format}, and release {version:?} reads formats up to {newest}; \
             upgrade this node"
        );
        Err(crate::Error::new(crate::ErrorCode::Conflict, why))
    }
}
