use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use redb::backends::FileBackend;
use redb::{BackendError, StorageBackend};
use rookery_actors::model::history::{Entry, Verdict};
use rookery_actors::store::{EventLog, StoreError};
use serde_json::json;

use super::*;
use crate::store::{FORMAT, contract};
use crate::testing::{event, storage};

/// Waits for the threads of a store that was dropped to let go of its files.
async fn open_when_free(dir: &Path) -> Result<Embedded> {
    loop {
        match Embedded::open(&storage(dir), &Default::default()) {
            Err(error) if format!("{error:#}").contains("could not acquire lock") => {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await
            }
            opened => return opened,
        }
    }
}

#[tokio::test]
async fn the_storage_contract_holds() {
    let (dir, mut open) = (tempfile::tempdir().unwrap(), None::<Embedded>);
    contract::check(async || {
        if let Some(store) = open.take() {
            store.log.close().await;
        }
        let store = open.insert(open_when_free(dir.path()).await.unwrap());
        (store.log.clone() as _, store.state.clone() as _)
    })
    .await;
    let unsynced = std::fs::read_dir(dir.path().join("state/blobs")).map_or(0, Iterator::count);
    assert_eq!(unsynced, 0, "sled put a value in a file that it never syncs");
}

#[tokio::test]
async fn a_newer_format_is_refused_by_either_store() {
    let (dir, newer) = (tempfile::tempdir().unwrap(), postcard::to_stdvec(&(FORMAT + 1)).unwrap());
    let refusal = async || format!("{:#}", open_when_free(dir.path()).await.err().unwrap());
    Embedded::open(&storage(dir.path()), &Default::default()).unwrap().log.close().await;

    let database = redb::Database::open(dir.path().join("events/00000000000000000001.redb")).unwrap();
    let write = database.begin_write().unwrap();
    write.open_table(redb::TableDefinition::<&str, &[u8]>::new("meta")).unwrap().insert("format", &*newer).unwrap();
    write.commit().unwrap();
    drop(database);
    let versions = format!("has format version {}, and this Rookery reads up to version {FORMAT}", FORMAT + 1);
    assert!(refusal().await.contains(&format!("the event log {versions}")));

    let open = || sled::Config::new().path(dir.path().join("state")).segment_size(4 << 20).open().ok();
    let state = std::iter::repeat_with(open).flatten().next().unwrap();
    state.insert("m/format", newer).unwrap();
    state.flush().unwrap();
    drop(state);
    assert!(refusal().await.contains(&format!("the state store {versions}")));
}

#[tokio::test]
async fn a_damaged_index_is_built_again_from_the_log() {
    let dir = tempfile::tempdir().unwrap();
    for expected in [Some(1), None] {
        let log = EmbeddedLog::open(dir.path(), &storage(dir.path()), &Default::default()).unwrap();
        assert_eq!(log.append(vec![event("a", &json!({}))]).await.unwrap()[0].position, expected);
        log.close().await;
        std::fs::write(dir.path().join("index.redb"), [7; 9000]).unwrap();
    }
}

#[tokio::test]
async fn a_full_history_drops_old_successes_first() {
    let dir = tempfile::tempdir().unwrap();
    let log = EmbeddedLog::open(
        dir.path(),
        &Storage { history_size: bytesize::ByteSize::kib(64), ..storage(dir.path()) },
        &Default::default(),
    )
    .unwrap();
    let entry = |position, verdict| Entry {
        position,
        subscription: Default::default(),
        at: Default::default(),
        took_ms: 0,
        verdict,
        answer: None,
        is_redelivery: false,
    };
    log.record(
        (1..=10_000)
            .map(|position| entry(position, if position == 1 { Verdict::GivenUp } else { Verdict::Delivered }))
            .collect(),
    )
    .await
    .unwrap();
    let kept: Vec<_> = log.history(1..=10_000, false).await.unwrap().0.iter().map(|entry| entry.position).collect();
    assert!(kept[0] == 1 && kept[1] > 7_000 && kept.last() == Some(&10_000), "{:?}", &kept[..2]);
}

/// An offset, the bytes that were there, and the new ones.
type Write = (u64, Vec<u8>, Vec<u8>);

/// A disk whose cache holds writes until they are synced, and that loses power after some number of operations.
#[derive(Debug)]
struct Disk {
    file: FileBackend,
    unsynced: Mutex<Vec<Write>>,
    power: Arc<Power>,
}

