//! `rookery check` and `rookery migrate`.

use anyhow::Result;

use crate::agent::Target;
use crate::config;
use crate::config::Origin;
use crate::terminal::{printable, say};

pub async fn check(origin: &Origin, target: &Target) -> Result<()> {
    let config = config::load(origin)?;
    // A file is often checked where its secrets are not, so these do not make it wrong.
    let sources = config.sources.iter().map(|source| crate::sources::Provider::new(source).err());
    let secrets = config.fetched.iter().map(|source| source.secret().err());
    for error in sources
        .chain(secrets)
        .chain(config.endpoints.iter().map(|endpoint| crate::mcp::Site::new(endpoint).err()))
        .flatten()
    {
        eprintln!("note: to start, {error:#}");
    }
    let name = origin.path().map_or("The built-in configuration".into(), |path| path.display().to_string());
    say(format_args!(
        "{name} is valid. Event types: {}. Sources: {}. Endpoints: {}.",
        config.catalog.types().len(),
        config.sources.len() + config.fetched.len(),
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
