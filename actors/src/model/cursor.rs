//! Log positions, and the opaque cursors that name them to clients.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// An event's place in the log, counted from 1 without gaps. As a bound it means "after this event".
pub type Position = u64;

/// A position with the epoch in which it was handed out. A restored backup reuses positions, but never an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub epoch: u64,
    pub position: Position,
}

impl Cursor {
    pub const LENGTH: usize = 32;
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut digits = [0; Self::LENGTH];
        let number = u128::from(self.epoch) << 64 | u128::from(self.position);
        hex::encode_to_slice(number.to_be_bytes(), &mut digits).map_err(|_| fmt::Error)?;
        f.write_str(str::from_utf8(&digits).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Cursor {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = u128::from_be_bytes(hex::FromHex::from_hex(text)?);
        Ok(Self { epoch: (number >> 64) as u64, position: number as u64 })
    }
}

/// Every start of one log, oldest first, each with the log's head at that time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Epochs(pub Vec<Cursor>);

impl Epochs {
    pub fn begin(&mut self, head: Position) {
        self.0.push(Cursor { epoch: rand::random(), position: head });
    }

    pub fn cursor(&self, position: Position) -> Cursor {
        Cursor { epoch: self.0.last().map_or(0, |start| start.epoch), position }
    }

    /// Whether `cursor` names a place that this log has had.
    pub fn contain(&self, cursor: Cursor, head: Position) -> bool {
        let Some(index) = self.0.iter().rposition(|start| start.epoch == cursor.epoch) else { return false };
        cursor.position <= self.0.get(index + 1).map_or(head, |next| next.position)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_cursor_from_the_part_that_a_backup_lacks_is_foreign() {
        let mut epochs = Epochs::default();
        epochs.begin(0);
        let (kept, lost) = (epochs.cursor(10), epochs.cursor(11));
        epochs.begin(10);
        assert!(epochs.contain(kept, 50));
        assert!(!epochs.contain(lost, 50));
        assert!(!epochs.contain(Cursor { epoch: 1, position: 1 }, 50));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn cursors_have_one_length_and_read_back(epoch: u64, position: u64) {
            let text = Cursor { epoch, position }.to_string();
            prop_assert_eq!(text.len(), Cursor::LENGTH);
            prop_assert_eq!(text.parse(), Ok(Cursor { epoch, position }));
        }

        #[test]
        fn other_text_is_refused(text in "\\PC{0,31}|[g-zé+]{32}") {
            prop_assert!(text.parse::<Cursor>().is_err());
        }
    }
}
