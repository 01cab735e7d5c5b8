//! `rookery verify`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::config::{self, Origin};
use crate::store::embedded::{Report, verify};
use crate::terminal::{json_line, printable, say};

#[derive(clap::Args)]
pub struct Verify {
    /// A data folder or a backup [default: storage.dir]
    dir: Option<PathBuf>,
    /// Replace what is damaged by what can still be read of it
    #[arg(long)]
    salvage: bool,
}

impl Verify {
    pub fn run(self, origin: &Origin, as_json: bool) -> Result<()> {
        let dir = match self.dir {
            Some(dir) => dir,
            None => {
                let storage = config::load(origin)?.storage;
                let advice = "check that with pg_amcheck and pg_checksums, or name a folder";
                ensure!(storage.postgres.is_none(), "this router's data is in PostgreSQL; {advice}");
                storage.dir
            }
        };
        // A database that panics on bad bytes is a finding, and is reported as one.
        std::panic::set_hook(Box::new(|_| {}));
        let report = verify(&dir, self.salvage);
        drop(std::panic::take_hook());
        let report = report?;
        if as_json {
            say(json_line(&serde_json::to_string(&report)?))?;
        } else {
            describe(&report, self.salvage).iter().try_for_each(|line| say(printable(line)))?;
        }
        ensure!(
            self.salvage || report.findings.is_empty(),
            "{} is damaged; restore a backup, or run this again with --salvage",
            dir.display()
        );
        Ok(())
    }
}

fn describe(report: &Report, salvaged: bool) -> Vec<String> {
    let Report { events, lost_earlier, subscriptions, is_state_checked, findings, set_aside } = report;
    let (mut lines, heading) = (Vec::new(), if salvaged { "Lost" } else { "A salvage would lose" });
    for finding in findings {
        lines.push(format!("{} is damaged: {}.", finding.file.display(), finding.damage));
        lines.extend(finding.losses.iter().map(|loss| format!("  {heading}: {loss}")));
        lines.extend(finding.losses.is_empty().then(|| format!("  {heading}: Nothing.")));
    }
    let verdict = match (findings.is_empty(), salvaged) {
        (true, _) => "Nothing is damaged",
        (false, true) => "Salvaged",
        (false, false) => "The rest is sound",
    };
    lines.push(format!("{verdict}. Events: {events}. Subscriptions: {subscriptions}."));
    lines.extend((*lost_earlier > 0).then(|| format!("Events that were lost earlier: {lost_earlier}.")));
    if !is_state_checked && findings.is_empty() {
        lines.push("The state has format 1, in which a loss of the latest changes cannot be noticed.".into());
    }
    let advice = |folder: &PathBuf| format!("Copies of the damaged files are in {}.", folder.display());
    lines.extend(set_aside.as_ref().map(advice));
    lines
}
