//! Looks host names up, each once at a time.
//!
//! The system's resolver takes a thread for each look-up and cannot be cancelled. Attempts for one name that hangs
//! would otherwise take every thread, and other names would wait.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};

use crate::model::error::Cause;

type Name = (String, u16);
type Addresses = Result<Vec<SocketAddr>, Cause>;

thread_local! {
    static UNDER_WAY: RefCell<HashMap<Name, Shared<LocalBoxFuture<'static, Addresses>>>> = RefCell::default();
}

pub async fn resolve(host: &str, port: u16) -> Addresses {
    shared((host.into(), port), async |name| Ok(tokio::net::lookup_host(name).await.map_err(Cause::new)?.collect()))
        .await
}

async fn shared(name: Name, look_up: impl AsyncFnOnce(Name) -> Addresses + 'static) -> Addresses {
    let begin = |name: &Name| {
        let name = name.clone();
        // Spawned, so that it stays known for as long as it has its thread, also when no attempt waits any more.
        let task = actix_rt::spawn(async move {
            let addresses = look_up(name.clone()).await;
            UNDER_WAY.with_borrow_mut(|all| all.remove(&name));
            addresses
        });
        task.map(|addresses| addresses.map_err(Cause::new).flatten()).boxed_local().shared()
    };
    UNDER_WAY.with_borrow_mut(|all| all.entry(name).or_insert_with_key(begin).clone()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_hangs_is_looked_up_once_and_holds_up_no_other() {
        actix_rt::System::new().block_on(async {
            let (name, found) = (|host: &str| (host.to_owned(), 443), vec![([127, 0, 0, 1], 443).into()]);
            let (answer, answered) = tokio::sync::oneshot::channel();
            assert!(shared(name("slow"), async |_| Ok(answered.await.unwrap())).now_or_never().is_none());

            let mut again = Box::pin(shared(name("slow"), async |_| panic!("a second look-up")));
            assert!(futures_util::poll!(&mut again).is_pending());
            assert_eq!(shared(name("other"), async |_| Ok(Vec::new())).await.unwrap(), []);
            answer.send(found.clone()).unwrap();
            assert_eq!(again.await.unwrap(), found);
            assert!(shared(name("slow"), async |_| Err(Cause::new("gone"))).await.is_err(), "an answer is not kept");
        });
    }
}
