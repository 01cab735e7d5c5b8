//! The built-in authorization server.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::http::{encode, post_form, send};
use crate::support::*;

const REDIRECT: &str = "https://client.example/back";
// The example of RFC 7636, appendix B.
const VERIFIER: &str = "dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk";
const CHALLENGE: &str = "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM";

struct App<'a> {
    rig: &'a Rig,
    id: String,
}

fn changed<'a>(fields: &[(&'a str, &'a str)], changes: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
    fields
        .iter()
        .filter(|(name, _)| changes.iter().all(|(changed, _)| changed != name))
        .chain(changes)
        .copied()
        .collect()
}

fn register(rig: &Rig, metadata: Value) -> Reply {
    http::call("POST", &rig.url("/oauth/register"), "", &metadata)
}

#[track_caller]
fn sent_back(reply: &Reply) -> HashMap<String, String> {
    assert_eq!(reply.status, 303, "{}", reply.text);
    reply.header("location").parse::<url::Url>().unwrap().query_pairs().into_owned().collect()
}

impl<'a> App<'a> {
    fn new(rig: &'a Rig) -> Self {
        let metadata =
            json!({ "client_name": "<script>Chatty</script>", "redirect_uris": [REDIRECT, "http://127.0.0.1/back"] });
        Self { rig, id: register(rig, metadata).expect(201)["client_id"].as_str().unwrap().into() }
    }

    fn page(&self, changes: &[(&str, &str)]) -> Reply {
        let resource = self.rig.url("/mcp");
        let fields = [
            ("response_type", "code"),
            ("client_id", &self.id),
            ("redirect_uri", REDIRECT),
            ("code_challenge", CHALLENGE),
            ("code_challenge_method", "S256"),
            ("state", "s&1"),
            ("resource", &resource),
        ];
        send("GET", &self.rig.url(&format!("/oauth/authorize?{}", encode(&changed(&fields, changes)))), &[], "")
    }

    fn consent(&self, key: &str, scopes: &[&str]) -> Reply {
        let page = self.page(&[]);
        let ticket = page.field("ticket");
        let fields: Vec<_> =
            scopes.iter().map(|scope| ("scope", *scope)).chain([("ticket", &*ticket), ("key", key)]).collect();
        post_form(&self.rig.url("/oauth/authorize"), &[("cookie", &page.cookie())], &fields)
    }

    fn code(&self, key: &str, scopes: &[&str]) -> String {
        sent_back(&self.consent(key, scopes)).remove("code").unwrap()
    }

    fn exchange(&self, code: &str, changes: &[(&str, &str)]) -> Reply {
        let fields = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("client_id", &self.id),
            ("redirect_uri", REDIRECT),
            ("code_verifier", VERIFIER),
        ];
        post_form(&self.rig.url("/oauth/token"), &[], &changed(&fields, changes))
    }

    fn sign_in(&self, key: &str, scopes: &[&str]) -> Value {
        self.exchange(&self.code(key, scopes), &[]).expect(200)
    }

    fn refresh(&self, tokens: &Value) -> Reply {
        post_form(
            &self.rig.url("/oauth/token"),
            &[],
            &[
                ("grant_type", "refresh_token"),
                ("refresh_token", tokens["refresh_token"].as_str().unwrap()),
                ("client_id", &self.id),
            ],
        )
    }

    fn agent(&self, tokens: &Value) -> Agent {
        self.rig.bearer(tokens["access_token"].as_str().unwrap())
    }

    fn works(&self, tokens: &Value) -> bool {
        self.agent(tokens).send("events/list", &json!({}), &[]).status == 200
    }
}

