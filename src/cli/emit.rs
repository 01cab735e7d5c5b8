//! `rookery emit`: sends events with the admin key.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use awc::http::Method;
use indicatif::{ProgressBar, ProgressStyle};
use rookery_actors::model::json;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Common;
use crate::agent::{Client, Refused};
use crate::config::{ANY_WORKSPACE, DEFAULT_WORKSPACE};
use crate::terminal::{self, say, table};

const BATCH_EVENTS: usize = 2000;
const BATCH_BYTES: usize = 2 * 1024 * 1024;
/// How often a batch is offered again to a router that asks for a pause.
const PAUSES: u32 = 30;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rookery emit order.placed shop=utrecht total:=64.5
  rookery emit order.placed '{\"shop\": \"utrecht\"}'
  rookery emit --file events.ndjson     whole events: one, an array, or one on each line
  cat payloads.ndjson | rookery emit order.placed --file -")]
pub struct Emit {
    /// The event type. Without it, whole events are read from --file or standard input
    name: Option<String>,
    /// The payload: a JSON object, or key=text and key:=json
    #[arg(conflicts_with = "file")]
    data: Vec<String>,
    /// Read events, or with NAME their payloads, from this file; - is standard input
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// The event's id, which makes a repeat a duplicate
    #[arg(long, requires = "name", conflicts_with = "file")]
    id: Option<String>,
    /// For events that name none [default: default]
    #[arg(long, short)]
    workspace: Option<String>,
}

fn read(file: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    if file == Path::new("-") {
        ensure!(
            !std::io::stdin().is_terminal(),
            "there is nothing to send; name an event type, or give events with --file or through a pipe"
        );
        std::io::stdin().read_to_end(&mut bytes)?;
    } else {
        bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    }
    Ok(crate::web::body::text(&bytes).ok().context("the input is not UTF-8; save it in that encoding")?.into_owned())
}

/// The objects in an array, or one after the other.
fn objects(text: &str) -> Result<Vec<&str>> {
    let values: Result<Vec<&RawValue>, _> = if text.trim_start().starts_with('[') {
        serde_json::from_str(text)
    } else {
        serde_json::Deserializer::from_str(text).into_iter().collect()
    };
    let values: Vec<_> =
        values.context("the input is not JSON, and nothing was sent")?.into_iter().map(RawValue::get).collect();
    ensure!(!values.is_empty(), "the input has no events");
    if let Some(value) = values.iter().find(|value| !value.starts_with('{')) {
        bail!("line {} is not a JSON object, and nothing was sent", line_of(text, value));
    }
    Ok(values)
}

fn line_of(text: &str, part: &str) -> usize {
    text[..json::span(text, part).start].matches('\n').count() + 1
}

impl Emit {
    fn event(&self, object: &str) -> String {
        let event = self.name.as_ref().map_or_else(
            || object.into(),
            |name| json::with_member(&json!({ "name": name, "eventId": self.id }).to_string(), "data", object),
        );
        match json::member(&event, "workspace") {
            None | Some("null") => json::with_member(
                &event,
                "workspace",
                &json::quote(self.workspace.as_deref().unwrap_or(DEFAULT_WORKSPACE)),
            ),
            Some(_) => event,
        }
    }

    pub(super) async fn run(mut self, common: &Common) -> Result<()> {
        // `rookery emit events.ndjson` can mean only one thing.
        if self.file.is_none()
            && self.data.is_empty()
            && self.name.as_ref().is_some_and(|name| name == "-" || Path::new(name).is_file())
        {
            self.file = self.name.take().map(Into::into);
        }
        let text = match (&self.file, &self.name) {
            (None, Some(_)) => terminal::object(&self.data)?,
            (file, _) => read(file.as_deref().unwrap_or(Path::new("-")))?,
        };
        let (objects, client) = (objects(&text)?, Client::connect(&common.target())?);
        let workspace = self.workspace.as_deref().unwrap_or(ANY_WORKSPACE);
        let target = format!(
            "/api/events?workspace={}",
            url::form_urlencoded::byte_serialize(workspace.as_bytes()).collect::<String>()
        );
        let bar =
            if objects.len() > BATCH_EVENTS { ProgressBar::new(objects.len() as u64) } else { ProgressBar::hidden() };
        bar.set_style(ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} events, {eta} left")?);

        let mut results = Vec::<Value>::new();
        while results.len() < objects.len() {
            let (rest, mut body) = (&objects[results.len()..], String::new());
            for object in rest.iter().take(BATCH_EVENTS) {
                if !body.is_empty() && body.len() + object.len() > BATCH_BYTES {
                    break;
                }
                body.extend([&*self.event(object), "\n"]);
            }
            let answer = send(&client, &target, body).await.map_err(|error| {
                let index =
                    error.downcast_ref::<Refused>().and_then(|refused| refused.index).filter(|_| objects.len() > 1);
                let place = index
                    .and_then(|index| rest.get(index))
                    .map(|object| format!("line {}: ", line_of(&text, object)))
                    .unwrap_or_default();
                let stored = (!results.is_empty()).then(|| {
                    format!(" The {} events before line {} are stored.", results.len(), line_of(&text, rest[0]))
                });
                anyhow::anyhow!("{place}{error:#}{}", stored.unwrap_or_default())
            })?;
            results.extend(
                answer["events"]
                    .as_array()
                    .filter(|events| !events.is_empty())
                    .context("the answer lists no events; is that a Rookery router?")?
                    .iter()
                    .cloned(),
            );
            bar.set_position(results.len() as u64);
        }
        bar.finish_and_clear();
        let count = |status: &str| results.iter().filter(|result| result["status"] == status).count();
        match results.len() {
            _ if common.json => say(json!({ "events": results })),
            ..=20 => say(table(&results, &["eventId", "status"])),
            _ => say(format_args!(
                "Accepted: {}. Duplicates: {}. Too large for a webhook: {}.",
                count("accepted"),
                count("duplicate"),
                count("too_large")
            )),
        }
    }
}

async fn send(client: &Client, target: &str, body: String) -> Result<Value> {
    let (body, mut pauses) = (bytes::Bytes::from(body), 0);
    loop {
        match client.text(Method::POST, target, body.clone()).await {
            Err(error) if pauses < PAUSES && Refused::status_of(&error) == Some(429) => pauses += 1,
            answer => return Ok(serde_json::from_str(&answer?)?),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
