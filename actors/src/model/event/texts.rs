//! The texts that `contains` and `glob` read. They can be as long as the payload, so they are not stored beside it.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Event;
use crate::model::catalog::{Field, Pattern, fold};

/// Tells one event in memory from every other. It is no part of the event's value.
#[derive(Clone, Copy, Debug)]
pub struct Serial(u64);

impl Default for Serial {
    fn default() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        Self(LAST.fetch_add(1, Relaxed) + 1)
    }
}

impl PartialEq for Serial {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

struct Read {
    pointer: String,
    is_folded: bool,
    texts: Vec<String>,
}

thread_local! {
    /// What was read of the latest event, since routing checks one event against many subscriptions in a row.
    static LATEST: RefCell<(u64, Vec<Read>)> = const { RefCell::new((0, Vec::new())) };
}

impl Event {
    /// Whether any text at `field` fits.
    pub fn has_text(&self, field: &Field, pattern: &Pattern) -> bool {
        LATEST.with_borrow_mut(|(serial, reads)| {
            if std::mem::replace(serial, self.serial.0) != self.serial.0 {
                reads.clear();
            }
            let is_folded = pattern.ignores_case();
            let known = reads.iter().position(|read| read.is_folded == is_folded && read.pointer == field.pointer);
            let index = known.unwrap_or_else(|| {
                let texts = field.texts_in(&self.data, |text| if is_folded { fold(text) } else { text.into() });
                reads.push(Read { pointer: field.pointer.clone(), is_folded, texts });
                reads.len() - 1
            });
            reads[index].texts.iter().any(|text| pattern.matches(text))
        })
    }
}
