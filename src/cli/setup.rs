//! `rookery init` and `rookery check`.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

use crate::agent::Target;
use crate::config;
use crate::config::Origin;
use crate::terminal::{printable, say};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Starter {
    Github,
    Stripe,
}

pub fn init(origin: &Origin, starter: Option<Starter>) -> Result<()> {
    let file = origin.file.as_deref().unwrap_or(Path::new(config::DEFAULT_FILE));
    let text = match starter {
        None => config::BUILT_IN,
        Some(Starter::Github) => include_str!("../../examples/sources/github.toml"),
        Some(Starter::Stripe) => include_str!("../../examples/sources/stripe.toml"),
    };
    let hint =
        || format!("cannot make {}; if it exists, move it away or name another file with --config", file.display());
    std::fs::File::create_new(file).with_context(hint)?.write_all(text.as_bytes())?;
    let serve = origin.file.as_ref().map_or("rookery".into(), |file| format!("rookery --config {}", file.display()));
    let config = config::load(&Origin { file: Some(file.into()), ..origin.clone() })?;
    let Some(source) = config.sources.first() else {
        return say(format_args!("Wrote {}. Put your event types in it, then run: {serve}", file.display()));
    };
    let (variable, address) = (
        &source.secret_env.all()[0],
        format!(
            "{}/ingest/{}",
            config.server.public_url.as_deref().unwrap_or("https://YOUR-PUBLIC-ADDRESS"),
            source.name
        ),
    );
    let steps = if matches!(starter, Some(Starter::Github)) {
        format!(
            "Make a secret and start the router:\n  export {variable}=$(openssl rand -hex 32); echo ${variable}\n  {serve}\n\n\
             Then on GitHub, under the repository's Settings > Webhooks > Add webhook:\n  Payload URL   {address}\n  Content type  application/json\n  \
             Secret        the one you just made\n  Events        Issues, Issue comments, Pull requests, Pull request reviews, Pushes, Releases, Workflow runs"
        )
    } else {
        let types: Vec<_> =
            config.catalog.types().iter().map(|kind| kind.name.trim_start_matches(&source.prefix)).collect();
        format!(
            "In Stripe's dashboard, under Webhooks, add an endpoint with snapshot payloads:\n  Endpoint URL  {address}\n  Events        {}\n\n\
             Then start the router with the signing secret that Stripe shows:\n  export {variable}=whsec_…\n  {serve}",
            types.join("\n                ")
        )
    };
    say(format_args!("Wrote {} with {} event types.\n\n{steps}", file.display(), config.catalog.types().len()))
}

pub async fn check(origin: &Origin, target: &Target) -> Result<()> {
    let config = config::load(origin)?;
    // A file is often checked where its secrets are not, so these do not make it wrong.
    let sources = config.sources.iter().map(|source| crate::sources::Provider::new(source).err());
    for error in sources.chain(config.endpoints.iter().map(|endpoint| crate::mcp::Site::new(endpoint).err())).flatten()
    {
        eprintln!("note: to start, {error:#}");
    }
    let name = origin.path().map_or("The built-in configuration".into(), |path| path.display().to_string());
    say(format_args!(
        "{name} is valid. Event types: {}. Sources: {}. Endpoints: {}.",
        config.catalog.types().len(),
        config.sources.len(),
        config.endpoints.len()
    ))?;
    match super::held::foresee(target, &config.catalog).await {
        Ok(effects) => effects.into_iter().try_for_each(say),
        Err(error) => {
            eprintln!("note: its effect on subscriptions is not known, because {}", printable(&format!("{error:#}")));
            Ok(())
        }
    }
}

pub async fn migrate(origin: &Origin) -> Result<()> {
    let storage = crate::config::load(origin)?.storage;
    let (dir, url) = (storage.dir.display(), &storage.postgres);
    let Some(url) = url else { anyhow::bail!("set storage.postgres to the database that is to get the data of {dir}") };
    anyhow::ensure!(storage.dir.join("state").exists(), "{dir} is not a data folder; set storage.dir to one");
    let from = crate::store::embedded::Embedded::open(&storage, &Default::default())?;
    let copied = crate::store::postgres::migrate(&from, url).await;
    from.log.close().await;
    let (events, subscriptions) = copied?;
    say(format!(
        "Copied {events} events and {subscriptions} subscriptions, with every login and key. {dir} is no longer needed\n\
         once each node has its secret key in ROOKERY_SECRET_KEY and its admin key in ROOKERY_ADMIN_KEY."
    ))
}
