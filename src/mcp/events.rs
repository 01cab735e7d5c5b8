//! `events/list`, `events/subscribe`, `events/unsubscribe` and `events/poll`.

use std::fmt::Write;

use rookery_actors::model::error::Chain;
use rookery_actors::model::event::write_cursor;
use rookery_actors::model::json::excerpt;
use rookery_actors::model::login::Login;
use rookery_actors::model::refusal::Refusal;
use rookery_actors::model::scope::WEBHOOK_SCOPE;
use rookery_actors::model::secret::SigningSecret;
use rookery_actors::model::time::{Moment, millis};
use rookery_actors::router::{Identity, SubscribeRequest, Subscribed, Topic};
use rookery_actors::store::Order;
use rookery_actors::subscription::Report;
use serde_json::{Value, json};

use super::rpc::{CLIENT_KEY, Call};
use super::{handshake, params};
use crate::context::App;

const TYPES_PER_PAGE: usize = 100;
const POLL_EVENTS: u64 = 100;
const MOST_POLL_EVENTS: u64 = 1000;
const NEXT_POLL_MS: u64 = 2000;

pub fn list(app: &App, login: &Login, call: &Call) -> Result<Value, Refusal> {
    let catalog = app.router.catalog();
    let mut types = catalog.all_types().iter().filter(|kind| login.view(kind).is_ok());
    let cursor = &call.params["cursor"];
    if !cursor.is_null() && !types.any(|kind| *cursor == kind.name) {
        return Err(Refusal::Invalid("`cursor` does not belong to this list; list again without one.".into()));
    }
    let page: Vec<_> = types.by_ref().take(TYPES_PER_PAGE).map(|kind| login.describe(kind)).collect();
    let mut result = json!({ "events": page });
    if let (Some(last), Some(_)) = (page.last(), types.next()) {
        result["nextCursor"] = last["name"].clone();
    }
    Ok(call.cacheable(result, true))
}

pub async fn subscribe(app: &App, login: &Login, call: &Call) -> Result<Value, Refusal> {
    let subscribed = async { app.router.subscriptions.subscribe(subscribe_request(app, login, call)?).await }.await;
    let Subscribed { id, lease_end, cursor, truncated, renewal } = subscribed.inspect_err(|refusal| {
        // The operator may know more about a callback than its client is told.
        let cause = if let Refusal::Callback(error) = refusal {
            format!("The callback was not verified: {}.", Chain(error))
        } else {
            refusal.to_string()
        };
        let name = excerpt(call.params["name"].as_str().unwrap_or_default());
        app.router.notices.add(
            Topic::FailedSubscribe,
            Some(&login.workspace),
            &format!("login {} ({})", login.name, login.id),
            &format!("{name}: {cause}"),
        );
    })?;
    let cursor = cursor.map(|cursor| cursor.to_string());
    let mut result = json!({ "id": id.to_string(), "refreshBefore": lease_end.to_string(), "cursor": cursor, "truncated": truncated });
    if let Some(report) = renewal {
        result["deliveryStatus"] = delivery_status(&report);
    }
    Ok(result)
}

fn subscribe_request(app: &App, login: &Login, call: &Call) -> Result<SubscribeRequest, Refusal> {
    let params = &call.params;
    let (kind, arguments) = (params::event_type(app, params)?, params::arguments(params));
    login.require([kind.scope.as_str(), WEBHOOK_SCOPE])?;
    let selector = login.select(&kind, arguments)?;
    if !params["delivery"]["mode"].is_null() {
        match params::string(params, "delivery.mode")? {
            "webhook" => {}
            mode => return Err(Refusal::UnsupportedMode(mode.into())),
        }
    }
    let url = params::callback_url(params, app.router.callbacks().dialer.allows_http())?;
    let secret = SigningSecret::parse(params::string(params, "delivery.secret")?);
    let secret = secret.ok_or_else(|| {
        Refusal::Invalid("`delivery.secret` must be whsec_ followed by the base64 of 24 to 64 random bytes.".into())
    })?;
    // What an OAuth client registered counts for more than what it says of itself.
    let registered = login.parent.as_ref().and(login.client.clone());
    Ok(SubscribeRequest {
        client: registered.or_else(|| handshake::client(&params["_meta"][CLIENT_KEY])).or_else(|| login.client.clone()),
        login: login.clone(),
        identity: Identity { name: kind.name.clone(), arguments: arguments.clone(), url },
        selector,
        secret,
        dialect: call.dialect,
        ttl: params::duration(params, "ttlMs")?,
        resume: params::resume(params)?,
    })
}

/// A callback that is down is not `throttled`: the specification keeps that for delay without failure.
fn delivery_status(report: &Report) -> Value {
    let mut status = json!({ "active": true, "lastError": report.error.map(|error| error.latest.reason()) });
    let failed_since = report.error.map(|error| error.failing_since);
    for (key, time) in [("lastDeliveryAt", report.last_delivery_at), ("failedSince", failed_since)] {
        time.into_iter().for_each(|time| status[key] = time.to_string().into());
    }
    if let Some(until) = report.throttled_until {
        status["throttled"] = true.into();
        if until != Moment::NEVER {
            status["retryAfterMs"] = millis(until.since(Moment::now())).into();
        }
    }
    status
}

pub async fn unsubscribe(app: &App, login: &Login, call: &Call) -> Result<Value, Refusal> {
    let params = &call.params;
    let (name, arguments) = (params::string(params, "name")?.into(), params::arguments(params).clone());
    let existed = app
        .router
        .subscriptions
        .unsubscribe(login, &Identity { name, arguments, url: params::callback_url(params, true)? })
        .await?;
    if !existed && call.dialect.refuses_idle_unsubscribe() { Err(Refusal::UnknownSubscription) } else { Ok(json!({})) }
}

pub async fn poll(app: &App, login: &Login, call: &Call) -> Result<String, Refusal> {
    let (params, reader) = (&call.params, app.router.reader());
    let selector = login.select(&params::event_type(app, params)?, params::arguments(params))?;
    if !selector.kind.replay {
        return Err(Refusal::UnsupportedMode("poll".into()));
    }
    let (limit, resume) = (params::count(params, "maxEvents", POLL_EVENTS, MOST_POLL_EVENTS)?, params::resume(params)?);
    let start = reader.start(&selector, resume).await?;
    let page = reader.page(&selector, start.position + 1..=start.head, Order::OldestFirst, limit, usize::MAX).await?;
    // Retention may have passed the start while the page was read.
    let is_overtaken = reader.log.watch().borrow().trimmed.min(start.head) > start.position;
    let truncated = start.truncated || is_overtaken || !page.damaged.is_empty();

    let mut result =
        String::with_capacity(256 + page.events.iter().map(|event| event.agent_data().len() + 192).sum::<usize>());
    result.push_str(r#"{"events":["#);
    for (index, event) in page.events.iter().enumerate() {
        result.push_str(if index == 0 { "" } else { "," });
        event.write_open(&mut result, event.agent_data());
        result.push('}');
    }
    result.push(']');
    write_cursor(&mut result, Some(reader.log.epochs().cursor(page.through)));
    let _ = write!(
        result,
        r#","truncated":{truncated},"hasMore":{},"nextPollMs":{NEXT_POLL_MS}}}"#,
        page.through < start.head
    );
    Ok(result)
}
