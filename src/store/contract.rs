//! What every back end has to do. Each runs `check` on an empty store.

use std::sync::Arc;
use std::time::Duration;

use rookery_actors::model::count::Count;
use rookery_actors::model::event::EventId;
use rookery_actors::model::history::{Entry, Verdict};
use rookery_actors::model::progress::{Attempt, Kind, Progress, Waiting};
use rookery_actors::model::selector::Selector;
use rookery_actors::model::subscription::{Partitions, Status, Subscription, SubscriptionId, tag};
use rookery_actors::model::time::Moment;
use rookery_actors::reader::Reader;
use rookery_actors::store::*;
use serde_json::json;

use crate::testing::{NAME, event, event_type, subscription};

pub type Stores = (Arc<dyn EventLog>, Arc<dyn StateStore>);

/// `reopen` closes the stores, and returns them opened again with every partition held.
pub async fn check(mut reopen: impl AsyncFnMut() -> Stores) {
    let (log, state) = reopen().await;
    appends(&*log).await;
    searches(Reader { log: log.clone() }).await;
    history(&*log).await;
    subscriptions(&*state).await;
    documents(&*state).await;
    rate_limits(&*state).await;
    let (bounds, cursor) = (log.bounds().await.unwrap(), log.epochs().cursor(2));
    drop((log, state));

    let (log, state) = reopen().await;
    assert_eq!(log.bounds().await.unwrap(), bounds);
    assert!(log.epochs().contain(cursor, bounds.head));
    assert_eq!(log.append(vec![event("a", &json!({}))]).await.unwrap()[0].position, None);
    searches_again(&Reader { log: log.clone() }).await;
    checkpoints_hold(&*state).await;
    assert_eq!(state.document("kind", "b").await.unwrap().unwrap().body, "2");
    trimming(&*log, &*state).await;
}

