//! A data directory: locked by one process, and marked with whose it is.
//!
//! The mark is the text file `identity`, replaced atomically:
//!
//! ```text
//! tidelog-identity 1        magic and format version
//! role bookie
//! node 8c1f0a6e5b2d4c37     chosen at random with the directory, so a wiped node comes back as a new one
//! cluster 0000000000000000  zero until the node has joined a cluster
//! checksum 5d41402a         CRC-32C of the lines above
//! ```

use std::any::Any;
use std::io;
use std::path::{Path, PathBuf};

use tidelog_env::Env;
use tidelog_env::disk::{self, Disk, UNFINISHED_SUFFIX};

const FILE: &str = "identity";
const MAGIC: &str = "tidelog-identity";
const VERSION: &str = "1";

/// Why a directory cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the data directory {dir}: {problem}")]
pub struct DataDirError {
    /// The directory.
    pub dir: PathBuf,
    /// What is wrong with it.
    pub problem: Problem,
}

/// What is wrong with a data directory.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Problem {
    #[error("another process is using it")]
    Locked,
    #[error("it is not Tidelog's and not empty (it holds {0:?}); name an empty or new directory")]
    Foreign(String),
    #[error("it belongs to `tidelog {found}`, not to `tidelog {wanted}`; give each its own directory")]
    OtherRole { found: String, wanted: String },
    #[error("it belongs to cluster {found:016x}, but this is cluster {wanted:016x}; check the metadata addresses")]
    OtherCluster { found: u64, wanted: u64 },
    #[error("its `{FILE}` file has format version {0:?}, and this release reads version {VERSION}")]
    UnknownVersion(String),
    #[error("its `{FILE}` file is damaged")]
    Damaged,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// An open data directory. It stays locked until this is dropped.
pub struct DataDir {
    path: PathBuf,
    identity: Identity,
    _lock: Box<dyn Any + Send + Sync>,
}

impl DataDir {
    /// Locks the directory of a `role`, creating and marking it if it is missing or empty.
    pub async fn open(env: &Env, path: &Path, role: &str) -> Result<Self, DataDirError> {
        let fresh = Identity { role: role.to_owned(), node: env.random.next_u64().max(1), cluster: 0 };
        let dir = path.to_owned();
        env.on_disk(move |disk| Self::lock_and_identify(disk, dir, fresh))
            .await
            .map_err(|problem| DataDirError { dir: path.to_owned(), problem })
    }

