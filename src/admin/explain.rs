//! Answers "why did this subscription or listener not get this event?".

use rookery_actors::model::event::Event;
use rookery_actors::model::json::{excerpt, shorten};
use rookery_actors::model::limits::BODY_BYTES;
use rookery_actors::model::listener::Listener;
use rookery_actors::model::selector::{Miss, Selector};
use rookery_actors::model::subscription::{Status, Subscription, SubscriptionId};
use rookery_actors::model::time::Moment;
use rookery_actors::router::Ending;
use rookery_actors::subscription::Report;
use serde::Serialize;
use utoipa::ToSchema;

use super::deliveries::{self, Delivery, History};
use super::past::Judged;
use super::{Operator, handovers, listeners, past, subscriptions};
use crate::context::App;
use crate::web::problem::Problem;

#[derive(Serialize, ToSchema)]
pub struct Explanation {
    pub subscription: String,
    /// A word for programs: a delivery's status, why a subscription ended, or one of `other_workspace`, `other_type`,
    /// `filter`, `test_event`, `subscribed_later`, `login_revoked`, `held`, `suspended`, `own_event`, `paused`,
    /// `throttled` and `skipped`.
    pub reason: String,
    pub detail: String,
}

const DAMAGED: &str = "The event was not sent, because its stored copy is damaged. The router's log names the file.";

const PAUSED: &str = "It matched, and the event waits because an operator has paused the delivery.";
const SKIPPED: &str = "It matched, but an operator skipped the backlog that the event was in.";

