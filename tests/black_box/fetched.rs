//! Sources that Rookery looks at: timers, feeds, lists over HTTP and tools. `mailbox.rs` has IMAP.

use std::sync::Arc;

use crate::dashboard::{page, sign_in};
use crate::support::*;
use crate::upstream::JSON;

const ITEM_TYPE: &str =
    "[[events]]\nname = 'item'\nscope = 'notes:read'\npayload_schema.properties.n.type = 'integer'\n";

/// A server whose list is at `/list`, and is empty at first.
pub struct Api(Hook);

impl Api {
    pub fn start() -> Self {
        let api = Self(Hook::start("127.0.0.1:0", false));
        api.list(&[]);
        api
    }

    pub fn source(&self, keys: &str) -> String {
        let url = self.0.url("/list");
        format!(
            "{ITEM_TYPE}[[sources]]\nname = 'api'\nkind = 'http'\nevent = 'item'\nurl = '{url}'\nitems = '/rows'\nid = '/id'\n{keys}\n"
        )
    }

    fn rig(&self, keys: &str, settings: &[(&str, &str)]) -> Rig {
        looked(Rig::with_config(&self.source(&format!("every = '30ms'\n{keys}")), settings), "api")
    }

    pub fn serve(&self, path: &str, status: u16, headers: &str, body: impl ToString) {
        let (headers, body) = (headers.to_owned(), body.to_string());
        self.0.on(path, move |_| answer(status, &headers, &body));
    }

    pub fn list(&self, ids: &[usize]) {
        self.serve("/list", 200, "", rows(ids));
    }

    /// Returns once what is served now has been read, and stored.
    pub fn wait_for_look(&self) {
        self.0.wait("/list", self.0.posts("/list").len() + 3);
    }
}

fn rows(ids: &[usize]) -> Value {
    json!({ "rows": Value::from_iter(ids.iter().map(|id| json!({ "id": id }))) })
}

#[track_caller]
pub fn source_when(rig: &Rig, name: &str, key: &str, value: &str) -> Value {
    until(&format!("{key} = {value}"), || {
        let all = rig.get("/api/sources")["data"].take();
        all.as_array().unwrap().iter().find(|row| row["name"] == name && row[key].to_string().contains(value)).cloned()
    })
}

/// Waits for the source's first look.
#[track_caller]
pub fn looked(rig: Rig, name: &str) -> Rig {
    source_when(&rig, name, "health", "healthy");
    rig
}

/// Waits for `count` events, and returns one member of each stored event's payload, oldest first.
#[track_caller]
pub fn values(rig: &Rig, key: &str, count: usize) -> Vec<String> {
    let ids = until(&format!("{count} events"), || {
        Some(column(&rig.get("/api/events?limit=1000")["data"], "eventId")).filter(|ids| ids.len() >= count)
    });
    column(&ids.iter().rev().map(|id| rig.get(&format!("/api/events/{id}"))["data"].take()).collect(), key)
}

