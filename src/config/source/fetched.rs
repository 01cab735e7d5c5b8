//! A source that Rookery looks at by itself: a timer, a feed, a list over HTTP, an upstream's tool or a mailbox.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use actix_web::http::header::{HeaderName, HeaderValue};
use jiff::tz::TimeZone;
use percent_encoding::percent_decode_str;
use rookery_actors::model::url::CallbackUrl;
use serde::Deserialize;
use serde_json::{Map, Value};
use url::Url;

use super::schedule::Schedule;
use crate::config::load::{Mistakes, read};
use crate::config::{ANY_WORKSPACE, Config, DEFAULT_WORKSPACE, check_tenant, is_loopback, secret_from};

/// Each kind, with the keys that it must have and those that it may have.
pub const KINDS: [(&str, &[&str], &[&str]); 5] = [
    ("feed", &["event", "url"], &["every", "headers", "secret_env", "ca_file", "timeout"]),
    (
        "http",
        &["event", "url", "items", "id"],
        &["every", "version", "items_optional", "headers", "secret_env", "pages", "ca_file", "timeout"],
    ),
    ("imap", &["url", "mailbox_id"], &["event", "secret_env", "token_command", "every", "ca_file", "timeout"]),
    ("timer", &["event"], &["data", "every", "cron", "timezone"]),
    (
        "tool",
        &["event", "tool", "items", "id"],
        &["every", "arguments", "version", "items_optional", "endpoint", "timeout"],
    ),
];
const COMMON_KEYS: [&str; 3] = ["name", "kind", "workspace"];
const MAIL_EVENT: &str = "email_mailbox.message_received";
const DURATIONS: std::ops::RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_secs(366 * 86_400);

/// The keys of all five kinds, as they are written.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Keys {
    name: String,
    kind: String,
    workspace: Option<String>,
    event: Option<String>,
    #[serde(with = "humantime_serde")]
    every: Option<Duration>,
    #[serde(with = "humantime_serde")]
    timeout: Option<Duration>,
    data: Map<String, Value>,
    cron: Option<String>,
    timezone: Option<String>,
    url: String,
    headers: BTreeMap<String, String>,
    secret_env: Option<String>,
    ca_file: Option<PathBuf>,
    pages: Option<std::num::NonZeroUsize>,
    items: String,
    items_optional: bool,
    id: String,
    version: Option<String>,
    tool: String,
    arguments: Map<String, Value>,
    endpoint: Option<String>,
    mailbox_id: String,
    token_command: Option<Vec<String>>,
}

#[derive(Clone, Debug)]
pub struct Fetched {
    pub name: String,
    pub workspace: String,
    pub event: String,
    pub secret_env: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// For each answer.
    pub timeout: Duration,
    pub kind: Kind,
    /// Its table as it is written, by which a reload sees a change.
    pub table: Value,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Timer { schedule: Schedule, data: Map<String, Value> },
    Feed { every: Duration, address: Address },
    Http { every: Duration, address: Address, list: List, pages: usize },
    Tool { every: Duration, endpoint: String, tool: String, arguments: Map<String, Value>, list: List },
    Imap(Mailbox),
}

#[derive(Clone, Debug)]
pub struct Address {
    pub url: CallbackUrl,
    /// `{secret}` in a value stands for the secret.
    pub headers: Vec<(HeaderName, String)>,
}

/// JSON pointers: to the list in an answer, and into each of its items.
#[derive(Clone, Debug)]
pub struct List {
    pub items: String,
    /// An answer without the list is an empty one.
    pub is_optional: bool,
    pub id: String,
    pub version: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Mailbox {
    pub is_tls: bool,
    /// With its port.
    pub host: String,
    pub user: String,
    pub folder: String,
    pub mailbox_id: String,
    pub every: Option<Duration>,
    /// A program with its arguments, and the folder in which it runs.
    pub token_command: Option<(Vec<String>, PathBuf)>,
}

impl Fetched {
    pub fn kind_name(&self) -> &str {
        self.table["kind"].as_str().unwrap_or_default()
    }

    pub fn secret(&self) -> anyhow::Result<Option<String>> {
        let read = |variable| secret_from(variable, &format!("the source {:?}", self.name));
        self.secret_env.as_deref().map(read).transpose()
    }