type Answer = (&'static str, String);

pub async fn explain(
    app: &App,
    operator: &Operator,
    event: &Event,
    text: &str,
    history: &History,
) -> Result<Explanation, Problem> {
    let Ok(id) = text.parse::<SubscriptionId>() else {
        let is_mistyped = |problem: &Problem| problem.status == 404 && text.starts_with("sub_");
        let listener = match listeners::find(app, operator, text).await {
            Err(problem) if is_mistyped(&problem) => return Err(subscriptions::missing(text)),
            found => found?,
        };
        let (reason, detail) = at_listener(app, &listener, event).await?;
        return Ok(Explanation { subscription: listener.id, reason: reason.into(), detail });
    };
    let say = |(reason, detail): (&str, String)| {
        Ok(Explanation { subscription: id.to_string(), reason: reason.into(), detail })
    };
    if let Some(entries) = history.get(&id) {
        let delivery = deliveries::of(app, id, event, entries).await?;
        if let Some(ending) = delivery.ending.as_deref().filter(|_| delivery.status == "dropped") {
            let (Ending { at, reason: (reason, why), .. }, what) =
                (ending, if ending.is_final { "ended" } else { "was suspended" });
            let reason = match reason.as_str() {
                _ if !delivery.attempts.is_empty() => "dropped",
                "access_lost" if !ending.is_final => "suspended",
                reason => reason,
            };
            return say((reason, format!("It matched, but {what} at {at}, before the event was delivered. {why}")));
        }
        if delivery.status == "own_event"
            && let Some(selector) =
                selector_if_own(app, &*subscriptions::find(app, operator, text).await?, event).await?
        {
            return say(own_event(&selector, event));
        }
        let report = match delivery.status {
            "pending" => app.router.commands.inspect(id, 0).await?.map(|inspection| inspection.report),
            _ => None,
        };
        let is_untried = |report: &Report| report.waiting.after.is_some_and(|after| after < event.position);
        return say(match report.filter(is_untried).and_then(|report| report.throttled_until) {
            Some(Moment::NEVER) => ("paused", PAUSED.into()),
            Some(until) => throttled(until),
            None => outcome(&delivery, event),
        });
    }
    let then = app.router.type_of(event).await?;
    let record = match subscriptions::find(app, operator, text).await {
        Err(problem) if problem.status == 404 => {
            let ended =
                past::of(app, id).await?.into_iter().find(|ended| ended.is_final && operator.sees(&ended.workspace));
            let Ending { workspace, name, arguments, start, at, reason: (reason, why), .. } = ended.ok_or(problem)?;
            return say(match mismatch(app, (event, then.as_ref()), &workspace, &name, &arguments) {
                Some(answer) => answer,
                None if event.position <= start => {
                    ("subscribed_later", "It was made after the event was accepted, and has ended since.".into())
                }
                None if at <= event.accepted_at => (
                    &reason,
                    format!("It had ended at {at}, before the event was accepted at {}. {why}", event.accepted_at),
                ),
                None => (&reason, format!("It has ended at {at}, and no attempt is on record. {why}")),
            });
        }
        found => found?,
    };
    if let Some(answer) = mismatch(app, (event, then.as_ref()), &record.workspace, &record.name, &record.arguments) {
        return say(answer);
    }
    if let Some(selector) = selector_if_own(app, &record, event).await? {
        return say(own_event(&selector, event));
    }
    if record.pause.has_skipped(event.position) {
        return say(("skipped", SKIPPED.into()));
    } else if subscriptions::status(app, &record).await? == "held" {
        return say(("held", format!("It is held. {}", subscriptions::HELD)));
    }
    let login =
        app.router.directory().login_name(&record.login).await?.map_or(record.login.to_string(), |name| excerpt(&name));
    let was_suspended =
        |ending: &Ending| !ending.is_final && ending.end < event.position && ending.reason.0 != Ending::SKIPPED;
    let cause =
        past::of(app, id).await?.into_iter().find(was_suspended).map(|ending| ending.reason.1).unwrap_or_default();
    say(match (&record.status, app.router.directory().login(&record.login).await?) {
        (Status::Suspended, None) => {
            ("login_revoked", format!("It is suspended, because its login {login} was revoked."))
        }
        (Status::Suspended, Some(_)) => (
            "suspended",
            format!(
                "It is suspended, because its login {login} lacks the scope for {}, or is pinned to other values.",
                record.name
            ),
        ),
        _ if record.created_at < event.accepted_at => (
            "suspended",
            format!(
                "It was suspended when the event was accepted at {}, and has taken only new events since. {cause}",
                event.accepted_at
            ),
        ),
        _ => (
            "subscribed_later",
            format!("It was made at {}, after the event was accepted at {}.", record.created_at, event.accepted_at),
        ),
    })
}

async fn at_listener(app: &App, listener: &Listener, event: &Event) -> Result<Answer, Problem> {
    let then = app.router.type_of(event).await?;
    let handover =
        handovers::at(app, listener, (event, then.as_ref()), &handovers::set_aside(app, event).await?).await?;
    let (selectors, suspension) = match listeners::selectors(app, listener).await? {
        Ok(selectors) => (selectors, None),
        Err(refusal) => (Vec::new(), Some(refusal)),
    };
    let interest = listener.interest_in(&event.name);
    let Some(handover) = handover else {
        if listener.workspace == event.workspace
            && event.position <= interest.map_or(listener.changed_at, |own| own.since)
        {
            let detail = "It was made, or given its present types and filters, after the event.";
            return Ok(("subscribed_later", detail.into()));
        }
        if let Some(selector) =
            handovers::selector(app, listener, (event, then.as_ref())).await?.filter(|selector| selector.is_own(event))
        {
            return Ok(own_event(&selector, event));
        }
        let names: Vec<_> = listener.interests.iter().map(|interest| interest.name.as_str()).collect();
        let (name, arguments) =
            interest.map_or((names.join(", "), String::new()), |own| (own.name.clone(), own.arguments.to_string()));
        let cause = suspension.map(|refusal| refusal.to_string()).unwrap_or_default();
        let suspended = ("suspended", format!("It is suspended, and keeps its place. {cause}"));
        return Ok(mismatch(app, (event, then.as_ref()), &listener.workspace, &name, &arguments).unwrap_or(suspended));
    };
    let cause = handover.detail.unwrap_or_default();
    let detail = match (handover.status, suspension) {
        ("delivered", _) => "It matched, and its client has handed the event over.".into(),
        ("given_up", _) => format!("It matched, but its client gave the event up: {cause}."),
        ("damaged", _) => DAMAGED.into(),
        ("skipped", _) => SKIPPED.into(),
        _ if listener.pause.is_on => return Ok(("paused", PAUSED.into())),
        (_, Some(refusal)) => return Ok(("suspended", format!("It matched, but is suspended. {refusal}"))),
        _ if app.router.listeners.held(vec![listener.id.clone()]).await?.is_empty() => {
            "It matched, and the event waits for its client, which is not connected.".into()
        }
        ("retrying", _) => format!("It matched, and the event will be tried again: {cause}."),
        _ => match listener.wakes_left(&selectors, Moment::now()) {
            Some((0, next_at)) => return Ok(throttled(next_at)),
            _ => {
                "It matched, and its client is busy with this event or earlier ones, or waits between two wakes.".into()
            }
        },
    };
    Ok((handover.status, detail))
}

/// The subscription's selector, if the event was its login's own when it came or is so now.
pub async fn selector_if_own(app: &App, record: &Subscription, event: &Event) -> Result<Option<Selector>, Problem> {
    let selector = Selector::stored(&app.router.catalog(), &record.workspace, &record.name, &record.arguments);
    let Some(selector) = selector.filter(|selector| event.actors(&selector.kind).is_some()) else { return Ok(None) };
    for time in [event.accepted_at, Moment::NEVER] {
        let selector = app.router.directory().with_rules_at(&record.login, selector.clone(), time).await?;
        if selector.is_own(event) {
            return Ok(Some(selector));
        }
    }
    Ok(None)
}

fn throttled(until: Moment) -> Answer {
    ("throttled", format!("It matched, and the event waits. {}", listeners::throttled(until)))
}

fn own_event(selector: &Selector, event: &Event) -> Answer {
    let actors = event.actors(&selector.kind).map(|actors| actors.join(", ")).unwrap_or_default();
    let actors = shorten(&actors, 300);
    (
        "own_event",
        format!("The event's actor is {actors}, which its login had in `acts_as`, so the event did not wake it."),
    )
}

/// Why a subscription with these terms is not for the event at all.
fn mismatch(app: &App, (event, then): Judged, workspace: &str, name: &str, arguments: &str) -> Option<Answer> {
    if workspace != event.workspace {
        return Some((
            "other_workspace",
            format!("It is in the workspace {}, and the event in {}.", excerpt(workspace), excerpt(&event.workspace)),
        ));
    } else if name != event.name {
        let is_derived =
            app.router.catalog().get(name).is_ok_and(|kind| kind.definition.from.as_ref() == Some(&event.name));
        let hint = if is_derived {
            " Its type is derived from that, and the trace shows what became of the event there."
        } else {
            ""
        };
        return Some((
            "other_type",
            format!("It is for {}, and the event is {}.{hint}", excerpt(name), excerpt(&event.name)),
        ));
    } else if event.is_test {
        return Some(("test_event", "A test event goes only to the subscription that it was made for.".into()));
    }
    let selector = Selector::stored_for(then?, workspace, arguments)?;
    Some(("filter", format!("Its {}", failed_filter(&selector, event)?)))
}

/// The rest of a sentence on the filter that the event does not pass.
pub fn failed_filter(selector: &Selector, event: &Event) -> Option<String> {
    let Some(Miss::Filter(filter, given)) = selector.failed_filter(event) else { return None };
    let list = |terms: &[Box<str>]| {
        if terms.is_empty() { "no usable value".into() } else { shorten(&terms.join(", "), 300).into_owned() }
    };
    let found = match filter.op.reads_text() {
        true => list(&filter.field.texts_in(&event.data, excerpt).into_iter().map(Into::into).collect::<Vec<_>>()),
        false => event.values(&filter.field).map_or("nothing".into(), |terms| list(&terms)),
    };
    Some(format!(
        "filter `{}` needs that {} {} {}, and the event has {found} there.",
        filter.name,
        filter.field.pointer,
        filter.op.phrase(),
        list(given)
    ))
}

fn outcome(delivery: &Delivery, event: &Event) -> Answer {
    let (count, last) = (delivery.attempts.len(), delivery.attempts.last());
    let cause = last.and_then(|attempt| attempt.detail.as_deref()).unwrap_or_default();
    let detail = match delivery.status {
        _ if event.is_too_large() => {
            return (
                "too_large",
                format!(
                    "It matched, but the payload of {} bytes fits no webhook ({BODY_BYTES} bytes). An agent can read it with events_get.",
                    event.data.len()
                ),
            );
        }
        "delivered" => {
            "It matched, and its callback acknowledged the event. If the agent did not act, look at the client.".into()
        }
        "pending" => "It matched, and the event is waiting for its first attempt or is in flight.".into(),
        "retrying" => format!("It matched, and the event will be tried again. Attempt {count} failed because {cause}."),
        "given_up" => {
            format!("It matched, but the event was given up after {count} attempts. The last failed because {cause}.")
        }
        "declined" => format!("It matched, but its callback declined the event: {cause}."),
        "damaged" => DAMAGED.into(),
        "skipped" => SKIPPED.into(),
        "dropped" => "It matched, but it ended or was suspended before the event was delivered.".into(),
        "settled" => "It matched, and the event was acknowledged or given up; the history no longer says which.".into(),
        _ => "It matched, but its callback was down for longer than the event could wait.".into(),
    };
    (delivery.status, detail)
}