#[test]
fn the_401_leads_to_the_metadata() {
    let rig = Rig::new(&[]);
    let scopes =
        ["mailbox:read", "emails:read", "sms:read", "whatsapp:read", "amb:read", "notes:read", "webhooks:write"];
    let metadata = rig.url("/.well-known/oauth-protected-resource/mcp");
    let challenge = format!(r#"Bearer resource_metadata="{metadata}", scope="{}""#, scopes.join(" "));
    for reply in [rig.bearer("").send("server/discover", &json!({}), &[]), send("GET", &rig.url("/mcp"), &[], "")] {
        assert_eq!((reply.status, reply.header("www-authenticate")), (401, &*challenge));
    }
    let scopes = json!(scopes);
    for path in ["", "/mcp"] {
        let resource = rig.get(&format!("/.well-known/oauth-protected-resource{path}"));
        assert_eq!(
            (&resource["resource"], &resource["authorization_servers"], &resource["scopes_supported"]),
            (&json!(rig.url("/mcp")), &json!([rig.process.url]), &scopes)
        );
    }
    assert_eq!(rig.get("/.well-known/oauth-authorization-server"), rig.get("/.well-known/openid-configuration"));
    let tools = rig.login(json!({ "scopes": [] })).call("tools/list", &json!({}));
    assert_eq!(tools["tools"][0]["securitySchemes"], json!([{ "type": "oauth2", "scopes": scopes }]));
}

#[test]
fn a_grant_has_the_chosen_scopes_of_its_key_and_signing_in_again_renews_in_place() {
    let rig = Rig::new(&[]);
    let (app, parent) = (
        App::new(&rig),
        rig.login(json!({ "scopes": ["notes:read", "sms:read", "webhooks:write"], "workspace": "w" })),
    );
    let page = app.page(&[("scope", "notes:read openid")]);
    assert!(
        page.text.contains("&#60;script&#62;Chatty")
            && page.text.contains("client.example")
            && page.text.contains("notes:read")
            && !page.text.contains("sms:read")
    );
    assert!(page.header("content-security-policy").contains("frame-ancestors 'none'"));
    let back = sent_back(&app.consent(&parent.key, &["notes:read", "amb:read", "webhooks:write", "made:up"]));
    assert_eq!((&*back["state"], &back["iss"]), ("s&1", &rig.process.url));
    let tokens = app.exchange(&back["code"], &[]).expect(200);
    assert_eq!(tokens["scope"], "notes:read webhooks:write");

    let id = app.agent(&tokens).subscribe(&rig.notes("/a"));
    let again = app.sign_in(&parent.key, &SCOPES);
    assert_eq!((app.agent(&again).subscribe(&rig.notes("/a")), rig.hook.challenges("/a").len()), (id.clone(), 1));
    assert_eq!(column(&app.agent(&tokens).call("events/list", &json!({}))["events"], "name"), [NOTE]);
    assert_eq!(
        (&rig.actor(&id)["client"], &rig.actor(&id)["workspace"]),
        (&json!("<script>Chatty</script>"), &json!("w"))
    );
    let other = App::new(&rig);
    assert_ne!(other.agent(&other.sign_in(&parent.key, &SCOPES)).subscribe(&rig.notes("/a")), id);
}

#[test]
fn delivery_outlives_a_token_and_narrows_and_ends_with_the_parent() {
    let mut rig = Rig::new(&[("AUTH__ACCESS_TOKEN_LIFETIME", "3s")]);
    let (app, parent) = (App::new(&rig), rig.agent());
    let tokens = app.sign_in(&parent.key, &SCOPES);
    let id = app.agent(&tokens).subscribe(&rig.notes("/a"));
    until("the token to expire", || (!app.works(&tokens)).then_some(()));
    let client = app.id;
    rig.restart(Signal::KILL);
    let app = App { rig: &rig, id: client };
    rig.note("e1");
    rig.hook.wait("/a", 1);

    rig.set_scopes(&parent, &["sms:read"]);
    let tokens = app.refresh(&tokens).expect(200);
    assert_eq!((&tokens["scope"], &rig.actor(&id)["status"]), (&json!("sms:read"), &json!("suspended")));
    rig.set_scopes(&parent, &SCOPES);
    assert_eq!(rig.actor(&id)["status"], "active");
    rig.revoke(&parent);
    assert!(!app.works(&tokens) && rig.actor(&id)["status"] == "suspended");
    assert_eq!(
        (&app.refresh(&tokens).expect(400)["error"], &rig.get("/api/logins")["data"]),
        (&json!("invalid_grant"), &json!([]))
    );
}

#[test]
fn a_wrong_request_never_redirects_to_an_address_that_is_not_registered() {
    let rig = Rig::new(&[]);
    let app = App::new(&rig);
    for wrong in [
        ("redirect_uri", "https://evil.example/back"),
        ("redirect_uri", "https://client.example/back/"),
        ("redirect_uri", "https://client.example:444/back"),
        ("redirect_uri", ""),
        ("client_id", "cli_0"),
    ] {
        let page = app.page(&[wrong]);
        assert_eq!((page.status, page.header("location")), (400, ""), "{wrong:?}");
    }
    assert_eq!(app.page(&[("redirect_uri", "http://127.0.0.1:5123/back")]).status, 200);
    let cases = [
        (("code_challenge", ""), "invalid_request"),
        (("code_challenge_method", "plain"), "invalid_request"),
        (("response_type", "token"), "unsupported_response_type"),
        (("resource", "https://other.example/mcp"), "invalid_target"),
    ];
    for (wrong, error) in cases {
        assert_eq!(sent_back(&app.page(&[wrong]))["error"], error);
    }
    for uri in ["javascript:alert(1)", "http://client.example/back", "https://client.example/#a"] {
        assert_eq!(register(&rig, json!({ "redirect_uris": [uri] })).expect(400)["error"], "invalid_redirect_uri");
    }
}

#[test]
fn a_forged_consent_is_refused() {
    let rig = Rig::new(&[]);
    let (app, key) = (App::new(&rig), rig.agent().key);
    let (page, other) = (app.page(&[]), app.page(&[]));
    let post = |headers: &[_], ticket: &str, more| {
        post_form(
            &rig.url("/oauth/authorize"),
            headers,
            &[("ticket", ticket), ("key", &key), ("scope", "notes:read"), more],
        )
    };
    let (ticket, cookie, others) = (page.field("ticket"), page.cookie(), other.cookie());
    for headers in [
        &[][..],
        &[("cookie", &*others)],
        &[("cookie", &cookie), ("origin", "https://evil.example")],
        &[("cookie", &cookie), ("sec-fetch-site", "cross-site")],
    ] {
        assert_eq!(post(headers, &ticket, ("", "")).status, 403, "{headers:?}");
    }
    assert_eq!(post(&[("cookie", &cookie)], &ticket[1..], ("", "")).status, 403);
    assert_eq!(sent_back(&post(&[("cookie", &cookie)], &ticket, ("deny", "yes")))["error"], "access_denied");
    assert!(
        post(&[("cookie", &cookie)], &ticket, ("redirect_uri", "https://evil.example"))
            .header("location")
            .starts_with(REDIRECT)
    );

    let token = app.sign_in(&key, &SCOPES)["access_token"].take();
    assert_eq!([ADMIN_KEY, &rig.source, token.as_str().unwrap()].map(|key| app.consent(key, &SCOPES).status), [401; 3]);
}

#[test]
fn a_code_works_once_for_its_own_client_verifier_and_address() {
    let rig = Rig::new(&[]);
    let (app, other) = (App::new(&rig), App::new(&rig));
    let code = app.code(&rig.agent().key, &SCOPES);
    for wrong in [
        ("code_verifier", CHALLENGE),
        ("code_verifier", ""),
        ("redirect_uri", "http://127.0.0.1/back"),
        ("client_id", &other.id),
        ("code", &code[1..]),
    ] {
        assert_eq!(app.exchange(&code, &[wrong]).expect(400)["error"], "invalid_grant", "{wrong:?}");
    }
    assert_eq!(app.exchange(&code, &[("resource", "https://other.example")]).expect(400)["error"], "invalid_target");
    let tokens = app.exchange(&code, &[]).expect(200);
    assert!(app.works(&tokens));
    assert_eq!(app.exchange(&code, &[]).expect(400)["error"], "invalid_grant");
    assert!(!app.works(&tokens));
}

#[test]
fn a_refresh_token_serves_parallel_calls_and_a_lost_answer() {
    let rig = Rig::new(&[]);
    let app = App::new(&rig);
    let first = app.sign_in(&rig.agent().key, &SCOPES);
    App::new(&rig).refresh(&first).expect(400);
    assert_eq!(
        rig.bearer(&first["refresh_token"].as_str().unwrap().replace("rk_refresh_", "rk_access_"))
            .send("events/list", &json!({}), &[])
            .status,
        401
    );
    let answers = std::thread::scope(|threads| {
        [(); 8].map(|()| threads.spawn(|| app.refresh(&first).expect(200))).map(|thread| thread.join().unwrap())
    });
    for tokens in answers.iter().chain([&first]) {
        assert!(app.works(tokens) && app.works(&app.refresh(tokens).expect(200)));
    }
    let latest = app.refresh(&first).expect(200);
    post_form(&rig.url("/oauth/revoke"), &[], &[("token", latest["access_token"].as_str().unwrap())]).expect(200);
    assert!(!app.works(&latest) && app.works(&app.refresh(&first).expect(200)));
}

#[test]
#[ignore = "needs libfaketime and PostgreSQL"]
fn the_grace_of_a_refresh_token_holds_on_every_node_and_later_reuse_ends_the_session() {
    let (database, mut rig) = (postgres::Server::start(&[]), Rig::prepare(NOTE_TYPE, &[]));
    let step = crate::process::fake_clock(&mut rig);
    rig.process.use_postgres(&database.url("postgres"));
    let mut other = Rig { process: rig.process.twin(), hook: rig.hook.clone(), source: String::new() };
    let rig = rig.started();
    other.process.start();
    let app = App::new(&rig);
    let elsewhere = App { rig: &other, id: app.id.clone() };
    let first = app.sign_in(&rig.agent().key, &SCOPES);
    app.refresh(&first).expect(200);
    step("+60");
    let second = elsewhere.refresh(&first).expect(200);
    assert!(app.works(&second));
    step("+121");
    let third = app.refresh(&second).expect(200);
    assert_eq!(elsewhere.refresh(&first).expect(400)["error"], "invalid_grant");
    assert_eq!(app.refresh(&third).status, 400);
    until("the session's end to reach the other node", || (!app.works(&third)).then_some(()));
}

#[test]
fn harmless_variations_of_requests_are_taken() {
    let rig = Rig::new(&[]);
    let mut uris: Vec<_> = (0..13).map(|port| format!("http://localhost:{}/back", 3000 + port)).collect();
    uris.extend([REDIRECT.into(), "http://unusable.example/back".into()]);
    let registered = register(&rig, json!({ "redirect_uris": uris, "client_name": null, "scope": ["a"] })).expect(201);
    let app = App { rig: &rig, id: registered["client_id"].as_str().unwrap().into() };
    assert_eq!(app.page(&[("redirect_uri", "http://unusable.example/back")]).status, 400);

    let (resource, with_slash) = (rig.url("/mcp"), rig.url("/mcp/"));
    let resources = [("resource", &*resource), ("resource", &resource), ("resource", &with_slash)];
    assert_eq!(app.page(&resources).status, 200);
    assert_eq!(app.page(&[("code_challenge", &format!("{CHALLENGE}="))]).status, 200);
    let page = app.page(&[("scope", "notes:read,sms:read")]).text;
    assert!(page.contains("sms:read") && !page.contains("amb:read"));
    assert_eq!(app.page(&[("redirect_uri", REDIRECT), ("redirect_uri", &uris[0])]).status, 400);

    let tokens = app.exchange(&app.code(&rig.agent().key, &SCOPES), &resources).expect(200);
    let in_json = json!({ "grant_type": "refresh_token", "refresh_token": tokens["refresh_token"] }).to_string();
    let headers = [("content-type", "application/json; charset=utf-8")];
    assert!(app.works(&send("POST", &rig.url("/oauth/token/"), &headers, in_json).expect(200)));
}

#[test]
fn a_client_that_registers_with_a_secret_has_to_give_it_in_either_place() {
    let rig = Rig::new(&[]);
    let metadata = json!({ "redirect_uris": [REDIRECT], "token_endpoint_auth_method": "client_secret_basic" });
    let registered = register(&rig, metadata).expect(201);
    let [id, secret] = ["client_id", "client_secret"].map(|name| registered[name].as_str().unwrap());
    let app = App { rig: &rig, id: id.into() };
    let code = app.code(&rig.agent().key, &SCOPES);
    assert_eq!(app.exchange(&code, &[("client_secret", "wrong")]).expect(401)["error"], "invalid_client");
    let tokens = app.exchange(&code, &[("client_secret", secret)]).expect(200);
    app.refresh(&tokens).expect(401);
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("{id}:{secret}")));
    let fields = [("grant_type", "refresh_token"), ("refresh_token", tokens["refresh_token"].as_str().unwrap())];
    assert!(app.works(&post_form(&rig.url("/oauth/token"), &[("authorization", &basic)], &fields).expect(200)));
}

