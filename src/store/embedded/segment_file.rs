//! One file of the event log: its name, its tables, and how it is made and opened.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use redb::{Builder, Database, DatabaseError, ReadOnlyDatabase, TableDefinition, WriteTransaction};
use rookery_actors::model::cursor::{Epochs, Position};
use rookery_actors::model::event::Event;

use crate::files::sync_folder;
use crate::store::{FORMAT, codec, record};

/// Blocks of events, each under the position of its last.
pub const BLOCKS: TableDefinition<Position, &[u8]> = TableDefinition::new("blocks");
/// The envelope of each event that is larger than a block, so that a repeat of its id is found without reading it.
pub const ENVELOPES: TableDefinition<Position, &[u8]> = TableDefinition::new("envelopes");
pub const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");
/// The operating system caches the files, and `Recent` the events.
const WRITER_CACHE: usize = 4 * 1024 * 1024;
const READER_CACHE: usize = 256 * 1024;

/// Opens a file for writing. Tests put a disk that loses power behind this.
pub type Opener = Arc<dyn Fn(&Builder, &Path) -> Result<Database, DatabaseError> + Send + Sync>;

pub fn plain_opener() -> Opener {
    Arc::new(|builder, path| builder.create(path))
}

pub fn path_of(dir: &Path, first: Position) -> PathBuf {
    dir.join(format!("{first:020}.redb"))
}

/// The first position of each file in the folder, in order.
pub fn list(dir: &Path) -> Result<Vec<Position>> {
    let mut firsts = Vec::new();
    if dir.exists() {
        for entry in std::fs::read_dir(dir)? {
            firsts.extend(
                entry?.file_name().to_str().and_then(|name| name.strip_suffix(".redb")?.parse::<Position>().ok()),
            );
        }
    }
    firsts.sort_unstable();
    Ok(firsts)
}

pub fn for_writing() -> Builder {
    let mut builder = Builder::new();
    builder.set_cache_size(WRITER_CACHE);
    builder
}

pub fn open_sealed(path: &Path) -> Result<ReadOnlyDatabase, DatabaseError> {
    let open = || Builder::new().set_cache_size(READER_CACHE).open_read_only(path);
    match open() {
        // The process died while sealing it.
        Err(DatabaseError::RepairAborted) => for_writing().open(path)?.close().and_then(|()| open()),
        opened => opened,
    }
}

/// Makes a file that gets its name, which may be taken, only once it is whole.
pub fn make(
    path: &Path,
    epochs: &Epochs,
    opener: &Opener,
    fill: impl FnOnce(&WriteTransaction) -> Result<()>,
) -> Result<()> {
    let draft = path.with_file_name("next.tmp");
    File::create(&draft)?;
    let database = opener(&for_writing(), &draft)?;
    let write = database.begin_write()?;
    write_header(&write, epochs)?;
    fill(&write)?;
    write.commit()?;
    drop(database);
    Ok(std::fs::rename(&draft, path)?)
}

/// Begins the file for the events from `first` on.
pub fn begin(dir: &Path, first: Position, epochs: &Epochs, opener: &Opener) -> Result<()> {
    let path = path_of(dir, first);
    make(&path, epochs, opener, |_| Ok(()))?;
    // A file that the log does not know of would hide later events of the one before it.
    Ok(sync_folder(dir).inspect_err(|_| drop(std::fs::remove_file(&path)))?)
}

pub fn write_header(write: &WriteTransaction, epochs: &Epochs) -> Result<()> {
    write.open_table(BLOCKS)?;
    write.open_table(ENVELOPES)?;
    let (mut meta, mut packed) = (write.open_table(META)?, Vec::new());
    record::write(&mut packed, record::EPOCHS, epochs, &())?;
    meta.insert("format", postcard::to_stdvec(&FORMAT)?.as_slice())?;
    meta.insert("epochs", packed.as_slice())?;
    Ok(())
}

/// The latest epochs that can be found in these bytes.
pub fn epochs_in(bytes: &[u8]) -> Option<Epochs> {
    record::scan(record::EPOCHS, bytes).filter_map(|record| record.head::<Epochs>()).max_by_key(|epochs| epochs.0.len())
}

pub fn write_events(write: &WriteTransaction, events: &[Arc<Event>]) -> Result<()> {
    let mut blocks = write.open_table(BLOCKS)?;
    codec::pack_events(events, |events, block| {
        let last = &events[events.len() - 1];
        blocks.insert(last.position, block)?;
        if block.len() > codec::BLOCK_BYTES {
            write.open_table(ENVELOPES)?.insert(last.position, record::pack(&last.stored_parts().0)?.as_slice())?;
        }
        Ok(())
    })
}
