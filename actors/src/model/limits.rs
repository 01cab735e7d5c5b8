//! Limits that are not settings. `docs/reliability.md` lists them for users.

/// The largest webhook body that the Events specification asks receivers to take.
pub const BODY_BYTES: usize = 256 * 1024;
/// `arguments`, as canonical JSON: room for a list of some hundred ids.
pub const ARGUMENT_BYTES: usize = 8 * 1024;
/// A callback URL, with room for a signed token in it.
pub const URL_BYTES: usize = 4 * 1024;
/// Events that one subscription retries at a time. Later ones wait in the log.
pub const RETRIES: usize = 100_000;
/// The JSON values of one event that its filters and its `payload_schema` read. They take up to 85 MB while it is checked.
pub const READ_VALUES: usize = 250_000;
