//! One page as an operator has asked for it, and what every template needs of that.

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, ResponseError};
use askama::Template;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::session::Session;
use super::{HOME, Outcome, ROWS, forms};
use crate::admin::{Operator, Paging};
use crate::context::App;
use crate::web::page::{self, Form};
use crate::web::problem::Problem;

const SECTIONS: [(&str, &str); 9] = [
    ("", "Overview"),
    ("webhooks", "Webhooks"),
    ("listeners", "Listeners"),
    ("events", "Events"),
    ("sources", "Sources"),
    ("refusals", "Refusals"),
    ("catalog", "Catalog"),
    ("logins", "Logins"),
    ("source-keys", "Source keys"),
];
/// What a page's address keeps. The rest is about one visit.
const FILTERS: [&str; 7] = ["search", "workspace", "name", "login", "subject", "health", "subscription"];
const LONGEST_REFRESH: u32 = 60;

pub struct Visit<'a> {
    pub app: &'a App,
    pub request: &'a HttpRequest,
    pub session: Session,
    pub path: String,
    pub steps: Vec<String>,
    pub query: Form,
    /// What was posted: while it is carried out, and when it is shown again with its `problem`.
    pub form: Form,
    pub problem: Option<Problem>,
    pub new_key: Option<String>,
    /// For the forms of this page.
    pub token: String,
}