    /// The keys that decide what its items are. After a change of one, what was known says nothing of what is new.
    pub fn identity(&self) -> Value {
        let keys: &[_] = match self.kind {
            Kind::Timer { .. } => &["every", "cron", "timezone"],
            _ => &["kind", "url", "headers", "endpoint", "tool", "arguments", "items", "id", "version"],
        };
        keys.iter().map(|key| self.table[key].clone()).collect()
    }

    /// `config` has its catalog and endpoints already.
    pub(super) fn read(
        table: &Value,
        path: &str,
        folder: &Path,
        config: &Config,
        mistakes: &mut Mistakes,
    ) -> Option<Self> {
        let (kind, needed, optional) = KINDS.into_iter().find(|(kind, ..)| table["kind"] == *kind)?;
        let (before, known) = (mistakes.count(), [&COMMON_KEYS, needed, optional].concat());
        for key in table.as_object()?.keys().filter(|key| !known.contains(&key.as_str())) {
            let message = format!("unknown key `{key}`, expected one of `{}`", known.join("`, `"));
            mistakes.add(&format!("{path}.{key}"), message);
        }
        for key in needed.iter().filter(|key| table[key].is_null()) {
            mistakes.add(path, format!("missing key `{key}`, which the kind {kind} needs"));
        }
        let keys = read::<Keys>(table.clone(), path, mistakes).filter(|_| mistakes.count() == before)?;
        Reader { keys, path, folder, config, mistakes }.source(table)
    }
}

struct Reader<'a> {
    keys: Keys,
    path: &'a str,
    folder: &'a Path,
    config: &'a Config,
    mistakes: &'a mut Mistakes,
}