#[derive(Debug)]
struct Power {
    operations_left: AtomicI64,
    is_stalled: AtomicBool,
    random: Mutex<StdRng>,
}

impl Disk {
    fn open(dir: &Path, power: &Arc<Power>) -> Result<EmbeddedLog> {
        let power = power.clone();
        let open = move |builder: &redb::Builder, path: &Path| {
            let file = FileBackend::new(File::options().read(true).write(true).open(path)?);
            builder.create_with_backend(Self { file, unsynced: Mutex::default(), power: power.clone() })
        };
        EmbeddedLog::open_with(
            dir,
            &Storage { retention: std::time::Duration::ZERO, ..storage(dir) },
            &Default::default(),
            Arc::new(open),
        )
    }

    /// When the power goes, each sector of the unsynced writes has reached the disk or not, by chance.
    fn operate(&self) -> Result<(), BackendError> {
        if self.power.operations_left.fetch_sub(1, SeqCst) > 0 {
            return Ok(());
        }
        let (unsynced, mut random) = (std::mem::take(&mut *self.unsynced.lock()), self.power.random.lock());
        let luck = [0.0, 0.5, 0.98][random.random_range(0..3)];
        unsynced.iter().rev().try_for_each(|(offset, old, _)| self.file.write(*offset, old))?;
        for (offset, sector) in
            unsynced.iter().flat_map(|(offset, _, new)| (*offset..).step_by(512).zip(new.chunks(512)))
        {
            if random.random_bool(luck) {
                self.file.write(offset, sector)?;
            }
        }
        Err(std::io::Error::other("the power is off").into())
    }
}

impl StorageBackend for Disk {
    fn len(&self) -> Result<u64, BackendError> {
        self.file.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file.read(offset, out)
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.operate().and_then(|()| self.file.set_len(length))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        while self.power.is_stalled.load(SeqCst) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        self.operate().map(|()| self.unsynced.lock().clear())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.operate()?;
        let mut old = vec![0; data.len()];
        self.file.read(offset, &mut old)?;
        self.unsynced.lock().push((offset, old, data.into()));
        self.file.write(offset, data)
    }
}

fn power(seed: u64) -> Arc<Power> {
    Arc::new(Power {
        operations_left: i64::MAX.into(),
        is_stalled: false.into(),
        random: StdRng::seed_from_u64(seed).into(),
    })
}

#[tokio::test]
async fn power_loss_takes_no_event_that_was_answered_and_splits_no_request() {
    let (dir, mut random, mut answered) =
        (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(1), Vec::<(u64, String)>::new());
    for round in 0..40 {
        let power = power(round);
        let log = Disk::open(dir.path(), &power).unwrap();
        assert_eq!(log.bounds().await.unwrap().head % 3, 0);
        for (position, id) in &answered {
            assert_eq!(log.get(*position).await.unwrap().unwrap().id.as_str(), id, "round {round}");
        }
        power.operations_left.store(random.random_range(0..70), SeqCst);
        let request = |size| (0..3).map(|_| event("", &json!({ "text": "x".repeat(size) }))).collect();
        while let Ok(appended) = log.append(request(random.random_range(0..9000))).await {
            answered.extend(appended.iter().map(|appended| (appended.position.unwrap(), appended.id.to_string())));
            // With no retention to speak of, this begins a new file, so the power also fails during that.
            if random.random_ratio(1, 4) {
                let _ = log.trim(0).await;
            }
        }
        log.close().await;
    }
    assert!(answered.len() > 100);
}

#[tokio::test]
async fn a_log_that_cannot_keep_up_refuses_and_loses_nothing() {
    let (dir, power) = (tempfile::tempdir().unwrap(), power(0));
    let log = Disk::open(dir.path(), &power).unwrap();
    let large = event("", &json!({ "text": "x".repeat(1_000_000) }));
    power.is_stalled.store(true, SeqCst);
    let appends =
        futures_util::future::join_all((0..80).map(|_| tokio::task::unconstrained(log.append(vec![large.clone()]))));
    let (results, ()) =
        tokio::join!(tokio::task::unconstrained(appends), async { power.is_stalled.store(false, SeqCst) });
    let refused = results.iter().filter(|result| matches!(result, Err(StoreError::Busy))).count();
    assert_eq!((refused, log.bounds().await.unwrap().head), (13, 67));
    let response = actix_web::ResponseError::error_response(&crate::web::problem::Problem::from(StoreError::Busy));
    assert!(response.status() == 429 && response.headers().contains_key("retry-after"));
}
