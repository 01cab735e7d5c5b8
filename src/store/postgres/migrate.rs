//! Copies a stopped embedded store into an empty database.

use anyhow::{Result, ensure};
use futures_util::stream::iter;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use rookery_actors::model::time::Moment;
use rookery_actors::store::{Bounds, EventLog, SubscriptionWrite};

use super::appender::Rows;
use super::database::{Address, Database, LONG_WORK_TIMEOUT, Params, query};
use super::log::{RECORD, history_columns};
use super::state::{INSERT_DOCUMENT, bytes_of, write_subscription};
use super::{bigint, prepare};
use crate::store::embedded::Embedded;

/// Statements that are sent ahead of their answers.
const PIPELINED: usize = 256;

/// Everything is copied in one transaction. Returns how many events and subscriptions that was.
pub async fn migrate(from: &Embedded, url: &str) -> Result<(u64, usize)> {
    let address = Address::parse(url)?;
    prepare(&address, &from.sealer).await?;
    let database = Database::new(&address, 1)?.with_deadline(LONG_WORK_TIMEOUT);
    let connection = database.lend().await?;
    let run = async |script| database.in_time(connection.batch_execute(script).err_into()).await;
    let ask = async |sql, params: Params<'_>| database.in_time(query(&connection, sql, params)).await;
    run("BEGIN; SET LOCAL idle_in_transaction_session_timeout = 0; LOCK log, nodes").await?;
    let is_in_use =
        "SELECT head > 0 OR EXISTS (SELECT FROM documents WHERE kind NOT IN ('layouts', 'scopes', 'outline', 'retention'))
                     OR EXISTS (SELECT FROM nodes WHERE expires > now()) FROM log";
    ensure!(
        !ask(is_in_use, &[]).await?[0].get::<_, bool>(0),
        "the database already has Rookery's data or a running node; migrate into an empty one"
    );
    run("DELETE FROM documents").await?;

    let (dump, Bounds { trimmed, head }) = (from.state.dump().await?, from.log.bounds().await?);
    // With no incarnation, the first append begins an epoch, so no cursor from later use of the folder is valid here.
    let begin = "UPDATE log SET head = $1, trimmed = $1, epochs = $2, incarnation = ''";
    ask(begin, &[&bigint(trimmed), &postcard::to_stdvec(&*from.log.epochs())?]).await?;
    ask("UPDATE partitions SET routed = $1", &[&bigint(dump.routed)]).await?;
    let mut copied = trimmed;
    while copied < head {
        let events = from.log.read(copied, usize::MAX).await?;
        ensure!(!events.is_empty(), "the event log lacks position {}", copied + 1);
        database.in_time(Rows::of(&events, Moment::now())?.insert(&connection)).await?;
        copied += events.len() as u64;
    }
    let mut copied = trimmed;
    while copied < head {
        let (entries, through) = from.log.history(copied + 1..=head, false).await?;
        let (failures, firsts, lasts, packed) = history_columns(entries)?;
        ask(RECORD, &[&failures, &firsts, &lasts, &packed]).await?;
        copied = through;
    }

    let subscriptions = iter(&dump.saved).map(async |saved| {
        let (id, new) = (saved.subscription.id, Some(saved.subscription.clone()));
        let write = SubscriptionWrite { id, old: None, new, limit: u64::MAX };
        database.in_time(write_subscription(&connection, &from.sealer, &write, saved.progress.as_ref())).await
    });
    subscriptions.buffered(PIPELINED).try_for_each(async |_| Ok(())).await?;
    let documents = iter(&dump.documents).map(async |(kind, id, document)| {
        let (tags, body) = (bytes_of(&document.tags), document.body.as_bytes());
        ask(INSERT_DOCUMENT, &[kind, &id.as_bytes(), &tags, &body]).await
    });
    documents.buffered(PIPELINED).try_for_each(async |_| Ok(())).await?;
    run("COMMIT").await?;
    Ok((head - trimmed, dump.saved.len()))
}
