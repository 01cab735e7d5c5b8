//! Files and folders that are private and survive a power loss.

use std::fs::{DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};

/// Makes a folder that only its owner can enter.
pub fn private_folder(dir: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("cannot make the folder {}", dir.display()))?;
    Ok(dir.canonicalize()?.parent().map_or(Ok(()), sync_folder)?)
}

/// A temporary folder that only its owner can enter.
pub fn private_scratch() -> Result<tempfile::TempDir> {
    tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .context("cannot make a temporary folder")
}

/// Writes a file that only its owner can read, whole or not at all.
pub fn write_private(file: &Path, text: &str) -> Result<()> {
    let dir = file.parent().context("a key file needs a folder")?;
    let mut draft = tempfile::NamedTempFile::new_in(dir)?;
    writeln!(draft, "{text}")?;
    draft.as_file().sync_all()?;
    draft.persist(file).with_context(|| format!("cannot write {}", file.display()))?;
    Ok(sync_folder(dir)?)
}

/// Makes new names in a folder durable.
pub fn sync_folder(folder: &Path) -> std::io::Result<()> {
    std::fs::File::open(folder)?.sync_all()
}
