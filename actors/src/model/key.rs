//! The hashed keys under which events are indexed, in the log and in the registry alike.
//!
//! Keys are stored, so these functions are part of the storage format. A collision costs time only,
//! because every event that an index finds is checked against the event itself.

use std::ops::RangeInclusive;

use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

pub type Key = u64;

/// Every event that was indexed after it was damaged, when its other keys could not be known.
pub const DAMAGED: Key = 0;

/// Every event of one workspace and type.
pub fn of_type(workspace: &str, name: &str) -> Key {
    hash(name.as_bytes(), hash(workspace.as_bytes(), 0))
}

/// Those with `term` at the payload field `pointer`.
pub fn of_value(type_key: Key, pointer: &str, term: &str) -> Key {
    hash(term.as_bytes(), hash(pointer.as_bytes(), type_key))
}

/// Those accepted while the type's filters read exactly these fields. They are what a later filter has to scan.
pub fn of_layout<'a>(type_key: Key, pointers: impl Iterator<Item = &'a str>) -> Key {
    pointers.fold(!type_key, |seed, pointer| hash(pointer.as_bytes(), seed))
}

const SCOPE_BITS: Key = (1 << 24) - 1;

/// The event that a source gave this id. The high bits depend on the id alone.
pub fn of_id(type_key: Key, id: &str) -> Key {
    of_id_anywhere(id).start() | (type_key & SCOPE_BITS)
}

/// The keys that this id can have, in any workspace and type.
pub fn of_id_anywhere(id: &str) -> RangeInclusive<Key> {
    let high = hash(id.as_bytes(), 1) & !SCOPE_BITS;
    high..=high | SCOPE_BITS
}
