//! The dashboard's protections. `tests/interop` drives it in a browser.

use crate::derived;
use crate::support::http::{post_form, send};
use crate::support::*;

const PAGES: [&str; 10] = [
    "",
    "/webhooks",
    "/webhooks/ended",
    "/listeners",
    "/events",
    "/sources",
    "/refusals",
    "/catalog",
    "/logins",
    "/source-keys",
];

pub fn sign_in(rig: &Rig, key: &str) -> Reply {
    post_form(&rig.url("/dashboard/sign-in"), &[], &[("key", key), ("next", "https://evil.example/dashboard")])
}

pub fn page(rig: &Rig, cookie: &str, path: &str) -> Reply {
    send("GET", &rig.url(&format!("/dashboard{path}")), &[("cookie", cookie)], "")
}

#[test]
fn pages_need_a_session_and_forms_need_its_token() {
    let rig = Rig::new(&[]);
    let id = rig.agent().subscribe(&rig.notes("/a"));
    assert!(PAGES.iter().all(|path| page(&rig, "rookery_session=forged", path).text.contains(r#"type="password""#)));
    assert_eq!([sign_in(&rig, "wrong").status, sign_in(&rig, &rig.agent().key).status], [401; 2]);
    let signed_in = sign_in(&rig, ADMIN_KEY);
    assert!(
        signed_in.header("location") == "/dashboard"
            && signed_in.header("set-cookie").contains("HttpOnly; SameSite=Lax")
            && !signed_in.header("set-cookie").contains(ADMIN_KEY)
    );
    let cookie = signed_in.cookie();
    let list = page(&rig, &cookie, "/webhooks");
    assert!(
        list.text.contains(&id)
            && list.header("content-security-policy").starts_with("default-src 'none'")
            && !list.header("content-security-policy").contains("unsafe")
    );
    assert_eq!(send("GET", &rig.url("/api/logins"), &[("cookie", &cookie)], "").status, 401);

    let delete = |origin, csrf: &str| {
        post_form(
            &rig.url(&format!("/dashboard/webhooks/{id}/delete")),
            &[("cookie", &cookie), ("origin", origin)],
            &[("csrf", csrf)],
        )
        .status
    };
    let (own, others) = (list.field("csrf"), page(&rig, &sign_in(&rig, ADMIN_KEY).cookie(), "").field("csrf"));
    assert_eq!(
        [delete(&rig.process.url, ""), delete(&rig.process.url, &others), delete("https://evil.example", &own)],
        [403; 3]
    );
    assert_eq!((page(&rig, &cookie, &format!("/webhooks/{id}/delete")).status, rig.subscriptions().len()), (404, 1));
    assert_eq!((delete(&rig.process.url, &own), rig.subscriptions().len()), (303, 0));
}

#[test]
fn the_pages_lead_from_an_event_to_its_digest_and_set_what_wakes_a_login() {
    let rig = Rig::with_config(&derived::config("most = 1"), &[]);
    let (agent, cookie) = (derived::reader(&rig), sign_in(&rig, ADMIN_KEY).cookie());
    rig.emit(derived::COMMENT, "e1", json!({}));
    let digest =
        until("the digest", || rig.get("/api/events/e1")["derived"][0]["event"]["eventId"].as_str().map(String::from));
    assert!(page(&rig, &cookie, "/events/e1").text.contains(&format!("/events/{digest}")));
    assert!(page(&rig, &cookie, &format!("/events/{digest}")).text.contains("/events/e1"));
    assert!(page(&rig, &cookie, "/catalog").text.contains("A digest of comment.created"));

    let csrf = page(&rig, &cookie, "/logins").field("csrf");
    let scope = rig.get("/api/logins")["data"][0]["scopes"][0].take();
    let form = [
        ("csrf", csrf.as_str()),
        ("scope", scope.as_str().unwrap()),
        ("acts_as", "bot, other"),
        ("wakes_per_hour", "7"),
    ];
    post_form(&rig.url(&format!("/dashboard/logins/{}/save", agent.id)), &[("cookie", &cookie)], &form).expect(303);
    let login = rig.get("/api/logins")["data"][0].take();
    assert_eq!((&login["acts_as"], &login["wakes_per_hour"]), (&json!(["bot", "other"]), &json!(7)));
}

#[test]
fn users_text_stays_text() {
    let rig = Rig::new(&[]);
    let attack = "\"><script>alert(1)</script>";
    let agent = rig.login(json!({ "name": attack }));
    let id = agent.subscribe(&with(
        &with(&rig.notes("/a"), "/arguments/topic", attack),
        "/_meta",
        json!({ "io.modelcontextprotocol/clientInfo": { "name": attack } }),
    ));
    rig.ingest(&[], format!(r#"{{"name":"{NOTE}","id":"e1","data":{{"z":1,"a":1.0,"big":1152921506151679042,"s":"\u00e9","topic":{}}}}}"#, json!(attack))).expect(202);
    rig.ingest(&[], json!({ "name": attack }).to_string()).expect(422);
    let cookie = sign_in(&rig, ADMIN_KEY).cookie();
    for path in [
        "",
        "/webhooks",
        &format!("/webhooks/{id}"),
        "/events/e1",
        "/refusals",
        "/logins",
        &format!("/events?{}", http::encode(&[("search", attack)])),
    ] {
        let page = page(&rig, &cookie, path);
        assert!(
            page.status == 200 && page.text.contains("alert(1)") && !page.text.contains("<script"),
            "{path}: {}",
            page.text
        );
    }
    assert!(
        page(&rig, &cookie, "/events/e1")
            .text
            .replace("&#34;", "\"")
            .contains("\"z\": 1,\n  \"a\": 1.0,\n  \"big\": 1152921506151679042,\n  \"s\": \"\\u00e9\",")
    );
}

#[test]
fn an_operator_sees_one_workspace_for_as_long_as_the_key_exists() {
    let rig = Rig::new(&[]);
    let foreign = rig.login(json!({ "name": "foreign-login" })).subscribe(&rig.notes("/a"));
    rig.note("foreign-event");
    rig.ingest(&[], r#"{"name": "foreign-type"}"#).expect(422);
    let made = rig.admin("POST", "/api/operator-keys", json!({ "name": "o", "workspace": "mine" })).expect(201);
    let cookie = sign_in(&rig, made["key"].as_str().unwrap()).cookie();
    for path in PAGES {
        let page = page(&rig, &cookie, path);
        assert!(
            page.status == 200
                && !page.text.contains("foreign")
                && !page.text.contains(&foreign)
                && (path == "/catalog" || page.text.contains(r#"class="empty""#)),
            "{path}"
        );
    }
    let paths =
        [&*format!("/webhooks/{foreign}"), "/events/foreign-event", "/webhooks?workspace=default", "/operator-keys"]
            .map(|path| page(&rig, &cookie, path).status);
    assert_eq!(paths, [404, 404, 403, 403]);
    rig.admin("DELETE", &format!("/api/operator-keys/{}", made["id"].as_str().unwrap()), Value::Null).expect(204);
    assert!(page(&rig, &cookie, "/logins").text.contains(r#"type="password""#));
}

#[test]
fn a_logo_is_shown_only_if_it_is_raster_and_the_guard_allows_its_address() {
    let (rig, outside) = (
        Rig::new(&[("CALLBACKS__ALLOW_NETWORKS", "127.0.0.1/32"), ("CALLBACKS__ALLOW_HTTP", "true")]),
        Hook::start("127.0.0.1:0", false),
    );
    rig.hook.on("/logo.gif", |_| answer(200, "content-type: text/html\r\n", "GIF89a"));
    rig.hook.on("/logo.svg", |_| answer(200, "content-type: image/png\r\n", "<svg onload='alert(1)'/>"));
    let cookie = sign_in(&rig, ADMIN_KEY).cookie();
    let logo = |rig: &Rig, id: &str| page(rig, &cookie, &format!("/webhooks/{id}/logo"));
    let [raster, vector, guarded] = [rig.hook.url("/logo.gif"), rig.hook.url("/logo.svg"), outside.url("/logo.gif")]
        .map(|address| {
            rig.agent().subscribe(&with(
                &rig.notes("/a"),
                "/_meta",
                json!({ "io.modelcontextprotocol/clientInfo": { "name": "Night Owl", "icons": [{ "src": address }] } }),
            ))
        });
    assert_eq!(
        (logo(&rig, &raster).header("content-type"), &*logo(&rig, &raster).text, rig.hook.posts("/logo.gif").len()),
        ("image/gif", "GIF89a", 1)
    );
    assert!(logo(&rig, &vector).text.contains(">NO</text>") && !logo(&rig, &vector).text.contains("alert"));

    let mut rig = rig;
    rig.process.set("CALLBACKS__ALLOW_NETWORKS", "192.0.2.0/24");
    rig.restart(Signal::TERM);
    assert!(logo(&rig, &guarded).text.contains(">NO</text>") && outside.connections() == 0);
}

#[test]
fn the_webhooks_list_is_searched_and_paged() {
    let rig = Rig::new(&[]);
    let agent = rig.agent().in_final();
    (0..60).for_each(|number| {
        drop(agent.subscribe(&with(&rig.notes("/a"), "/arguments/topic", format!("Topic-{number}."))))
    });
    let cookie = sign_in(&rig, ADMIN_KEY).cookie();
    let rows = |page: &Reply| page.text.matches("Topic-").count();
    let first = page(&rig, &cookie, "/webhooks?search=note");
    let next = first
        .text
        .split(r#"rel="next" href="/dashboard"#)
        .nth(1)
        .unwrap()
        .split('"')
        .next()
        .unwrap()
        .replace("&#38;", "&");
    assert!(next.contains("search=note"));
    assert_eq!(
        [rows(&first), rows(&page(&rig, &cookie, &next)), rows(&page(&rig, &cookie, "/webhooks?search=topic-7."))],
        [50, 10, 1]
    );
}

#[test]
fn a_logins_pins_and_dialect_can_be_changed() {
    let rig = Rig::new(&[]);
    let (agent, cookie) = (rig.agent(), sign_in(&rig, ADMIN_KEY).cookie());
    let csrf = page(&rig, &cookie, "/logins").field("csrf");
    let form =
        [("csrf", &*csrf), ("scope", "notes:read"), ("pin.topic", "a\r\n7"), ("pin.number", "7"), ("dialect", "final")];
    post_form(&rig.url(&format!("/dashboard/logins/{}/save", agent.id)), &[("cookie", &cookie)], &form).expect(303);
    assert_eq!(rig.get("/api/logins")["data"][0]["only"], json!({ "number": [7], "topic": ["a", "7"] }));
    agent.fails("events/poll", &json!({ "name": NOTE }), -32024);
    assert!(page(&rig, &cookie, &format!("/logins/{}", agent.id)).text.contains("<option selected>final"));
}

#[test]
fn a_form_that_is_sent_many_times_at_once_or_after_a_restart_is_carried_out_once() {
    let mut rig = Rig::new(&[]);
    let cookie = sign_in(&rig, ADMIN_KEY).cookie();
    let (csrf, url) = (page(&rig, &cookie, "/operator-keys").field("csrf"), rig.url("/dashboard/operator-keys"));
    let make = || {
        let text = post_form(&url, &[("cookie", &cookie)], &[("csrf", &csrf), ("name", "o")]).text;
        text.split(r#"id="new-key">"#).nth(1).unwrap()[..95].to_owned()
    };
    let keys = std::thread::scope(|scope| [(); 8].map(|()| scope.spawn(make)).map(|made| made.join().unwrap()));
    rig.restart(Signal::KILL);
    let again = make();
    assert!(keys.iter().all(|key| *key == again));
    assert_eq!(column(&rig.get("/api/operator-keys")["data"], "name"), ["o"]);
}
