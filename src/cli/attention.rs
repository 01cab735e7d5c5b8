//! `rookery attention`.

use anyhow::Result;
use awc::http::Method;
use serde_json::Value;

use super::manage::Admin;
use crate::agent::target;
use crate::terminal::cell;

impl Admin {
    pub async fn attention(&self, workspace: &Option<String>) -> Result<()> {
        let describe = |page: &Value, _: &str| {
            let concerns: Vec<_> = page["data"].as_array().into_iter().flatten().map(describe).collect();
            if concerns.is_empty() { "Nothing needs attention.".into() } else { concerns.join("\n\n") }
        };
        self.ask(Method::GET, &target("/api/attention", &[], &[("workspace", workspace)]), &Value::Null, describe).await
    }
}

fn describe(concern: &Value) -> String {
    let [state, subject, count, remedy] = ["state", "subject", "count", "remedy"].map(|key| cell(&concern[key]));
    let bound = if concern["count_exact"] == false { "at least " } else { "" };
    let line = |thing: &Value| match [cell(&thing["name"]), cell(&thing["id"])] {
        [name, id] if name == id => format!("\n  {name}"),
        [name, id] => format!("\n  {name} ({id})"),
    };
    let things: String = concern["things"].as_array().into_iter().flatten().map(line).collect();
    format!("{state} {subject}: {bound}{count}. {remedy}{things}")
}
