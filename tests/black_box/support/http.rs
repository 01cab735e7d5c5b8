//! Plain HTTP requests to the router.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;
use ureq::http::{HeaderMap, Request, Response};

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    pub json: Value,
}

impl Reply {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        self.json
    }

    /// Requires a problem with this status whose detail has `words`.
    #[track_caller]
    pub fn refused(self, status: u16, words: &str) -> Value {
        assert_eq!((self.status, self.header("content-type")), (status, "application/problem+json"), "{}", self.text);
        assert!(self.json["detail"].as_str().unwrap().contains(words), "{} lacks {words:?}", self.text);
        self.json
    }
}

pub fn open(
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> Result<Response<ureq::Body>, ureq::Error> {
    let agent = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .proxy(None)
        .timeout_global(Some(Duration::from_secs(90)))
        .build()
        .new_agent();
    let request = headers
        .iter()
        .fold(Request::builder().method(method).uri(url), |request, (name, value)| request.header(*name, *value));
    if body.is_empty() && method != "POST" {
        agent.run(request.body(()).unwrap())
    } else {
        agent.run(request.body(body).unwrap())
    }
}

pub fn read(mut response: Response<ureq::Body>) -> Result<Reply, ureq::Error> {
    let text = String::from_utf8_lossy(&response.body_mut().with_config().limit(1 << 28).read_to_vec()?).into_owned();
    Ok(Reply {
        status: response.status().as_u16(),
        headers: response.headers().clone(),
        json: serde_json::from_str(&text).unwrap_or_default(),
        text,
    })
}

#[track_caller]
pub fn send(method: &str, url: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Reply {
    open(method, url, headers, body.as_ref()).and_then(read).unwrap()
}

#[track_caller]
pub fn call(method: &str, url: &str, key: &str, body: &Value) -> Reply {
    send(
        method,
        url,
        &[("authorization", &format!("Bearer {key}"))],
        if body.is_null() { String::new() } else { body.to_string() },
    )
}

/// Connects and writes these very bytes.
pub fn raw(url: &str, bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(url.rsplit('/').next().unwrap()).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.write_all(bytes.as_bytes()).unwrap();
    socket
}

pub fn status_line(socket: impl Read) -> String {
    BufReader::new(socket).lines().next().unwrap().unwrap()
}

/// The messages of a response of server-sent events.
pub struct Events(pub Box<dyn Iterator<Item = String> + Send>);

impl Events {
    pub fn new(response: Response<ureq::Body>) -> Self {
        assert!(response.headers()["content-type"] == "text/event-stream", "{:?}", read(response));
        let lines = BufReader::new(response.into_body().into_reader()).lines().map_while(Result::ok);
        Self(Box::new(lines.filter_map(|line| line.strip_prefix("data: ").map(String::from))))
    }
}

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        self.0.next().map(|text| serde_json::from_str(&text).unwrap())
    }
}

pub fn encode(fields: &[(&str, &str)]) -> String {
    url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
}

pub fn post_form(url: &str, headers: &[(&str, &str)], fields: &[(&str, &str)]) -> Reply {
    send("POST", url, &[&[("content-type", "application/x-www-form-urlencoded")], headers].concat(), encode(fields))
}

impl Reply {
    /// The cookie that it sets, as a browser sends it back.
    pub fn cookie(&self) -> String {
        self.header("set-cookie").split(';').next().unwrap().into()
    }

    /// The value of a form's field in the page.
    #[track_caller]
    pub fn field(&self, name: &str) -> String {
        self.text
            .split(&format!(r#"name="{name}" value=""#))
            .nth(1)
            .unwrap_or_else(|| panic!("{self:?}"))
            .split('"')
            .next()
            .unwrap()
            .into()
    }
}
