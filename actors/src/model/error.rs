//! How storage fails, and the cause that an error keeps.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Any error, shared, since one failed write is the answer to many requests. It crosses to another node as text.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error(transparent)]
#[serde(from = "String", into = "String")]
pub struct Cause(Arc<dyn Error + Send + Sync>);

impl Cause {
    pub fn new(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self(error.into().into())
    }

    /// The original error, to look at its type.
    pub fn get(&self) -> &(dyn Error + 'static) {
        &*self.0
    }
}

impl From<String> for Cause {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl From<Cause> for String {
    fn from(cause: Cause) -> Self {
        Chain(&cause).to_string()
    }
}

/// Shows an error with all its causes, as "a: b: c".
pub struct Chain<'a>(pub &'a (dyn Error + 'static));

impl fmt::Display for Chain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)?;
        self.0.source().map_or(Ok(()), |cause| write!(f, ": {}", Chain(cause)))
    }
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum StoreError {
    #[error("the event log is not keeping up")]
    Busy,
    #[error("{0}")]
    Full(String),
    #[error("storage failed")]
    Failed(#[source] Cause),
}

impl StoreError {
    pub fn failed(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Failed(Cause::new(cause))
    }
}

pub type StoreResult<T> = Result<T, StoreError>;

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn a_cause_keeps_its_type_here_and_its_words_on_another_node() {
        let error = StoreError::failed(io::Error::from(io::ErrorKind::StorageFull));
        let StoreError::Failed(cause) = error.clone() else { unreachable!() };
        assert_eq!(cause.get().downcast_ref::<io::Error>().map(io::Error::kind), Some(io::ErrorKind::StorageFull));

        let sent = serde_json::to_string(&StoreError::failed(error)).unwrap();
        let received: StoreError = serde_json::from_str(&sent).unwrap();
        assert_eq!(Chain(&received).to_string(), "storage failed: storage failed: no storage space");
    }
}
