//! Each thread's idle connections.
//!
//! awc neither closes idle connections nor says whether one was reused, so each `HttpClient` here carries one request
//! at a time, and with it one connection.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::dial::HttpClient;

const IDLE_FOR: Duration = Duration::from_secs(30);
const SWEEP_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Pool {
    by_origin: HashMap<Box<str>, VecDeque<(HttpClient, Instant)>>,
    count: usize,
    is_swept: bool,
}

thread_local! {
    static POOL: RefCell<Pool> = RefCell::default();
}

/// The connection to `origin` that was used last, so that spare ones grow idle and close.
pub fn take(origin: &str) -> Option<HttpClient> {
    POOL.with_borrow_mut(|pool| {
        let (client, _) = pool.by_origin.get_mut(origin)?.pop_back()?;
        pool.count -= 1;
        Some(client)
    })
}

pub fn give_back(origin: &str, client: HttpClient, most: usize) {
    POOL.with_borrow_mut(|pool| {
        if pool.count >= most {
            return;
        }
        pool.count += 1;
        let idle = (client, Instant::now());
        match pool.by_origin.get_mut(origin) {
            Some(clients) => clients.push_back(idle),
            None => drop(pool.by_origin.insert(origin.into(), [idle].into())),
        }
        if !std::mem::replace(&mut pool.is_swept, true) {
            actix_rt::spawn(sweep());
        }
    });
}

async fn sweep() {
    loop {
        tokio::time::sleep(SWEEP_EVERY).await;
        POOL.with_borrow_mut(|pool| {
            pool.by_origin.retain(|_, clients| {
                clients.retain(|(_, since)| since.elapsed() < IDLE_FOR);
                !clients.is_empty()
            });
            pool.count = pool.by_origin.values().map(VecDeque::len).sum();
        });
    }
}