#[test]
fn a_tool_call_that_lacks_a_scope_is_challenged_and_the_next_sign_in_cuts_nobody_off() {
    let rig = Rig::new(&[]);
    let (app, parent) = (App::new(&rig), rig.agent());
    let notes = app.agent(&app.sign_in(&parent.key, &["notes:read", "webhooks:write"]));
    let id = notes.subscribe(&rig.notes("/a"));
    let call = json!({ "name": "events_recent", "arguments": { "name": "sms.received" } });
    let refused = notes.send("tools/call", &call, &[]);
    let challenge = refused.header("www-authenticate");
    assert!(refused.status == 403 && challenge.starts_with(r#"Bearer error="insufficient_scope""#), "{refused:?}");
    assert!(challenge.ends_with(r#"scope="sms:read notes:read webhooks:write""#), "{challenge}");
    notes.send("events/poll", &json!({ "name": "sms.received" }), &[]).expect(200);
    // Signing in again would gain these nothing.
    let narrow = app.agent(&app.sign_in(&rig.login(json!({ "scopes": ["notes:read"] })).key, &SCOPES));
    assert_eq!(narrow.call("tools/call", &call)["isError"], true);
    assert_eq!(rig.login(json!({ "scopes": [] })).call("tools/call", &call)["isError"], true);

    let sms = app.agent(&app.sign_in(&parent.key, &["sms:read"]));
    assert_eq!(sms.call("tools/call", &call)["structuredContent"], json!({ "events": [] }));
    sms.fails("events/poll", &json!({ "name": NOTE }), -32012);
    rig.note("e1");
    rig.hook.wait("/a", 1);
    assert_eq!(notes.subscribe(&rig.notes("/a")), id);
}

#[test]
fn a_grant_follows_the_pins_and_dialect_of_its_key() {
    let rig = Rig::new(&[]);
    let (app, parent) = (App::new(&rig), rig.agent());
    let agent = app.agent(&app.sign_in(&parent.key, &SCOPES));
    let id = agent.subscribe(&rig.notes("/a"));
    let change = json!({ "only": { "topic": ["a"] }, "dialect": "final" });
    rig.admin("PATCH", &format!("/api/logins/{}", parent.id), change).expect(200);
    agent.fails("events/poll", &json!({ "name": NOTE }), -32024);
    let actor = rig.actor(&id);
    assert_eq!(actor["status"], "suspended");
    rig.admin("PATCH", &format!("/api/logins/{}", actor["login"].as_str().unwrap()), json!({ "only": {} }))
        .refused(422, &parent.id);
}

#[test]
fn signing_out_of_the_last_session_stops_delivery_for_good() {
    let rig = Rig::new(&[]);
    let (app, key) = (App::new(&rig), rig.agent().key);
    let revoke =
        |token: &Value| post_form(&rig.url("/oauth/revoke"), &[], &[("token", token.as_str().unwrap())]).expect(200);
    let (first, second) = (app.sign_in(&key, &SCOPES), app.sign_in(&key, &SCOPES));
    let id = app.agent(&first).subscribe(&rig.notes("/a"));
    revoke(&json!("unknown"));
    revoke(&first["access_token"]);
    assert!(!app.works(&first) && app.works(&second));
    revoke(&app.refresh(&first).expect(200)["refresh_token"]);
    assert_eq!(rig.actor(&id)["status"], "active");
    revoke(&second["refresh_token"]);
    assert_eq!(rig.actor(&id)["status"], "suspended");

    let third = app.sign_in(&key, &SCOPES);
    rig.revoke(&Agent { id: rig.actor(&id)["login"].as_str().unwrap().into(), ..rig.bearer("") });
    assert!(app.works(&app.sign_in(&key, &SCOPES)) && !app.works(&third) && !app.works(&second));
}

#[test]
fn a_token_is_for_the_endpoint_that_it_was_asked_for() {
    let rig = Rig::with_config(
        &format!("{NOTE_TYPE}[[mcp.endpoints]]\npath = '/mcp'\n[[mcp.endpoints]]\npath = '/other'"),
        &[],
    );
    let app = App::new(&rig);
    let agent = app.agent(&app.sign_in(&rig.agent().key, &SCOPES));
    agent.call("events/list", &json!({}));
    let reply = Agent { url: rig.url("/other"), ..agent }.send("events/list", &json!({}), &[]);
    assert!(
        reply.status == 401
            && reply.header("www-authenticate").contains("invalid_token")
            && reply.header("www-authenticate").contains("/other\"")
    );
}

#[test]
fn a_metadata_document_names_a_client_and_is_fetched_through_the_guard() {
    let mut rig = Rig::new(&[]);
    let (id, liar) = (rig.hook.url("/client.json"), rig.hook.url("/liar.json"));
    let document = json!({ "client_id": id, "client_name": "Documented", "redirect_uris": [REDIRECT] }).to_string();
    for path in ["/client.json", "/liar.json"] {
        let document = document.clone();
        rig.hook.on(path, move |_| answer(200, "", &document));
    }
    let app = App { rig: &rig, id: id.clone() };
    assert!(app.page(&[]).text.contains("Documented") && app.works(&app.sign_in(&rig.agent().key, &SCOPES)));
    assert!(App { rig: &rig, id: liar }.page(&[]).text.contains("not its own address"));

    rig.process.set("CALLBACKS__ALLOW_NETWORKS", "[]");
    rig.restart(Signal::TERM);
    let before = rig.hook.connections();
    assert_eq!((App { rig: &rig, id }.page(&[]).status, rig.hook.connections()), (400, before));
}

#[test]
fn registration_and_key_guessing_are_rate_limited() {
    let rig = Rig::new(&[]);
    let (app, key) = (App::new(&rig), rig.agent().key);
    let guesses = std::iter::repeat_with(|| app.consent("rk_lgn_0_0", &SCOPES).status)
        .take(100)
        .take_while(|status| *status == 401)
        .count();
    assert!((10..20).contains(&guesses) && app.consent(&key, &SCOPES).status == 429, "{guesses}");
    let refused = std::iter::repeat_with(|| register(&rig, json!({ "redirect_uris": [REDIRECT] })))
        .take(100)
        .find(|reply| reply.status != 201)
        .unwrap();
    assert!(refused.status == 429 && !refused.header("retry-after").is_empty());
}

#[test]
fn the_built_in_server_can_be_turned_off() {
    let rig = Rig::new(&[("AUTH__OAUTH", "false")]);
    assert_eq!(rig.bearer("").send("events/list", &json!({}), &[]).header("www-authenticate"), "Bearer");
    assert_eq!(register(&rig, json!({ "redirect_uris": [REDIRECT] })).status, 404);
}
