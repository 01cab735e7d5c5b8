//! Rate limits for what anybody may do without a key.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use actix_web::HttpRequest;
use actix_web::http::StatusCode;
use parking_lot::Mutex;
use rookery_actors::callback::is_public;
use rookery_actors::model::time::Moment;

use crate::context::App;
use crate::web::problem::Problem;
use crate::web::state;

const WRONG_KEYS_PER_MINUTE: u64 = 10;
/// All callers together get this many times the share of one.
const CALLERS: u64 = 10;

/// The caller's address, or for IPv6 its network. A proxy is believed only if it is on a private network.
fn caller(request: &HttpRequest) -> String {
    let peer = request.peer_addr().map(|peer| peer.ip());
    let forwarded = request
        .headers()
        .get_all("x-forwarded-for")
        .last()
        .and_then(|list| list.to_str().ok()?.rsplit(',').next().map(str::trim))
        // Some proxies add the caller's port.
        .and_then(|last: &str| last.parse().ok().or_else(|| Some(last.parse::<SocketAddr>().ok()?.ip())));
    match peer.filter(|peer| is_public(*peer)).or(forwarded).or(peer).map(|address: IpAddr| address.to_canonical()) {
        Some(IpAddr::V6(address)) => format!("{:x}", address.to_bits() >> 64),
        address => format!("{address:?}"),
    }
}

fn too_many(what: &str) -> Problem {
    Problem::new(
        StatusCode::TOO_MANY_REQUESTS,
        format!("There have been too many {what}; wait a minute and try again."),
    )
}

/// Spends one of the caller's tokens at `what`, and one of everybody's.
pub async fn spend(app: &App, request: &HttpRequest, what: &str, per_minute: u64) -> Result<(), Problem> {
    for (key, per_minute) in [(format!("{what}:{}", caller(request)), per_minute), (what.into(), CALLERS * per_minute)]
    {
        app.router.state().take_token(&key, per_minute, Moment::now()).await?.map_err(|_| too_many(what))?;
    }
    Ok(())
}

/// Callers that have used up their wrong keys, each with the time until which none of theirs is even looked at.
#[derive(Default)]
pub struct WrongKeys(Mutex<HashMap<String, Moment>>);

/// Runs the look-up of a key that somebody typed. Only wrong keys count against the limit.
pub async fn check_typed_key<T>(
    app: &App,
    request: &HttpRequest,
    find: impl Future<Output = Result<Option<T>, Problem>>,
) -> Result<Option<T>, Problem> {
    let blocked = &state::<super::State>(request).wrong_keys.0;
    let (caller, now) = (caller(request), Moment::now());
    if blocked.lock().get(&caller).is_some_and(|until| now < *until) {
        return Err(too_many("wrong keys"));
    }
    let found = find.await?;
    if found.is_none()
        && let Err(wait) = app.router.state().take_token(&format!("keys:{caller}"), WRONG_KEYS_PER_MINUTE, now).await?
    {
        let mut blocked = blocked.lock();
        if blocked.len() == blocked.capacity() {
            blocked.retain(|_, until| now < *until);
        }
        blocked.insert(caller, now + wait);
        return Err(too_many("wrong keys"));
    }
    Ok(found)
}