    fn lock_and_identify(disk: &dyn Disk, path: PathBuf, fresh: Identity) -> Result<Self, Problem> {
        disk.create_dir(&path)?;
        let lock = disk.lock(&path).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => Problem::Locked,
            _ => error.into(),
        })?;
        let names = disk.list(&path)?;
        let identity = if names.iter().any(|name| name == FILE) {
            // The process before may have died between its rename and its flush.
            disk.flush_dir(&path)?;
            Identity::parse(&disk::read_file(disk, &path.join(FILE))?)?
        } else {
            let harmless = |name: &str| name == "lost+found" || name.strip_suffix(UNFINISHED_SUFFIX) == Some(FILE);
            if let Some(name) = names.into_iter().find(|name| !harmless(name)) {
                return Err(Problem::Foreign(name));
            }
            disk::replace_file(disk, &path, FILE, fresh.render().as_bytes())?;
            fresh.clone()
        };
        if identity.role != fresh.role {
            return Err(Problem::OtherRole { found: identity.role, wanted: fresh.role });
        }
        Ok(Self { path, identity, _lock: lock })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The random, non-zero number that the directory got when it was created.
    pub fn node(&self) -> u64 {
        self.identity.node
    }

    /// The cluster that the directory belongs to, once it has joined one.
    pub fn cluster(&self) -> Option<u64> {
        Some(self.identity.cluster).filter(|cluster| *cluster != 0)
    }

    /// Durably ties the directory to the non-zero id `cluster`, or fails if it is another cluster's.
    pub async fn join(&mut self, env: &Env, cluster: u64) -> Result<(), DataDirError> {
        let problem = match self.cluster() {
            Some(found) if found == cluster => return Ok(()),
            Some(found) => Problem::OtherCluster { found, wanted: cluster },
            None => {
                let joined = Identity { cluster, ..self.identity.clone() };
                let (path, text) = (self.path.clone(), joined.render());
                match env.on_disk(move |disk| disk::replace_file(disk, &path, FILE, text.as_bytes())).await {
                    Ok(()) => {
                        self.identity = joined;
                        return Ok(());
                    }
                    Err(error) => error.into(),
                }
            }
        };
        Err(DataDirError { dir: self.path.clone(), problem })
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Identity {
    role: String,
    node: u64,
    cluster: u64,
}

impl Identity {
    fn render(&self) -> String {
        let Self { role, node, cluster } = self;
        let lines = format!("{MAGIC} {VERSION}\nrole {role}\nnode {node:016x}\ncluster {cluster:016x}\n");
        format!("{lines}checksum {:08x}\n", crc_fast::crc32_iscsi(lines.as_bytes()))
    }

    fn parse(bytes: &[u8]) -> Result<Self, Problem> {
        let text = String::from_utf8_lossy(bytes);
        let field = |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        let number = |name: &str| u64::from_str_radix(field(name)?, 16).ok();
        match field(MAGIC) {
            Some(VERSION) => {}
            Some(other) => return Err(Problem::UnknownVersion(other.to_owned())),
            None => return Err(Problem::Damaged),
        }
        let parsed = || Some(Self { role: field("role")?.into(), node: number("node")?, cluster: number("cluster")? });
        parsed().filter(|identity| identity.render() == text).ok_or(Problem::Damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn refusal(dir: &Path, role: &str) -> Problem {
        DataDir::open(&Env::real(), dir, role).await.err().unwrap().problem
    }

    #[tokio::test]
    async fn a_directory_keeps_its_node_role_and_cluster() {
        let (env, root) = (Env::real(), tempfile::tempdir().unwrap());
        let path = root.path().join("a/b");
        let mut first = DataDir::open(&env, &path, "bookie").await.unwrap();
        first.join(&env, 7).await.unwrap();
        let node = first.node();
        assert!(matches!(refusal(&path, "bookie").await, Problem::Locked));
        drop(first);

        assert!(matches!(refusal(&path, "metadata").await, Problem::OtherRole { .. }));
        let mut second = DataDir::open(&env, &path, "bookie").await.unwrap();
        assert_eq!((second.node(), second.cluster()), (node, Some(7)));
        let refused = second.join(&env, 8).await.unwrap_err();
        assert!(matches!(refused.problem, Problem::OtherCluster { found: 7, wanted: 8 }));
    }

    #[tokio::test]
    async fn a_foreign_directory_is_refused_and_left_as_it_was() {
        let root = tempfile::tempdir().unwrap();
        std::fs::write(root.path().join("thesis.txt"), "mine").unwrap();
        assert!(matches!(refusal(root.path(), "bookie").await, Problem::Foreign(name) if name == "thesis.txt"));
        assert_eq!(std::fs::read_dir(root.path()).unwrap().count(), 1);
    }

    #[test]
    fn version_1_keeps_opening_and_anything_else_is_refused() {
        let stored = include_str!("../../fixtures/identity-v1");
        let identity = Identity { role: "bookie".into(), node: 0x8c1f_0a6e_5b2d_4c37, cluster: 0x2a };
        assert_eq!(Identity::parse(stored.as_bytes()).unwrap(), identity);
        assert!(matches!(Identity::parse(stored.replace("8c1f", "8c1e").as_bytes()), Err(Problem::Damaged)));
        let newer = stored.replace("identity 1", "identity 2");
        assert!(matches!(Identity::parse(newer.as_bytes()), Err(Problem::UnknownVersion(version)) if version == "2"));
    }
}
