//! The body of an event's webhook, which borrows the payload and is copied only piece by piece.

use std::ops::Range;

use super::{Event, Fit, write_cursor};
use crate::model::cursor::Cursor;
use crate::model::limits::BODY_BYTES;

pub struct WebhookBody<'a> {
    open: [&'a str; 8],
    close: String,
}

impl Event {
    /// The body of this event's webhook, unless it is damaged or too large for one.
    pub fn webhook_body(&self, cursor: Option<Cursor>) -> Option<WebhookBody<'_>> {
        let data = match &self.fit {
            Fit::Whole => self.agent_data(),
            Fit::Cut(data) => data,
            Fit::TooLarge | Fit::Damaged => return None,
        };
        let mut close = String::with_capacity(Cursor::LENGTH + 16);
        // No room was reserved for a cursor if the type had none when the event came.
        write_cursor(&mut close, cursor.filter(|_| data.len() + self.envelope_bytes(true) <= BODY_BYTES));
        close.push('}');
        Some(WebhookBody { open: self.open_parts(data), close })
    }
}

impl WebhookBody<'_> {
    pub fn parts(&self) -> [&[u8]; 9] {
        std::array::from_fn(|index| self.open.get(index).copied().unwrap_or(&self.close).as_bytes())
    }

    pub fn length(&self) -> usize {
        self.parts().iter().map(|part| part.len()).sum()
    }

    /// The bytes of the body that lie in `range`.
    pub fn piece(&self, mut range: Range<usize>) -> Vec<u8> {
        let mut piece = Vec::with_capacity(range.len().min(self.length()));
        for part in self.parts() {
            piece.extend_from_slice(&part[range.start.min(part.len())..range.end.min(part.len())]);
            range = range.start.saturating_sub(part.len())..range.end.saturating_sub(part.len());
        }
        piece
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::model::event::Submission;
    use crate::testing::{event_type, json_value, seeded};

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn pieces_of_any_size_make_up_what_is_signed(value in json_value(), size in 1usize..200) {
            let (kind, data) = (event_type(json!({ "name": "t", "scope": "s" })), json!({ "a": value }).to_string());
            let event = Event::new(&kind, Submission { workspace: "w", id: None, timestamp: None, data: &data }).unwrap();
            let body = event.webhook_body(None).unwrap();
            let sent: Vec<u8> = (0..body.length()).step_by(size).flat_map(|at| body.piece(at..at + size)).collect();
            prop_assert_eq!(&sent, &body.parts().concat());
            prop_assert_eq!(&serde_json::from_slice::<Value>(&sent).unwrap()["data"]["a"], &value);
        }
    }
}
