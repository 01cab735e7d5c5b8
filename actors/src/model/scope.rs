//! OAuth scopes.

pub const WEBHOOK_SCOPE: &str = "webhooks:write";

/// Whether `text` can be an OAuth scope (RFC 6749, section 3.3).
pub fn is_scope(text: &str) -> bool {
    (1..=200).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"\\".contains(&byte))
}

/// The scope of Rookery's own event types. No default and no pattern gives it to a login.
pub const HEALTH_SCOPE: &str = "rookery:health";
