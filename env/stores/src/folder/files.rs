//! The blocking calls on a folder.
//!
//! An object `a/b` is written as the staging file `a/b#ID`, a name that object_store leaves out of listings, and gets
//! its own name only once it is whole and flushed. A crash leaves the staging file, which is then an open upload.
//! A directory exists only while it holds something, so a process may remove one that another is about to use.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use object_store::PutPayload;
use object_store::path::Path as ObjectPath;
use tidelog_env::random::{Random, SystemRandom};
use tidelog_node::bucket::OpenUpload;

/// How often a writer makes its directories, if deletions keep removing them before they hold its file.
const CREATE_ATTEMPTS: usize = 100;

/// What publishing does to an object that has the name already.
#[derive(Clone, Copy)]
pub(super) enum Existing {
    Replace,
    Keep,
}

/// An object that is being written.
#[derive(Debug)]
pub(super) struct Staged {
    file: File,
    staging: PathBuf,
    target: PathBuf,
    written_bytes: AtomicU64,
}

impl Staged {
    pub(super) fn create(root: &Path, object: &ObjectPath) -> io::Result<Self> {
        let target = file_of(root, object)?;
        // Never reused, so that an upload that was aborted cannot publish the file of a later one.
        let staging = root.join(format!("{object}#{}", SystemRandom.next_u64()));
        let mut attempts = 1;
        loop {
            match create_dirs(root, &staging).and_then(|()| File::create_new(&staging)) {
                Err(error) if error.kind() == ErrorKind::NotFound && attempts < CREATE_ATTEMPTS => attempts += 1,
                file => return Ok(Self { file: file?, staging, target, written_bytes: AtomicU64::new(0) }),
            }
        }
    }

    pub(super) fn write_at(&self, payload: &PutPayload, mut position: u64) -> io::Result<()> {
        for chunk in payload {
            self.file.write_all_at(chunk, position)?;
            position += chunk.len() as u64;
        }
        self.written_bytes.fetch_add(payload.content_length() as u64, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn written_bytes(&self) -> u64 {
        self.written_bytes.load(Ordering::Relaxed)
    }

    /// Durably gives the object its name. Fails with `NotFound` if the upload has been aborted.
    pub(super) fn publish(&self, root: &Path, existing: Existing) -> io::Result<()> {
        // Naming it before this flush could leave the name on a file with holes.
        self.file.sync_all()?;
        match existing {
            Existing::Replace => fs::rename(&self.staging, &self.target)?,
            Existing::Keep => {
                fs::hard_link(&self.staging, &self.target)?;
                unless_gone(fs::remove_file(&self.staging))?;
            }
        }
        // All of them: whoever made one may not have flushed it yet.
        flush_dirs(root, &self.target)
    }

    pub(super) fn discard(&self, root: &Path) -> io::Result<()> {
        remove(root, &self.staging)
    }
}

pub(super) fn read_at(file: &File, position: u64, size_bytes: usize) -> io::Result<Bytes> {
    let mut bytes = vec![0; size_bytes];
    file.read_exact_at(&mut bytes, position)?;
    Ok(bytes.into())
}

pub(super) fn delete(root: &Path, object: &ObjectPath) -> io::Result<()> {
    let file = file_of(root, object)?;
    remove(root, &file)?;
    flush_dirs(root, &file)
}

pub(super) fn abort(root: &Path, upload: &OpenUpload) -> io::Result<()> {
    let staging = format!("{}#{}", upload.path, upload.id);
    match split_staging(&staging) {
        Some((_, id)) if id == upload.id => remove(root, &root.join(staging)),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, format!("{:?} is not the id of an upload", upload.id))),
    }
}

pub(super) fn open_uploads(root: &Path) -> io::Result<Vec<OpenUpload>> {
    let (mut uploads, mut dirs) = (Vec::new(), vec![root.to_owned()]);
    while let Some(dir) = dirs.pop() {
        for entry in unless_gone(fs::read_dir(&dir))?.into_iter().flatten() {
            let Some(entry) = unless_gone(entry)? else { break };
            let file = entry.path();
            if unless_gone(entry.file_type())?.is_some_and(|kind| kind.is_dir()) {
                dirs.push(file);
            } else if let Some((object, id)) =
                file.strip_prefix(root).ok().and_then(Path::to_str).and_then(split_staging)
                && let Ok(path) = ObjectPath::parse(object)
            {
                uploads.push(OpenUpload { path, id: id.to_owned() });
            }
        }
    }
    Ok(uploads)
}

pub(super) fn check_access(root: &Path) -> io::Result<()> {
    use rustix::fs::Access;
    Ok(rustix::fs::access(root, Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK)?)
}

fn file_of(root: &Path, object: &ObjectPath) -> io::Result<PathBuf> {
    if object.as_ref().is_empty() || split_staging(object.as_ref()).is_some() {
        return Err(io::Error::new(ErrorKind::InvalidInput, format!("an object cannot be called \"{object}\"")));
    }
    Ok(root.join(object.as_ref()))
}

/// The object and the id that the path of a staging file is made of.
fn split_staging(path: &str) -> Option<(&str, &str)> {
    path.rsplit_once('#').filter(|(_, id)| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_digit()))
}

/// The directories between a file and the root, the innermost first.
fn dirs_below<'a>(root: &'a Path, file: &'a Path) -> impl Iterator<Item = &'a Path> {
    file.ancestors().skip(1).take_while(move |dir| *dir != root)
}

/// Never the root: if that is gone, a volume may be missing, and objects must not land beneath its mount point.
fn create_dirs(root: &Path, file: &Path) -> io::Result<()> {
    dirs_below(root, file).collect::<Vec<_>>().into_iter().rev().try_for_each(|dir| match fs::create_dir(dir) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => created,
    })
}

fn flush_dirs(root: &Path, file: &Path) -> io::Result<()> {
    for dir in dirs_below(root, file).chain([root]) {
        unless_gone(File::open(dir))?.as_ref().map(File::sync_all).transpose()?;
    }
    Ok(())
}

/// Removes a file, and the directories that held nothing else.
fn remove(root: &Path, file: &Path) -> io::Result<()> {
    unless_gone(fs::remove_file(file))?;
    for dir in dirs_below(root, file) {
        if unless_gone(fs::remove_dir(dir)).is_err() {
            break;
        }
    }
    Ok(())
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