async fn appends(log: &dyn EventLog) {
    let batch = |ids: &[&str]| log.append(ids.iter().map(|id| event(id, &json!({ "n": id }))).collect());
    let positions = |appended: Vec<Appended>| appended.iter().map(|appended| appended.position).collect::<Vec<_>>();
    assert_eq!(positions(batch(&["a", "", "a"]).await.unwrap()), [Some(1), Some(2), None]);
    let made = log.get(2).await.unwrap().unwrap().id.to_string();
    assert_eq!(positions(batch(&["a", &made]).await.unwrap()), [None, None]);
    let raced = futures_util::future::join_all((0..20).map(|_| batch(&["b"]))).await;
    assert_eq!(raced.into_iter().flat_map(|appended| positions(appended.unwrap())).flatten().collect::<Vec<_>>(), [3]);
    assert_eq!(log.bounds().await.unwrap(), Bounds { trimmed: 0, head: 3 });
    assert_eq!(
        log.read(1, 1).await.unwrap().iter().map(|event| (event.position, &*event.data)).collect::<Vec<_>>(),
        [(2, r#"{"n":""}"#)]
    );
    assert!(log.get(4).await.unwrap().is_none() && log.read(3, 10).await.unwrap().is_empty());
}

/// Enough events that an index has written some of them and not the last.
const MANY: u64 = 60_000;

async fn searches(reader: Reader) {
    for chunk in (4..=MANY).collect::<Vec<_>>().chunks(7_000) {
        let topic =
            |position: u64| if position.is_multiple_of(10_000) { "rare".into() } else { (position % 7).to_string() };
        reader
            .log
            .append(
                chunk
                    .iter()
                    .map(|position| event(&format!("e{position}"), &json!({ "topic": topic(*position) })))
                    .collect(),
            )
            .await
            .unwrap();
    }
    searches_again(&reader).await;
}

async fn searches_again(reader: &Reader) {
    let page = async |topic: &str, range, order, limit| {
        let selector = Selector::new("w", &event_type(), &json!({ "topic": topic })).unwrap();
        let page = reader.page(&selector, range, order, limit, usize::MAX).await.unwrap();
        (page.events.iter().map(|event| event.position).collect::<Vec<_>>(), page.through)
    };
    assert_eq!(
        page("rare", 10_001..=MANY, Order::OldestFirst, 100).await,
        (vec![20_000, 30_000, 40_000, 50_000, 60_000], MANY)
    );
    assert_eq!(page("rare", 1..=MANY - 1, Order::NewestFirst, 2).await, (vec![50_000, 40_000], 30_001));
    assert_eq!(page("none", 1..=MANY, Order::OldestFirst, 1).await, (vec![], MANY));
    for (first, last) in [(4, 3000), (777, 9001), (48_500, 52_000), (59_000, MANY)] {
        let all = (first..=last).filter(|position| position % 7 == 3 && position % 10_000 != 0);
        assert_eq!(page("3", first..=last, Order::OldestFirst, 400).await.0, all.clone().take(400).collect::<Vec<_>>());
        assert_eq!(page("3", first..=last, Order::NewestFirst, 400).await.0, all.rev().take(400).collect::<Vec<_>>());
    }
    for position in [4, MANY] {
        let id = EventId::given(&format!("e{position}"));
        assert_eq!(reader.find(&id, "w", &["other", NAME]).await.unwrap()[0].position, position);
        assert!(reader.find(&id, "other", &[NAME]).await.unwrap().is_empty());
        assert_eq!(reader.find_anywhere(&id, 1).await.unwrap().unwrap()[0].position, position);
        assert!(reader.find_anywhere(&id, 0).await.unwrap().is_none());
        assert_eq!(reader.log.append(vec![event(id.as_str(), &json!({}))]).await.unwrap()[0].position, None);
    }
}

async fn history(log: &dyn EventLog) {
    let entry = |position, at, verdict| Entry {
        position,
        subscription: SubscriptionId([1; 16]),
        at: Moment(at),
        took_ms: 3,
        verdict,
        answer: Some(Ok(200)),
        is_redelivery: false,
    };
    log.record((1..=2000).map(|position| entry(position, 2, Verdict::Delivered)).collect()).await.unwrap();
    log.record(vec![entry(1500, 1, Verdict::Failed), entry(700, 1, Verdict::Failed)]).await.unwrap();
    assert_eq!(
        log.history(700..=700, false).await.unwrap(),
        (vec![entry(700, 1, Verdict::Failed), entry(700, 2, Verdict::Delivered)], 700)
    );
    assert_eq!(log.history(701..=MANY, true).await.unwrap(), (vec![entry(1500, 1, Verdict::Failed)], MANY));
}

fn large_progress() -> Progress {
    Progress {
        retries: (0..100_000).map(|position| Attempt::first(Kind::Event, position)).collect(),
        ..Progress::default()
    }
}

async fn subscriptions(state: &dyn StateStore) {
    let record = |number| subscription(number, "https://example.com/");
    let write = async |old: Option<&Subscription>, new: &Subscription| {
        state
            .write_subscription(SubscriptionWrite {
                id: new.id,
                old: old.map(|old| old.revision),
                new: Some(new.clone().into()),
                limit: 3,
            })
            .await
            .unwrap()
    };
    let (first, second) = (record(1), Subscription { name: "other".into(), start: 2, ..record(200) });
    assert_eq!(
        [write(None, &first).await, write(None, &record(1)).await, write(None, &second).await],
        [Written::Done, Written::Conflict, Written::Done]
    );
    let rivals: Vec<_> = (100..110).map(record).collect();
    let raced = futures_util::future::join_all(rivals.iter().map(|rival| write(None, rival))).await;
    assert_eq!(
        (raced.iter().filter(|written| **written == Written::NoRoom).count(), state.room_taken("o").await.unwrap()),
        (9, 3)
    );
    let renewed = Subscription { revision: 5, ..first.clone() };
    assert_eq!(
        [write(Some(&first), &renewed).await, write(Some(&first), &renewed).await],
        [Written::Done, Written::Conflict]
    );

    let list = async |tags: &[String], after, limit| {
        state.subscriptions(tags, after, limit).await.unwrap().iter().map(|record| record.id.0[0]).collect::<Vec<_>>()
    };
    let third = state.subscriptions(&[], Some(first.id), 1).await.unwrap().remove(0);
    assert_eq!(list(&[tag::workspace("w"), tag::name(NAME)], None, 9).await, [1, third.id.0[0]]);
    assert_eq!(list(&[tag::login("l")], Some(third.id), 9).await, [200]);
    assert_eq!(
        (list(&[tag::login("l")], None, 1).await, list(&[tag::login("l"), tag::workspace("x")], None, 9).await),
        (vec![1], vec![])
    );

    let ending = Subscription { status: Status::Terminating("{}".into()), ..record(third.id.0[0]) };
    assert_eq!((write(Some(&third), &ending).await, state.room_taken("o").await.unwrap()), (Written::Done, 2));
    assert_eq!(state.saved(ending.id).await.unwrap().unwrap().progress, ending.first_progress());
    assert_eq!(
        state
            .write_subscription(SubscriptionWrite { id: ending.id, old: Some(ending.revision), new: None, limit: 0 })
            .await
            .unwrap(),
        Written::Done
    );
    assert!(state.saved(ending.id).await.unwrap().is_none());

    let rows = vec![
        Row { id: first.id, generation: first.generation, progress: Some(large_progress()) },
        Row { id: second.id, generation: !second.generation, progress: None },
    ];
    state.checkpoint(Checkpoint { partitions: Partitions::ALL, routed: 50_000, rows: rows.into() }).await.unwrap();
}

async fn checkpoints_hold(state: &dyn StateStore) {
    let mut saved = state.saved_in(Partitions::ALL).await.unwrap();
    saved.sort_by_key(|saved| saved.subscription.id);
    let waiting = Progress {
        waiting: Waiting { after: Some(2), count: Count::at_least(0), ..Waiting::default() },
        ..Progress::default()
    };
    assert!(
        saved
            .iter()
            .map(|saved| (saved.routed, saved.progress.clone()))
            .eq([(50_000, Some(large_progress())), (50_000, Some(waiting.clone()))])
    );
    assert_eq!(
        (
            saved[0].subscription.revision,
            state.room_taken("o").await.unwrap(),
            state.saved_in(Partitions(1)).await.unwrap().len()
        ),
        (5, 2, 1)
    );

    let Subscription { id, generation, .. } = *saved[0].subscription;
    for (routed, progress) in [(MANY, Some(waiting)), (0, None)] {
        state
            .checkpoint(Checkpoint {
                partitions: Partitions::ALL,
                routed,
                rows: vec![Row { id, generation, progress: progress.clone() }].into(),
            })
            .await
            .unwrap();
        assert_eq!(state.saved(id).await.unwrap().unwrap().progress, progress);
    }
}

async fn documents(state: &dyn StateStore) {
    let document = |body: &str, tag: &str| Document { tags: vec![tag.into()], body: body.into() };
    let write = async |id: &str, old: Option<Document>, new| {
        state
            .write_document(DocumentWrite { kind: "kind", id: id.into(), old: old.map(Arc::new), new, is_fixed: true })
            .await
            .unwrap()
    };
    for id in ["c", "a", "b", "B"] {
        assert!(write(id, None, Some(document(id, "x"))).await);
    }
    assert!(!write("b", None, Some(document("2", "y"))).await && !write("b", Some(document("wrong", "x")), None).await);
    assert!(write("b", Some(document("b", "x")), Some(document("2", "y"))).await);
    assert!(
        state.fixed_document("kind", "a").await.unwrap().is_some() && write("a", Some(document("a", "x")), None).await
    );
    assert!(
        state.fixed_document("kind", "a").await.unwrap().is_none()
            && state.document("other", "b").await.unwrap().is_none()
    );
    let list = async |tags: &[String], after| {
        state
            .documents("kind", tags, after, 9)
            .await
            .unwrap()
            .iter()
            .map(|document| document.body.clone())
            .collect::<String>()
    };
    assert_eq!([list(&[], "").await, list(&[], "b").await, list(&["x".into()], "").await], ["B2c", "c", "Bc"]);
}

async fn rate_limits(state: &dyn StateStore) {
    let take = async |key, second: u64| state.take_token(key, 2, Moment(1_000_000_000 + 1000 * second)).await.unwrap();
    assert_eq!(
        [take("a", 0).await, take("a", 0).await, take("a", 10).await, take("b", 10).await],
        [Ok(()), Ok(()), Err(Duration::from_secs(20)), Ok(())]
    );
    assert_eq!([take("a", 30).await, take("a", 30).await], [Ok(()), Err(Duration::from_secs(30))]);
}

async fn trimming(log: &dyn EventLog, state: &dyn StateStore) {
    assert_eq!(state.routed().await.unwrap(), MANY);
    log.trim(55_000).await.unwrap();
    assert_eq!(log.bounds().await.unwrap(), Bounds { trimmed: 55_000, head: MANY });
    assert!(log.get(55_000).await.unwrap().is_none());
    assert_eq!(log.read(0, 1).await.unwrap()[0].position, 55_001);
    assert_eq!(log.history(1..=MANY, false).await.unwrap().0, []);
    let again = log.append(["a", "e55000", "e55001", "a"].map(|id| event(id, &json!({}))).into()).await.unwrap();
    assert_eq!(
        again.iter().map(|appended| appended.position).collect::<Vec<_>>(),
        [Some(MANY + 1), Some(MANY + 2), None, None]
    );
    assert_eq!(log.append(vec![event("a", &json!({}))]).await.unwrap()[0].position, None);
}