impl Reader<'_> {
    fn take<T>(&mut self, key: &str, outcome: Result<T, impl ToString>) -> Option<T> {
        outcome.map_err(|message| self.mistakes.add(&format!("{}.{key}", self.path), message)).ok()
    }

    fn require(&mut self, holds: bool, key: &str, message: &str) {
        self.take(key, if holds { Ok(()) } else { Err(message) });
    }

    fn source(mut self, table: &Value) -> Option<Fetched> {
        self.require(self.keys.name.len() <= 64, "name", "give at most 64 characters, since events' ids begin with it");
        for (key, duration) in [("every", self.keys.every), ("timeout", self.keys.timeout)] {
            let is_possible = duration.is_none_or(|duration| DURATIONS.contains(&duration));
            self.require(is_possible, key, "give a duration from \"10ms\" to a year");
        }
        let event = self.keys.event.clone().unwrap_or(MAIL_EVENT.into());
        let is_own = self.config.catalog.get(&event).is_ok_and(|kind| kind.takes_events());
        self.require(is_own, "event", &format!("{event:?} must be a type under [[events]], and not a derived one"));
        let ca_file = self.keys.ca_file.as_ref().map(|file| self.folder.join(file));
        self.take(
            "ca_file",
            ca_file.as_deref().map(crate::tls::certificates).transpose().map_err(|error| format!("{error:#}")),
        );

        let every = self.keys.every.unwrap_or(Duration::from_secs(300));
        let kind = match self.keys.kind.as_str() {
            "timer" => Kind::Timer { schedule: self.schedule()?, data: self.keys.data.clone() },
            "feed" => Kind::Feed { every, address: self.address()? },
            "http" => Kind::Http {
                every,
                list: self.list(),
                address: self.address()?,
                pages: self.keys.pages.map_or(100, usize::from),
            },
            "tool" => {
                let (tool, arguments) = (self.keys.tool.clone(), self.keys.arguments.clone());
                Kind::Tool { every, list: self.list(), endpoint: self.endpoint()?, tool, arguments }
            }
            _ => Kind::Imap(self.mailbox()?),
        };
        let workspace = self.keys.workspace.clone().unwrap_or(DEFAULT_WORKSPACE.into());
        self.take("workspace", check_tenant("workspace", &workspace));
        let Keys { name, secret_env, timeout, .. } = self.keys;
        let timeout = timeout.unwrap_or(Duration::from_secs(20));
        Some(Fetched { name, workspace, event, secret_env, ca_file, timeout, kind, table: table.clone() })
    }

    fn schedule(&mut self) -> Option<Schedule> {
        match (self.keys.every, self.keys.cron.clone(), self.keys.timezone.clone()) {
            (Some(every), None, None) => Some(Schedule::Every(every)),
            (Some(_), None, Some(_)) => self.take("timezone", Err("only `cron` has a time zone")),
            (None, Some(cron), zone) => {
                let zone = zone.map_or(Ok(TimeZone::UTC), |name| TimeZone::get(&name));
                let zone = self.take("timezone", zone.map_err(|_| "give a zone's name, such as \"Europe/Lisbon\""))?;
                self.take("cron", Schedule::cron(&cron, zone))
            }
            _ => self.take("every", Err("give either `every` or `cron`")),
        }
    }

    fn address(&mut self) -> Option<Address> {
        let mut headers = Vec::new();
        for (name, value) in self.keys.headers.clone() {
            let header = name.parse().ok().filter(|_| HeaderValue::from_str(&value).is_ok());
            headers.extend(self.take("headers", header.ok_or(format!("{name:?} is no header"))).zip(Some(value)));
        }
        let wants_secret = headers.iter().any(|(_, value)| value.contains("{secret}"));
        self.require(!wants_secret || self.keys.secret_env.is_some(), "headers", "{secret} needs secret_env");
        self.require(!self.keys.url.contains("{secret}"), "url", "{secret} can stand only in `headers`");
        Some(Address { url: self.take("url", CallbackUrl::parse(&self.keys.url, true))?, headers })
    }

    fn list(&mut self) -> List {
        let list = List {
            items: self.keys.items.clone(),
            is_optional: self.keys.items_optional,
            id: self.keys.id.clone(),
            version: self.keys.version.clone(),
        };
        for (key, pointer) in [("items", Some(&list.items)), ("id", Some(&list.id)), ("version", list.version.as_ref())]
        {
            let is_pointer =
                |text: &String| text.is_empty() || text.starts_with('/') && !text.split('/').any(|step| step == "*");
            self.require(
                pointer.is_none_or(is_pointer),
                key,
                "give a JSON pointer without `*`, which starts with \"/\", or \"\" for the whole",
            );
        }
        list
    }

    /// Its events go to its endpoint's workspace, unless it names another.
    fn endpoint(&mut self) -> Option<String> {
        let named = self.keys.endpoint.clone();
        let endpoints =
            self.config.endpoints.iter().filter(|endpoint| endpoint.upstream.is_some() || endpoint.command.is_some());
        let found = match endpoints
            .filter(|endpoint| named.as_ref().is_none_or(|path| *path == endpoint.path))
            .collect::<Vec<_>>()[..]
        {
            [endpoint] => Ok(endpoint),
            _ => Err("give the `path` of an endpoint under [[mcp.endpoints]] that has an `upstream` or a `command`"),
        };
        let endpoint = self.take("endpoint", found)?;
        if endpoint.workspace != ANY_WORKSPACE {
            self.keys.workspace.get_or_insert(endpoint.workspace.clone());
        }
        Some(endpoint.path.clone())
    }

    fn mailbox(&mut self) -> Option<Mailbox> {
        let message = "give either secret_env, the variable that holds the password, or token_command";
        self.require(self.keys.secret_env.is_some() != self.keys.token_command.is_some(), "secret_env", message);
        let has_program = self.keys.token_command.as_ref().is_none_or(|command| !command.is_empty());
        self.require(has_program, "token_command", "give the program and its arguments");

        let is_whole =
            |url: &Url| matches!(url.scheme(), "imap" | "imaps") && url.has_host() && !url.username().is_empty();
        let url = Url::parse(&self.keys.url).ok().filter(is_whole);
        let url = self.take("url", url.ok_or("give one like \"imaps://me@example.com@imap.example.com/INBOX\""))?;
        let is_tls = url.scheme() == "imaps";
        let host = format!("{}:{}", url.host_str()?, url.port().unwrap_or(if is_tls { 993 } else { 143 }));
        // Only in a web URL is the host read as an IP address.
        let is_here = Url::parse(&format!("http://{host}")).is_ok_and(|url| is_loopback(&url));
        self.require(is_tls || is_here, "url", "imap:// has no TLS, so it is only for this machine; use imaps://");
        self.require(url.password().is_none(), "url", "put the password into the variable that secret_env names");
        self.require(url.query().or(url.fragment()).is_none(), "url", "write ? as %3F and # as %23");
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Some(Mailbox {
            is_tls,
            host,
            user: decoded(url.username()),
            folder: decoded(Some(url.path().trim_matches('/')).filter(|folder| !folder.is_empty()).unwrap_or("INBOX")),
            mailbox_id: self.keys.mailbox_id.clone(),
            every: self.keys.every,
            token_command: self.keys.token_command.clone().map(|command| (command, Path::new(".").join(self.folder))),
        })
    }
}
