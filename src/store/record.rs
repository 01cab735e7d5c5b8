//! Checksummed records, which can be found again among damaged bytes.
//!
//! A record is its kind's four bytes, four little-endian numbers, a head and a body. The numbers are the checksum of
//! the other three and the head, the checksum of the body, and the two lengths.

use anyhow::Result;
use memchr::memmem;
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

/// No UTF-8 text has the byte 0xFF, so no source can put what looks like a record into a payload.
pub type Kind = [u8; 4];
pub const EVENT: Kind = *b"\0\xFFev";
pub const EPOCHS: Kind = *b"\0\xFFep";
pub const ROW: Kind = *b"\0\xFFro";
const VALUE: Kind = *b"\0\xFFva";
const HEADER_BYTES: usize = 20;

pub struct Record<'a> {
    head: &'a [u8],
    /// `None` if it is damaged or cut off.
    body: Option<&'a [u8]>,
}

impl Record<'_> {
    pub fn head<T: DeserializeOwned>(&self) -> Option<T> {
        postcard::from_bytes(self.head).ok()
    }

    pub fn body<T: DeserializeOwned>(&self) -> Option<T> {
        postcard::from_bytes(self.body?).ok()
    }

    pub fn is_whole(&self) -> bool {
        self.body.is_some()
    }
}

fn checksum(bytes: &[u8]) -> u32 {
    xxh3_64(bytes) as u32
}

/// Adds a record to `out`.
pub fn write(out: &mut Vec<u8>, kind: Kind, head: &impl Serialize, body: &impl Serialize) -> Result<()> {
    let start = out.len();
    out.extend_from_slice(&kind);
    out.resize(start + HEADER_BYTES, 0);
    postcard::to_io(head, &mut *out)?;
    let body_start = out.len();
    postcard::to_io(body, &mut *out)?;

    let (head_length, body_length) = (body_start - start - HEADER_BYTES, out.len() - body_start);
    let numbers = [checksum(&out[body_start..]), head_length.try_into()?, body_length.try_into()?];
    out[start + 8..start + HEADER_BYTES].copy_from_slice(numbers.map(u32::to_le_bytes).as_flattened());
    let head_checksum = checksum(&out[start + 8..body_start]);
    out[start + 4..start + 8].copy_from_slice(&head_checksum.to_le_bytes());
    Ok(())
}

/// Every record of this kind in `bytes` whose head is whole.
pub fn scan(kind: Kind, mut bytes: &[u8]) -> impl Iterator<Item = Record<'_>> {
    std::iter::from_fn(move || {
        loop {
            if !bytes.starts_with(&kind) {
                bytes = &bytes[memmem::find(bytes, &kind)?..];
            }
            let record = read(bytes);
            let length = |record: &Record| HEADER_BYTES + record.head.len() + record.body.map_or(0, <[u8]>::len);
            bytes = &bytes[record.as_ref().map_or(1, length)..];
            if record.is_some() {
                return record;
            }
        }
    })
}

fn read(bytes: &[u8]) -> Option<Record<'_>> {
    let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
    let number = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]);
    let (head, rest) = rest.split_at_checked(number(3) as usize)?;
    if checksum(&bytes[8..HEADER_BYTES + head.len()]) != number(1) {
        return None;
    }
    Some(Record { head, body: rest.get(..number(4) as usize).filter(|body| checksum(body) == number(2)) })
}

/// A record that is all head.
pub fn pack(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    write(&mut bytes, VALUE, value, &())?;
    Ok(bytes)
}

/// The value that `pack` was given, unless it is damaged.
pub fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    read(bytes)?.head()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_costs_one_record_or_its_body_and_changes_no_other() {
        let mut bytes = Vec::new();
        for number in 0..3_u8 {
            write(&mut bytes, EVENT, &number, &format!("text {number}")).unwrap();
        }
        let read = |bytes: &[u8]| scan(EVENT, bytes).map(|record| (record.head(), record.body())).collect::<Vec<_>>();
        let whole: Vec<(Option<u8>, Option<String>)> = read(&bytes);
        assert_eq!(whole[2], (Some(2), Some("text 2".into())));
        for bit in 0..bytes.len() * 8 {
            let (mut damaged, mut expected) = (bytes.clone(), whole.clone());
            damaged[bit / 8] ^= 1 << (bit % 8);
            let (hit, offset) = (bit / 8 / (bytes.len() / 3), bit / 8 % (bytes.len() / 3));
            if offset > HEADER_BYTES {
                expected[hit].1 = None;
            } else {
                expected.remove(hit);
            }
            assert_eq!(read(&damaged), expected, "bit {bit}");
        }
    }
}
