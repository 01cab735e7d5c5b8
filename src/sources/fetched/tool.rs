//! `tool`: a list in the result of an upstream's tool.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use rookery_actors::callback::Dialer;
use rookery_actors::model::json::{self, excerpt};
use rookery_actors::model::login::Login;
use serde_json::{Map, Value, json};

use super::memory::Memory;
use super::{ANSWER_BYTES, Fetcher, Found, Source, list};
use crate::config::source::List;
use crate::sources::parse::unquote;

/// An upstream, as a source needs it.
#[async_trait(?Send)]
pub trait Tools: Send + Sync {
    /// Returns the text of the result of `tools/call`.
    async fn call(&self, dialer: &Dialer, login: &Login, params: Value) -> Result<String>;
}

/// By the path of their endpoint.
pub type Upstreams = HashMap<String, Arc<dyn Tools>>;

pub struct Tool<'a> {
    pub source: &'a Source,
    pub every: Duration,
    pub name: &'a str,
    pub arguments: &'a Map<String, Value>,
    pub list: &'a List,
}

impl Tool<'_> {
    async fn call(&self) -> Result<String> {
        let Source { config, dialer, tools, .. } = self.source;
        let login =
            Login { id: format!("source:{}", config.name), workspace: config.workspace.clone(), ..Login::default() };
        let call = tools.as_ref().context("it has no upstream")?.call(
            dialer,
            &login,
            json!({ "name": self.name, "arguments": self.arguments }),
        );
        let late = || format!("no result came within {}; see `timeout`", humantime::format_duration(config.timeout));
        let result = tokio::time::timeout(config.timeout, call).await.ok().with_context(late)??;
        ensure!(result.len() <= ANSWER_BYTES, "the result has more than {ANSWER_BYTES} bytes");
        Ok(result)
    }

    /// Reads the first of these that has the list: `structuredContent`, a text block for each item, or the JSON in one text block.
    fn read(&self, result: &str) -> Result<Found> {
        let blocks = json::member(result, "content").and_then(json::items).unwrap_or_default();
        let text = |block| unquote(json::member(block, "text").or_else(|| json::pointed(block, "/resource/text"))?);
        let texts: Vec<_> = blocks.iter().copied().filter_map(text).collect();
        if json::member(result, "isError") == Some("true") {
            bail!("it reports an error: {}", excerpt(&texts.join(" ")));
        }
        let is_whole = self.list.items.is_empty();
        let structured = json::member(result, "structuredContent").filter(|value| *value != "null");
        // It has to be an object, so Python's SDK wraps a list.
        let unwrapped = structured.and_then(|value| json::member(value, "result")).filter(|_| is_whole);
        let joined = (is_whole && texts.len() > 1).then(|| format!("[{}]", texts.join(",")));
        let within_prose = texts.iter().filter_map(|text| text.get(text.find(['[', '{'])?..=text.rfind([']', '}'])?));
        let mut first_error = None;
        for answer in [structured, unwrapped, joined.as_deref()].into_iter().flatten().chain(within_prose) {
            let mut found = Found::default();
            match list::read(self.list, answer, &mut found) {
                Ok(()) => return Ok(found),
                Err(error) => drop(first_error.get_or_insert(error)),
            }
        }
        // A block for each item of an empty list is no block at all.
        let is_empty = blocks.is_empty() || self.list.is_optional;
        let no_json = || anyhow!("its result has no JSON, but {}; see `items_optional`", excerpt(&texts.join(" ")));
        first_error.or_else(|| (!is_empty).then(no_json)).map_or(Ok(Found::default()), Err)
    }
}

#[async_trait(?Send)]
impl Fetcher for Tool<'_> {
    async fn look(&mut self, memory: &Memory) -> Result<Found> {
        let found = self.call().await.and_then(|result| self.read(&result));
        let mut found = found.with_context(|| format!("the tool {}", self.name))?;
        list::oldest_first(&mut found.items, memory);
        Ok(found)
    }

    fn pause(&self) -> Duration {
        self.every
    }
}