#[test]
fn the_first_look_is_silent_and_no_error_or_empty_answer_makes_an_item_new_again() {
    let api = Api::start();
    api.serve("/list", 200, "", r#"{"rows": {"message": "try later"}}"#);
    let mut rig = Rig::with_config(&api.source("every = '30ms'"), &[]);
    source_when(&rig, "api", "last_error", "no item of the answer has an id");
    api.list(&[2, 1]);
    api.wait_for_look();
    api.list(&[4, 3, 2, 1]);
    assert_eq!(values(&rig, "id", 2), ["3", "4"]);
    for (status, body, complaint) in [
        (500, "", "status 500"),
        (200, "<html>", "not JSON"),
        (200, "{}", "nothing at"),
        (200, r#"{"rows": null, "errors": [1]}"#, "but the error"),
    ] {
        api.serve("/list", status, "", body);
        assert_eq!(source_when(&rig, "api", "last_error", complaint)["health"], "failing");
        api.list(&[]);
        source_when(&rig, "api", "health", "healthy");
    }
    rig.process.stop(Signal::KILL);
    api.list(&[1, 2, 3, 4, 5, 6]);
    rig.start_again();
    api.wait_for_look();
    assert_eq!(values(&rig, "id", 4), ["3", "4", "5", "6"]);
}

#[test]
fn a_list_that_is_missing_can_be_empty_and_a_repeated_id_does_not_flicker() {
    let api = Api::start();
    api.serve("/list", 200, "", "{}");
    let rig = api.rig("items_optional = true\nversion = '/v'", &[]);
    api.serve("/list", 200, "", json!({ "rows": [{ "id": 1, "v": 2 }, { "id": 2, "v": 7 }, { "id": 1, "v": 1 }] }));
    api.wait_for_look();
    api.serve("/list", 204, "", "");
    api.wait_for_look();
    assert_eq!(values(&rig, "v", 2), ["7", "2"]);
    assert!(source_when(&rig, "api", "health", "healthy")["last_error"].is_null());
}

#[test]
fn an_item_is_remembered_after_its_event_has_left_retention() {
    let api = Api::start();
    let mut rig = api.rig("", &[("STORAGE__RETENTION", "1s"), ("CALLBACKS__RETRY_DELAYS", "1ms")]);
    rig.agent().subscribe(&subscription("item", json!({}), &rig.hook.url("/a")));
    api.list(&[1]);
    rig.hook.wait("/a", 1);
    until("retention", || (rig.get("/api/events")["data"] == json!([])).then_some(()));
    rig.restart(Signal::TERM);
    api.list(&[2, 1]);
    api.wait_for_look();
    rig.settle();
    assert_eq!(Vec::from_iter(rig.hook.wait("/a", 2).iter().map(|post| post.json["data"]["id"].clone())), [1, 2]);
    assert!(source_when(&rig, "api", "health", "healthy")["last_event_at"].is_string());
}

#[test]
fn each_change_of_version_is_an_event_and_a_refused_item_waits_for_its_mending() {
    let api = Api::start();
    let rig = api.rig("version = '/state'", &[]);
    for state in ["open", "closed", "open"] {
        let rows =
            json!([{ "id": "bad", "n": "x", "state": "mended" }, { "state": "no id" }, { "id": 1, "state": state }]);
        api.serve("/list", 200, "", json!({ "rows": rows }));
        api.wait_for_look();
    }
    let refusals = rig.get("/api/refusals")["data"].take();
    assert_eq!(column(&refusals, "count"), ["1", "1"]);
    assert!(
        column(&refusals, "detail").concat().contains(r#"The item "bad" was refused, because its data does not fit"#)
    );

    let mended = api.source("every = '30ms'\nversion = '/state'").replace("integer", "string");
    std::fs::write(rig.process.path("config.toml"), &mended).unwrap();
    assert_eq!(rig.process.run(&["reload"]).0, 0);
    assert_eq!(values(&rig, "state", 4), ["open", "closed", "open", "mended"]);

    // With another `version` every item looks changed.
    std::fs::write(rig.process.path("config.toml"), mended.replace("'/state'", "'/n'").replace("30ms", "1h")).unwrap();
    assert_eq!(rig.process.run(&["reload"]).0, 0);
    until("the new source's look", || {
        let next = rig.get("/api/sources")["data"][0]["next_look_at"].take();
        (next.is_string() && seconds_until(&next) > 3000.0).then_some(())
    });
    assert_eq!(values(&rig, "state", 4).len(), 4);
}

#[test]
fn pages_are_read_to_a_known_item_and_the_secret_stays_with_its_origin() {
    let (api, other) = (Api::start(), Api::start());
    api.serve("/list", 200, "link: </old?a=1,2>; rel=\"next\"\r\n", rows(&[3]));
    api.serve("/old?a=1,2", 200, "", rows(&[2, 1]));
    let rig = api.rig("secret_env = 'ROOKERY_KEY'\nheaders = { X-Key = 'k {secret}', X-Plain = 'p' }", &[("KEY", "s")]);

    api.serve("/2", 503, "", "");
    other.serve("/3", 200, &format!("link: <{}>; rel=next\r\n", api.0.url("/never")), rows(&[4, 3, 1]));
    // The first is pinned there.
    api.serve("/list", 200, "link: </2>; rel=next\r\n", rows(&[2, 7, 6]));
    source_when(&rig, "api", "last_error", "status 503");
    api.serve("/2", 200, "link: </moved>; rel=next\r\n", rows(&[6, 5]));
    api.serve("/moved", 302, &format!("location: {}\r\n", other.0.url("/3")), "");
    assert_eq!(values(&rig, "id", 4), ["4", "5", "6", "7"]);
    assert!(api.0.posts("/never").is_empty());
    let (own, others) = (&api.0.posts("/2")[0].headers, &other.0.posts("/3")[0].headers);
    assert_eq!((&*own["x-key"], own.get("authorization")), ("k s", None));
    assert!(!others.contains_key("x-key") && !others.contains_key("x-plain"));

    api.serve(
        "/list",
        302,
        &format!("location: {}\r\n", other.0.url("/private").replace("127.0.0.1", "localhost")),
        "",
    );
    source_when(&rig, "api", "last_error", "not public");
    assert!(other.0.posts("/private").is_empty());
}

#[test]
fn an_answer_has_limits_in_size_and_time_and_a_pause_that_is_asked_for_is_kept() {
    let api = Api::start();
    let rig = api.rig("timeout = '3s'\npages = 3\nsecret_env = 'ROOKERY_KEY'", &[("KEY", "s")]);
    assert_eq!(api.0.posts("/list")[0].headers["authorization"], "Bearer s");
    let packed = Arc::new(crate::ingest::gzip(&vec![b' '; 17 << 20]));
    api.0.on("/list", move |_| {
        let head = format!("HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: {}\r\n\r\n", packed.len());
        vec![Act::Write([head.as_bytes(), &packed].concat())]
    });
    source_when(&rig, "api", "last_error", "more than 16777216 bytes");
    api.0.on("/list", |_| {
        [Act::Write(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n[".into())].into_iter().chain(hang()).collect()
    });
    source_when(&rig, "api", "last_error", "within 3s");
    api.serve("/endless", 200, "link: </endless>; rel=next\r\n", rows(&[1]));
    api.serve("/list", 200, "link: </endless>; rel=next\r\n", rows(&[2]));
    source_when(&rig, "api", "last_error", "3 pages had no known item");
    assert_eq!(values(&rig, "id", 2), ["1", "2"]);
    api.serve("/list", 429, "retry-after: 7200\r\n", "");
    assert!(seconds_until(&source_when(&rig, "api", "last_error", "status 429")["next_look_at"]) > 7000.0);
}

#[test]
fn a_feed_is_asked_for_only_if_it_has_changed() {
    let site = Hook::start("127.0.0.1:0", true);
    let serve = |titles: &'static [&str]| {
        site.on("/feed", move |request| {
            let tag = format!("W/\"{}\"", titles.len());
            let items: String = titles
                .iter()
                .map(|title| format!("<item><title>{title}</title><link>/{title}</link></item>"))
                .collect();
            match request.headers.get("if-none-match") == Some(&tag) {
                true => vec![Act::Write(b"HTTP/1.1 304 Not Modified\r\ncontent-length: 99\r\n\r\n".into())],
                false => answer(
                    200,
                    &format!("etag: {tag}\r\nlast-modified: then\r\n"),
                    &format!("<rss version='2.0'><channel>{items}</channel></rss>"),
                ),
            }
        })
    };
    serve(&["old"]);
    let source = format!(
        "[[sources]]\nname = 'news'\nkind = 'feed'\nevent = 'item'\nurl = '{}'\nevery = '30ms'\nca_file = 'site.pem'",
        site.url("/feed")
    );
    let rig = Rig::prepare(&format!("{ITEM_TYPE}{source}"), &[]);
    std::fs::write(rig.process.path("site.pem"), &site.certificate.pem).unwrap();
    let (code, said) = rig.process.run(&["sources", "test", "news"]);
    assert!(code == 0 && said.contains(r#""title":"old""#) && !rig.process.path("data").exists(), "{said}");

    let rig = looked(rig.started(), "news");
    assert_eq!(site.wait("/feed", 4)[3].headers["if-modified-since"], "then");
    serve(&["b", "a", "old"]);
    assert_eq!(values(&rig, "url", 2), [site.url("/a"), site.url("/b")]);
    assert!(source_when(&rig, "news", "health", "healthy")["last_error"].is_null());
}

#[test]
fn a_timer_keeps_its_beat_and_fires_once_for_all_that_it_has_missed() {
    let source = "[[sources]]\nname = 'tick'\nkind = 'timer'\nevent = 'item'\nevery = '200ms'\ndata = { n = 7 }";
    let mut rig = Rig::with_config(&format!("{ITEM_TYPE}{source}"), &[]);
    assert_eq!(values(&rig, "n", 2)[0], "7");
    rig.process.stop(Signal::KILL);
    let stopped = jiff::Timestamp::now();
    std::thread::sleep(std::time::Duration::from_millis(1500));
    let started = jiff::Timestamp::now();
    rig.start_again();
    let times = until("a later time", || {
        let times: Vec<jiff::Timestamp> =
            values(&rig, "scheduled_at", 3).iter().map(|time| time.parse().unwrap()).collect();
        (times[times.len() - 1] > started).then_some(times)
    });
    assert!(times.iter().filter(|time| (stopped..started).contains(time)).count() <= 1, "{times:?}");
    assert!(times.windows(2).all(|pair| pair[1] > pair[0] && pair[1].duration_since(pair[0]).as_millis() % 200 == 0));
}

#[test]
fn a_tool_over_http_is_called_in_the_sources_name_and_feeds_its_endpoints_workspace() {
    let upstream = Hook::start("127.0.0.1:0", false);
    let serve = |result: Value| {
        upstream.on("/up", move |post| {
            let is_call = post.json["method"] == "tools/call" && post.headers["mcp-name"] == "list";
            let result = if is_call { result.clone() } else { json!({ "supportedVersions": [STATELESS] }) };
            answer(200, JSON, &json!({ "jsonrpc": "2.0", "id": post.json["id"], "result": result }).to_string())
        })
    };
    serve(json!({ "content": [] }));
    let endpoint = format!("[[mcp.endpoints]]\nupstream = '{}'\nworkspace = 'shop'\n", upstream.url("/up"));
    let source = "[[sources]]\nname = 't'\nkind = 'tool'\nevent = 'item'\ntool = 'list'\narguments.q = 1\nevery = '30ms'\nitems = ''\nid = '/id'";
    let rig = looked(Rig::with_config(&format!("{ITEM_TYPE}{endpoint}{source}"), &[]), "t");
    let text = |text: &str| json!({ "type": "text", "text": text });
    serve(json!({ "isError": true, "content": [text(r#"{"id": "quota"}"#)] }));
    source_when(&rig, "t", "last_error", "reports an error");
    serve(json!({ "content": [text(r#"{"id": 2}"#), text(r#"{"id": 1}"#)] }));
    assert_eq!(values(&rig, "id", 2), ["1", "2"]);
    let call = upstream.posts("/up").pop().unwrap();
    assert_eq!((&*call.headers["rookery-login"], &*call.headers["rookery-workspace"]), ("source:t", "shop"));
    assert_eq!(column(&rig.get("/api/events")["data"], "workspace"), ["shop"; 2]);
}

#[test]
fn every_interface_shows_a_sources_state_to_its_own_workspace_and_a_reload_changes_the_sources() {
    let api = Api::start();
    let rig = api.rig("workspace = 'shop'", &[("KEY", "k")]);
    api.list(&[1]);
    values(&rig, "id", 1);
    api.serve("/list", 200, "", r#"{"rows": "<i>\u001b"}"#);
    let row = source_when(&rig, "api", "health", "failing");
    assert!(
        ["last_look_at", "last_event_at", "last_error_at", "next_look_at"].iter().all(|key| row[key].is_string()),
        "{row}"
    );
    assert_eq!(rig.get("/debug/actors")["sources"][0]["name"], "api");
    let (listed, metrics) = (rig.process.run(&["sources"]).1, rig.admin("GET", "/metrics", Value::Null).text);
    assert!(listed.contains("failing") && listed.contains("and no list") && !listed.contains('\u{1b}'), "{listed}");
    for name in ["last_look_seconds", "last_event_seconds", "last_error_seconds", "next_look_seconds", "failures"] {
        assert!(metrics.contains(&format!("rookery_source_{name}{{source=\"api\"}} ")), "{metrics}");
    }
    let shown = page(&rig, &sign_in(&rig, ADMIN_KEY).cookie(), "/sources").text;
    assert!(shown.contains("and no list") && !shown.contains("<i>"));

    let hook = "[[sources]]\nname = 'hub'\nkind = 'github'\nsecret_env = 'ROOKERY_KEY'\n";
    let reload = |config: String| {
        std::fs::write(rig.process.path("config.toml"), config).unwrap();
        rig.process.run(&["reload"])
    };
    assert!(reload(hook.replace("_KEY", "_UNSET")).1.contains("ROOKERY_UNSET"));
    assert_eq!(reload(api.source("workspace = 'shop'") + hook).0, 0);
    crate::sources::post(&rig, "hub", &crate::sources::github("wrong", "ping", "{}")).expect(401);
    assert_eq!(source_when(&rig, "hub", "last_error", "does not match")["health"], "failing");
    let key =
        rig.admin("POST", "/api/operator-keys", json!({ "name": "o", "workspace": "shop" })).expect(201)["key"].take();
    let own = http::call("GET", &rig.url("/api/sources"), key.as_str().unwrap(), &Value::Null).expect(200);
    assert_eq!(column(&own["data"], "name"), ["api"]);
    assert_eq!((reload(hook.into()).0, column(&rig.get("/api/sources")["data"], "name")), (0, vec!["hub".into()]));
    until("its end", || {
        (!rig.admin("GET", "/metrics", Value::Null).text.contains("failures{source=\"api\"}")).then_some(())
    });
}

#[test]
fn check_names_what_is_wrong_with_a_fetched_source() {
    let mailbox = "kind = 'imap'\nevent = 'item'\nmailbox_id = 'm'\nsecret_env = 'K'";
    for (keys, complaint) in [
        ("kind = 'timer'\nevent = 'other'\nevery = '1m'", "event: \"other\" must be a type"),
        ("kind = 'timer'\nevent = 'item'", "give either `every` or `cron`"),
        ("kind = 'timer'\nevent = 'item'\nevery = '0s'", "every: give a duration"),
        ("kind = 'timer'\nevent = 'item'\ncron = '0 0 9 * * *'", "cron: give five fields"),
        ("kind = 'timer'\nevent = 'item'\ncron = '0 9 30 2 *'", "cron: this time never comes"),
        ("kind = 'timer'\nevent = 'item'\ncron = '0 9 * * *'\ntimezone = 'Mars'", "timezone: give a zone's name"),
        ("kind = 'feed'\nevent = 'item'\nurl = 'file:///etc/passwd'", "url: must begin with https://"),
        ("kind = 'feed'\nevent = 'item'\nurl = 'https://a.example'\nitems = ''", "items: unknown key"),
        ("kind = 'http'\nevent = 'item'\nurl = 'https://a.example'\nid = '/id'", "missing key `items`"),
        ("kind = 'http'\nevent = 'item'\nurl = 'https://a.example'\nitems = ''\nid = 'id'", "id: give a JSON pointer"),
        ("kind = 'tool'\nevent = 'item'\ntool = 't'\nitems = ''\nid = ''", "endpoint: give the `path`"),
        (&format!("{mailbox}\nurl = 'imap://me@mail.example/INBOX'"), "url: imap:// has no TLS"),
        (&format!("{mailbox}\nurl = 'imaps://me:secret@mail.example/INBOX'"), "url: put the password"),
    ] {
        let (code, said) = Process::new(&format!("{ITEM_TYPE}[[sources]]\nname = 'a'\n{keys}"), &[]).run(&["check"]);
        assert!(code == 1 && said.contains("1 mistake") && said.contains(complaint), "{said}");
    }
}
