//! A callback server that records what it gets, and can misbehave down to the byte.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use super::signing::{Certificate, certificate, signature};
use super::until;

#[derive(Clone, Debug)]
pub struct Post {
    pub path: String,
    pub headers: HashMap<String, String>,
    pub text: String,
    pub json: Value,
    /// How many requests with the same `webhook-id` came to this path before.
    pub repeat: usize,
    pub connection: usize,
}

impl Post {
    pub fn id(&self) -> &str {
        self.json["eventId"].as_str().unwrap_or_default()
    }

    pub fn is_challenge(&self) -> bool {
        self.json["type"] == "verification"
    }

    /// For each signature, the seed of the secret that made it, or 0.
    pub fn signers(&self) -> Vec<u8> {
        let made_by = |seed| {
            signature(
                seed,
                self.headers["webhook-id"].as_bytes(),
                self.headers["webhook-timestamp"].as_bytes(),
                self.text.as_bytes(),
            )
        };
        self.headers["webhook-signature"]
            .split(' ')
            .map(|given| (1..10).find(|seed| made_by(*seed) == given).unwrap_or(0))
            .collect()
    }
}

pub enum Act {
    Write(Vec<u8>),
    Pause(Duration),
    Close,
}

pub fn answer(status: u16, headers: &str, body: &str) -> Vec<Act> {
    vec![Act::Write(format!("HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n{body}", body.len()).into())]
}

pub fn status(status: u16) -> Vec<Act> {
    answer(status, "", "")
}

pub fn hang() -> Vec<Act> {
    vec![Act::Pause(Duration::from_secs(120))]
}

pub fn echo(post: &Post) -> Vec<Act> {
    answer(200, "", &json!({ "challenge": post.json["challenge"] }).to_string())
}

type Behaviour = Arc<dyn Fn(&Post) -> Vec<Act> + Send + Sync>;

#[derive(Default)]
struct State {
    posts: Mutex<Vec<Post>>,
    repeats: Mutex<HashMap<(String, String), usize>>,
    /// By path, and by whether it is for challenges.
    behaviours: Mutex<HashMap<(String, bool), Behaviour>>,
    connections: AtomicUsize,
    is_closed: AtomicBool,
}

#[derive(Clone)]
pub struct Hook {
    pub origin: String,
    pub certificate: Arc<Certificate>,
    state: Arc<State>,
}

impl Hook {
    pub fn start(address: &str, is_tls: bool) -> Self {
        Self::on_listener(TcpListener::bind(address).unwrap(), is_tls, certificate().into())
    }

    pub fn on_listener(listener: TcpListener, is_tls: bool, certificate: Arc<Certificate>) -> Self {
        let origin = format!("{}://{}", if is_tls { "https" } else { "http" }, listener.local_addr().unwrap());
        let hook = Self { origin, certificate, state: Arc::default() };
        let serving = hook.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !serving.state.is_closed.load(SeqCst)) {
                let (hook, number) = (serving.clone(), serving.state.connections.fetch_add(1, SeqCst));
                let _ = socket.set_nodelay(true);
                std::thread::spawn(move || match is_tls {
                    true => hook.serve(
                        rustls::StreamOwned::new(
                            rustls::ServerConnection::new(hook.certificate.server.clone()).unwrap(),
                            socket,
                        ),
                        number,
                    ),
                    false => hook.serve(socket, number),
                });
            }
        });
        hook
    }

    fn serve(&self, socket: impl Read + Write, connection: usize) -> Option<()> {
        let mut socket = BufReader::new(socket);
        loop {
            let mut head = socket.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let path = head.next()?.split(' ').nth(1)?.to_owned();
            let headers: HashMap<_, _> = head
                .filter_map(|line| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned())))
                .collect();
            let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
            socket.read_exact(&mut body).ok().filter(|()| !self.state.is_closed.load(SeqCst))?;
            let message = (path.clone(), headers.get("webhook-id").cloned().unwrap_or_default());
            let repeat =
                *self.state.repeats.lock().unwrap().entry(message).and_modify(|count| *count += 1).or_insert(0);
            let post = Post {
                path,
                headers,
                json: serde_json::from_slice(&body).unwrap_or_default(),
                text: String::from_utf8(body).unwrap(),
                repeat,
                connection,
            };
            let behaviour =
                self.state.behaviours.lock().unwrap().get(&(post.path.clone(), post.is_challenge())).cloned();
            let acts = behaviour.map_or_else(|| echo(&post), |behaviour| behaviour(&post));
            self.state.posts.lock().unwrap().push(post);
            for act in acts {
                match act {
                    Act::Write(bytes) => {
                        socket.get_mut().write_all(&bytes).and_then(|()| socket.get_mut().flush()).ok()?
                    }
                    Act::Pause(time) => std::thread::sleep(time),
                    Act::Close => return None,
                }
            }
        }
    }

    /// Stops listening, and drops each open connection at its next request.
    pub fn close(&self) {
        self.state.is_closed.store(true, SeqCst);
        super::http::raw(&self.origin, "");
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.origin)
    }

    /// Sets how everything but challenges is answered at `path`.
    pub fn on(&self, path: &str, behaviour: impl Fn(&Post) -> Vec<Act> + Send + Sync + 'static) {
        self.state.behaviours.lock().unwrap().insert((path.into(), false), Arc::new(behaviour));
    }

    pub fn on_challenge(&self, path: &str, behaviour: impl Fn(&Post) -> Vec<Act> + Send + Sync + 'static) {
        self.state.behaviours.lock().unwrap().insert((path.into(), true), Arc::new(behaviour));
    }

    /// Everything but challenges that came to `path`.
    pub fn posts(&self, path: &str) -> Vec<Post> {
        self.state
            .posts
            .lock()
            .unwrap()
            .iter()
            .filter(|post| post.path == path && !post.is_challenge())
            .cloned()
            .collect()
    }

    pub fn challenges(&self, path: &str) -> Vec<Post> {
        self.state
            .posts
            .lock()
            .unwrap()
            .iter()
            .filter(|post| post.path == path && post.is_challenge())
            .cloned()
            .collect()
    }

    /// The ids of the events that came to `path`, sorted, with repeats.
    pub fn ids(&self, path: &str) -> Vec<String> {
        let posts = self.state.posts.lock().unwrap();
        let mut ids: Vec<_> = posts
            .iter()
            .filter(|post| post.path == path && !post.id().is_empty())
            .map(|post| post.id().to_owned())
            .collect();
        ids.sort();
        ids
    }

    #[track_caller]
    pub fn wait(&self, path: &str, count: usize) -> Vec<Post> {
        until(&format!("{count} posts to {path}"), || Some(self.posts(path)).filter(|posts| posts.len() >= count))
    }

    #[track_caller]
    pub fn wait_for_all(&self, path: &str, ids: &[String]) {
        until(&format!("{} events at {path}", ids.len()), || {
            let arrived = self.ids(path);
            ids.iter().all(|id| arrived.binary_search(id).is_ok()).then_some(())
        });
    }

    pub fn connections(&self) -> usize {
        self.state.connections.load(SeqCst)
    }
}
