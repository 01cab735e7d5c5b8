//! Plain data and pure functions, on which everything else builds.

pub mod alert;
pub mod budget;
pub mod catalog;
pub mod count;
pub mod cursor;
pub mod derived;
pub mod dialect;
pub mod error;
pub mod event;
pub mod failure;
pub mod history;
pub mod json;
pub mod key;
pub mod limits;
pub mod listener;
pub mod login;
pub mod progress;
pub mod refusal;
pub mod scope;
pub mod secret;
pub mod selector;
pub mod settings;
pub mod shape;
pub mod subscription;
pub mod time;
pub mod url;
