//! Files and folders that are private and survive a power loss.

use std::fs::{DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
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
    replace(file, &format!("{text}\n"), Permissions::from_mode(0o600))
}

/// Gives somebody's file a new text, whole or not at all. It keeps its mode and owner, and a link to it stays a link.
pub fn rewrite(file: &Path, text: &str) -> Result<()> {
    match file.canonicalize() {
        Ok(real) => replace(&real, text, real.metadata()?.permissions()),
        Err(_) => replace(file, text, Permissions::from_mode(0o600)),
    }
}

fn replace(file: &Path, text: &str, permissions: Permissions) -> Result<()> {
    let (dir, failed) =
        (file.parent().context("a file needs a folder")?, || format!("cannot write {}", file.display()));
    let mut draft = tempfile::NamedTempFile::new_in(dir).with_context(failed)?;
    draft.write_all(text.as_bytes())?;
    if let Ok(old) = file.metadata() {
        // Only root can give a file away, and it is root that would lock the owner out.
        let _ = std::os::unix::fs::fchown(draft.as_file(), Some(old.uid()), Some(old.gid()));
    }
    draft.as_file().set_permissions(permissions)?;
    draft.as_file().sync_all()?;
    draft.persist(file).with_context(failed)?;
    Ok(sync_folder(dir)?)
}

/// Makes new names in a folder durable.
pub fn sync_folder(folder: &Path) -> std::io::Result<()> {
    std::fs::File::open(folder)?.sync_all()
}
