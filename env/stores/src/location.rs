//! The URLs of stores. Nodes compare them to agree on the cluster's store, so each place has one spelling.

use std::path::{Component, Path, PathBuf};

use object_store::path::Path as ObjectPath;
use tidelog_node::bucket::BucketError;
use tidelog_proto::units::quoted;
use url::Url;

/// Half of S3's limit on a key, which leaves the other half to the names of objects.
const MAX_PREFIX_BYTES: usize = 512;

/// Checks the URL of a store, and spells it in the one way that all its spellings share, without a trailing slash.
pub fn canonical_url(url: &str) -> Result<String, BucketError> {
    match Location::parse(url)? {
        Location::S3 { bucket, prefix } if prefix.as_ref().is_empty() => Ok(format!("s3://{bucket}")),
        Location::S3 { bucket, prefix } => Ok(format!("s3://{bucket}/{prefix}")),
        Location::Folder(root) => folder_url(&root),
    }
}

/// The canonical URL of a folder, which need not exist. A relative path starts at the working directory.
pub fn folder_url(path: &Path) -> Result<String, BucketError> {
    let refused = |problem: &str| BucketError::Refused(format!("the folder {path:?} cannot be a store: {problem}"));
    let absolute = std::path::absolute(path).map_err(|error| refused(&error.to_string()))?;
    let root = checked_folder(&absolute).map_err(refused)?;
    Url::from_file_path(root).map(String::from).map_err(|()| refused("it has no URL"))
}

/// Where a store is.
pub(crate) enum Location {
    S3 { bucket: String, prefix: ObjectPath },
    Folder(PathBuf),
}

impl Location {
    pub(crate) fn parse(url: &str) -> Result<Self, BucketError> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let parsed = match scheme.to_ascii_lowercase().as_str() {
            _ if url.trim() != url || url.contains(char::is_control) => {
                Err("it has white space at an end, or a control character")
            }
            "s3" => Self::parse_s3(rest),
            "file" => Self::parse_folder(url),
            "http" | "https" => Err("write s3://bucket/prefix, and put the server's address in AWS_ENDPOINT_URL"),
            _ => Err("write s3://bucket/prefix or file:///path"),
        };
        parsed.map_err(|problem| BucketError::Refused(format!("{} is not the URL of a store: {problem}", quoted(url))))
    }

    /// The prefix is taken letter for letter, as the AWS command line takes it.
    fn parse_s3(rest: &str) -> Result<Self, &'static str> {
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.contains([':', '@']) {
            return Err("the bucket's name comes first; the server's address goes in AWS_ENDPOINT_URL, and keys in \
                        AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
        }
        let plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
        let label = |label: &str| {
            label.starts_with(plain) && label.ends_with(plain) && label.chars().all(|c| plain(c) || "-_".contains(c))
        };
        if !(3..=63).contains(&bucket.len()) || !bucket.split('.').all(label) {
            return Err("a bucket's name has 3 to 63 lower-case letters and digits, with dots and hyphens between");
        }
        if prefix.len() > MAX_PREFIX_BYTES {
            return Err("the prefix is longer than 512 bytes");
        }
        if prefix.contains(['?', '#']) {
            return Err("it takes no `?` or `#`; settings come from the AWS_* variables and profiles");
        }
        let prefix = ObjectPath::parse(prefix.trim_matches('/'));
        Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.or(Err("a part of the prefix is empty, `.` or `..`"))? })
    }

    fn parse_folder(url: &str) -> Result<Self, &'static str> {
        if url.contains(['?', '#', '\\']) {
            return Err("write a `?` in a path as %3F, a `#` as %23 and a `\\` as %5C");
        }
        let path = Url::parse(url).ok().and_then(|url| url.to_file_path().ok());
        checked_folder(&path.ok_or("write file:///path, with three slashes and an absolute path")?).map(Self::Folder)
    }
}

/// An absolute path without `.`, `..` and doubled slashes.
fn checked_folder(absolute: &Path) -> Result<PathBuf, &'static str> {
    let mut folder = PathBuf::new();
    for component in absolute.components() {
        if component == Component::ParentDir {
            // Behind a link, `..` is the parent of the link's target.
            folder = folder.canonicalize().unwrap_or(folder);
            folder.pop();
        } else {
            folder.push(component);
        }
    }
    match folder.parent() {
        None => Err("it is the root of the file system; name a folder of its own"),
        Some(_) if folder.as_os_str().as_encoded_bytes().contains(&0) => Err("a path cannot hold a zero byte"),
        Some(_) => Ok(folder),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn a_place_has_one_spelling() {
        for (given, canonical) in [
            ("s3://logs", "s3://logs"),
            ("s3://logs/", "s3://logs"),
            ("S3://logs.eu-1//a b/100%/é//", "s3://logs.eu-1/a b/100%/é"),
            ("file:///var//lib/./x/../tidelog/", "file:///var/lib/tidelog"),
            ("file://localhost/a b", "file:///a%20b"),
            ("file:///100%", "file:///100%25"),
        ] {
            assert_eq!(canonical_url(given).unwrap(), canonical);
            assert_eq!(canonical_url(canonical).unwrap(), canonical);
        }
    }

    #[test]
    fn a_bad_url_is_refused_with_the_way_to_write_it() {
        for (url, remedy) in [
            ("", "s3://bucket/prefix or file:///path"),
            ("/var/lib/tidelog", "file:///path"),
            ("gs://logs", "s3://bucket/prefix"),
            ("http://minio:9000/logs", "AWS_ENDPOINT_URL"),
            ("s3://minio:9000/logs", "AWS_ENDPOINT_URL"),
            ("s3://", "3 to 63"),
            ("s3://Logs", "lower-case"),
            ("s3://a..b", "3 to 63"),
            ("s3://logs/a//b", "is empty"),
            ("s3://logs/../b", "`..`"),
            ("s3://logs/a?region=eu-west-1", "AWS_*"),
            ("s3://logs/a\n", "white space"),
            (&format!("s3://logs/{}", "a".repeat(513)), "512 bytes"),
            ("file://data/store", "three slashes"),
            ("file:///", "root of the file system"),
            ("file:///a#b", "%23"),
            ("file:///a%00", "zero byte"),
        ] {
            let error = canonical_url(url).unwrap_err();
            assert!(matches!(&error, BucketError::Refused(why) if why.contains(remedy)), "{url}: {error}");
        }
    }

    #[test]
    fn any_path_comes_back_from_its_url() {
        for name in [&b"a b "[..], b"100%41", b"#1?", "données".as_bytes(), b"back\\slash", b"\xff\n", b"c:", b"%2e%2e"]
        {
            let path = Path::new("/stores").join(OsStr::from_bytes(name));
            let url = folder_url(&path).unwrap();
            assert_eq!(canonical_url(&url).unwrap(), url);
            assert!(matches!(Location::parse(&url), Ok(Location::Folder(root)) if root == path), "{url}");
        }
        let here = std::env::current_dir().unwrap();
        assert_eq!(folder_url(Path::new("./missing/../store/")), folder_url(&here.join("store")));
    }
}
