//! Lists the console's files, so that the broker embeds them as they are.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=console");
    let root = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("console");
    let mut list = String::new();
    for path in files_under(&root)? {
        writeln!(list, "({:?}, include_str!({path:?})),", path.strip_prefix(&root)?)?;
    }
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("console.rs"), format!("&[{list}]"))?)
}

fn files_under(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        let is_served = path.extension().is_some_and(|kind| ["html", "css", "js", "svg"].iter().any(|it| kind == *it));
        return Ok(is_served.then(|| path.to_owned()).into_iter().collect());
    }
    let nested = fs::read_dir(path)?.map(|entry| files_under(&entry?.path()));
    let mut files = nested.collect::<io::Result<Vec<_>>>()?.concat();
    files.sort();
    Ok(files)
}