pub fn escape(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, const { &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.') })
}

/// An address that a form has given, if it is the dashboard's.
pub fn own_address(address: &str) -> &str {
    if address.starts_with(HOME) && address.bytes().all(|byte| byte.is_ascii_graphic()) { address } else { HOME }
}

impl<'a> Visit<'a> {
    pub fn new(app: &'a App, request: &'a HttpRequest, session: Session, address: &str) -> Self {
        let (path, query) = address.split_once('?').unwrap_or((address, ""));
        let steps = path.split('/').skip(2).filter(|step| !step.is_empty());
        Self {
            app,
            request,
            token: forms::new_token(&session),
            session,
            path: path.into(),
            steps: steps.map(|step| percent_decode_str(step).decode_utf8_lossy().into()).collect(),
            query: Form::new(query.as_bytes()),
            form: Form::default(),
            problem: None,
            new_key: None,
        }
    }

    pub fn operator(&self) -> &Operator {
        &self.session.operator
    }

    pub fn steps(&self) -> Vec<&str> {
        self.steps.iter().map(String::as_str).collect()
    }

    pub fn section(&self) -> &str {
        self.steps.first().map_or("", String::as_str)
    }

    pub fn render(&self, page: &impl Template) -> Outcome {
        Ok(page::render(self.problem.as_ref().map_or(StatusCode::OK, Problem::status_code), page, false))
    }

    pub fn paging(&self) -> Paging {
        Paging { limit: ROWS.try_into().ok(), cursor: self.query.given("cursor") }
    }

    /// This page with the same filters, and with `more`.
    fn address<const N: usize>(&self, more: [(&str, Option<String>); N]) -> String {
        let pairs = FILTERS.map(|key| (key, self.query.given(key))).into_iter().chain(more);
        let pairs: Vec<_> = pairs.filter_map(|(key, value)| Some(format!("{key}={}", escape(&value?)))).collect();
        if pairs.is_empty() { self.path.clone() } else { format!("{}?{}", self.path, pairs.join("&")) }
    }

    pub fn next(&self, cursor: &str) -> String {
        self.address([("cursor", Some(cursor.into()))])
    }

    /// Where a form returns to.
    pub fn here(&self) -> String {
        self.address([("cursor", self.query.given("cursor"))])
    }

    /// In how many seconds a page that shows something in progress is loaded again, unless that was stopped.
    /// One that shows what cannot be had twice is not.
    pub fn refresh(&self, first: u32) -> Option<u32> {
        let seconds = self.query.get("refresh").parse().unwrap_or(first).min(LONGEST_REFRESH);
        Some(seconds).filter(|seconds| *seconds > 0 && self.problem.is_none() && self.new_key.is_none())
    }

    /// The pauses grow, so that a long wait leaves time to read. `0` stops them.
    pub fn refreshed(&self, seconds: u32) -> String {
        let kept = |key| (key, self.query.given(key));
        self.address([kept("cursor"), kept("done"), kept("count"), ("refresh", Some((2 * seconds).to_string()))])
    }

    pub fn is_asked(&self, name: &str, value: &str) -> bool {
        self.query.get(name) == value
    }

    pub fn is_filtered(&self) -> bool {
        self.here() != self.path
    }

    /// What was typed into a field of the form that is shown again, or else its usual value.
    pub fn typed(&self, name: &str, usual: &str) -> String {
        if self.is_shown_again() { self.form.get(name) } else { usual }.into()
    }

    pub fn is_checked(&self, name: &str, value: &str, usually: bool) -> bool {
        if self.is_shown_again() { self.form.all(name).any(|given| given == value) } else { usually }
    }

    fn is_shown_again(&self) -> bool {
        self.form.given("has_fields").is_some()
    }

    /// Only a word travels in the address, so that no link can make the page say something else.
    pub fn message(&self) -> Option<String> {
        let count: usize = self.query.get("count").parse().unwrap_or(0);
        Some(match self.query.get("done") {
            "delete" => "It is deleted.".into(),
            "revoke" => "The login is revoked, and delivery to it has stopped.".into(),
            "save" => "It is saved and in force. A webhook takes a new dialect at its next renewal.".into(),
            "pause" => "It is paused, and its events wait.".into(),
            "resume" => "It goes on, with its backlog.".into(),
            "skip" => "It goes on with the events from now on.".into(),
            "test" => "The test event is made, for this webhook alone.".into(),
            "send" => "The event is stored.".into(),
            "retry" => format!("Retries brought forward: {count}."),
            "redeliver" => format!("Events to be sent again: {count}."),
            _ => return None,
        })
    }

    pub fn sections(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        SECTIONS.into_iter().chain(self.operator().key.is_none().then_some(("operator-keys", "Operator keys")))
    }

    /// What people call a webhook.
    pub fn title<'n>(&self, client: &'n Option<String>, login_name: &'n Option<String>) -> &'n str {
        client.as_deref().or(login_name.as_deref()).unwrap_or("Unnamed client")
    }

    pub fn filters(&self, arguments: &serde_json::Value) -> Vec<String> {
        let shorten = |filter: &String| rookery_actors::model::json::shorten(filter, 200).into();
        crate::admin::search::filters(arguments).iter().map(shorten).collect()
    }

    /// How far a time is from now, in its largest unit.
    pub fn relative(&self, time: &str) -> String {
        let seconds =
            time.parse::<jiff::Timestamp>().map_or(0, |time| time.duration_since(jiff::Timestamp::now()).as_secs());
        let (size, unit) = [(86_400, "d"), (3600, "h"), (60, "min")]
            .into_iter()
            .find(|(size, _)| seconds.abs() >= 2 * size)
            .unwrap_or((1, "s"));
        match seconds {
            0 => "now".into(),
            1.. => format!("in {} {unit}", seconds / size),
            _ => format!("{} {unit} ago", -seconds / size),
        }
    }

    pub fn tone(&self, status: &str) -> &'static str {
        match status {
            "active" | "healthy" | "listening" | "made" | "delivered" | "accepted" => "good",
            "failing" | "declining" | "behind" | "missing" | "refused" | "dropped" | "throttled" | "paused"
            | "retrying" | "suspended" | "held" | "declined" | "too_large" => "warn",
            "down" | "given_up" | "expired" | "stale" | "damaged" => "bad",
            _ => "soft",
        }
    }

    pub fn event_link(&self, event: &crate::admin::events::EventView) -> String {
        format!("{HOME}/events/{}?workspace={}&name={}", event.event_id, escape(&event.workspace), escape(&event.name))
    }
}
