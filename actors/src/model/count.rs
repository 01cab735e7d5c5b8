//! A number that is exact, or known to be at least so much.

use std::fmt;
use std::ops::Add;

use serde::{Deserialize, Serialize};

/// The order of these fields is part of the storage format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub value: u64,
    pub is_exact: bool,
}

impl Count {
    pub fn exact(value: u64) -> Self {
        Self { value, is_exact: true }
    }

    pub fn at_least(value: u64) -> Self {
        Self { value, is_exact: false }
    }
}

impl Default for Count {
    fn default() -> Self {
        Self::exact(0)
    }
}

impl Add for Count {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { value: self.value + other.value, is_exact: self.is_exact && other.is_exact }
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_exact { "" } else { "at least " }, self.value)
    }
}
