//! Logins from an external issuer.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use jsonwebtoken::{Algorithm, EncodingKey, Header};

use crate::support::*;

const ISSUER: &str = "https://issuer.example";

struct Signer(&'static str, rcgen::KeyPair);

impl Signer {
    fn new(id: &'static str) -> Self {
        Self(id, rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
    }

    fn publish(&self, rig: &Rig) {
        let (x, y) = self.1.public_key_raw()[1..].split_at(32);
        let keys = json!({ "keys": [{ "kty": "new-kind" }, { "kty": "EC", "crv": "P-256", "kid": self.0, "x": BASE64.encode(x), "y": BASE64.encode(y) }] }).to_string();
        rig.hook.on("/jwks", move |_| answer(200, "", &keys));
    }

    fn sign(&self, claims: &Value) -> String {
        jsonwebtoken::encode(
            &Header { kid: Some(self.0.into()), ..Header::new(Algorithm::ES256) },
            claims,
            &EncodingKey::from_ec_der(&self.1.serialize_der()),
        )
        .unwrap()
    }
}

fn start(more: &str) -> (Rig, Signer) {
    let (mut rig, signer) = (
        Rig::prepare(
            &format!(
                "{NOTE_TYPE}[auth.jwt]\nissuer = '{ISSUER}'\naudience = 'rookery'\nworkspace_claim = 'org'\n{more}"
            ),
            &[],
        ),
        Signer::new("first"),
    );
    rig.process.set("AUTH__JWT__JWKS_URL", &rig.hook.url("/jwks"));
    signer.publish(&rig);
    (rig.started(), signer)
}

fn claims(seconds_ago: i64) -> Value {
    let now = jiff::Timestamp::now().as_second();
    json!({ "iss": ISSUER, "aud": "rookery", "sub": "ada", "azp": "app", "org": "default", "iat": now - seconds_ago, "exp": now + 600, "scope": "notes:read webhooks:write" })
}

fn status_with(rig: &Rig, token: &str) -> u16 {
    rig.bearer(token).send("events/list", &json!({}), &[]).status
}

#[test]
fn only_a_token_of_the_issuer_for_this_audience_is_taken() {
    let (rig, signer) = start("");
    let good = claims(0);
    assert_eq!(status_with(&rig, &signer.sign(&good)), 200);
    let wrong = [
        ("aud", json!("other")),
        ("aud", Value::Null),
        ("iss", json!("https://other.example")),
        ("exp", json!(1)),
        ("exp", Value::Null),
        ("nbf", json!(4e9 as u64)),
        ("org", Value::Null),
        ("org", json!("*")),
        ("sub", Value::Null),
    ];
    for (claim, value) in wrong {
        assert_eq!(
            status_with(&rig, &signer.sign(&with(&good, &format!("/{claim}"), value.clone()))),
            401,
            "{claim} = {value}"
        );
    }
    let symmetric = jsonwebtoken::encode(
        &Header { kid: Some("first".into()), ..Header::default() },
        &good,
        &EncodingKey::from_secret(signer.1.public_key_raw()).unwrap(),
    )
    .unwrap();
    let unsigned = format!("{}.{}.", BASE64.encode(r#"{"alg":"none"}"#), BASE64.encode(good.to_string()));
    assert_eq!(
        [symmetric, unsigned, Signer::new("first").sign(&good)].map(|token| status_with(&rig, &token)),
        [401; 3]
    );
    assert_eq!(
        (rig.hook.posts("/jwks").len(), &rig.get("/.well-known/oauth-protected-resource")["authorization_servers"]),
        (1, &json!([ISSUER]))
    );
    rig.admin("GET", "/.well-known/oauth-authorization-server", Value::Null).expect(404);
}

#[test]
fn rotated_keys_are_picked_up() {
    let (rig, first) = start("");
    assert_eq!(status_with(&rig, &first.sign(&claims(0))), 200);
    let second = Signer::new("second");
    second.publish(&rig);
    assert_eq!([second, first].map(|signer| status_with(&rig, &signer.sign(&claims(0)))), [200, 401]);
}

#[test]
fn a_request_has_its_own_scopes_and_the_latest_token_governs_delivery() {
    let (rig, signer) = start("");
    let (older, narrow) =
        (rig.bearer(&signer.sign(&claims(100))), rig.bearer(&signer.sign(&with(&claims(50), "/scope", "openid"))));
    let id = older.subscribe(&rig.notes("/a"));
    narrow.fails("events/poll", &json!({ "name": NOTE }), -32012);
    older.cursor(NOTE);
    assert_eq!(rig.actor(&id)["status"], "suspended");

    let latest = with(&with(&claims(10), "/scope", Value::Null), "/scp", json!(["notes:read", "webhooks:write"]));
    assert_eq!(rig.bearer(&signer.sign(&latest)).subscribe(&rig.notes("/a")), id);
    narrow.call("events/list", &json!({}));
    rig.note("e1");
    rig.hook.wait("/a", 1);
    for claim in ["/sub", "/azp", "/org"] {
        assert_ne!(rig.bearer(&signer.sign(&with(&latest, claim, "other"))).subscribe(&rig.notes("/a")), id);
    }
}

#[test]
fn tokens_from_before_a_revocation_stay_refused() {
    let (mut rig, signer) = start("");
    let before = signer.sign(&claims(100));
    let id = rig.bearer(&before).subscribe(&rig.notes("/a"));
    let login = column(&rig.get("/api/logins?subject=ada")["data"], "id").remove(0);
    rig.revoke(&Agent { id: login, ..rig.bearer("") });
    rig.restart(Signal::KILL);
    assert!(status_with(&rig, &before) == 401 && rig.actor(&id)["status"] == "suspended");
    assert_eq!([signer.sign(&claims(-2)), before].map(|token| status_with(&rig, &token)), [200, 401]);
    assert_eq!(rig.actor(&id)["status"], "active");

    rig.admin("DELETE", "/api/logins?subject=ada", Value::Null).expect(204);
    let never_seen = with(&claims(50), "/azp", "another-app");
    assert_eq!(
        [&never_seen, &with(&never_seen, "/sub", "bob")].map(|claims| status_with(&rig, &signer.sign(claims))),
        [401, 200]
    );
    assert!(rig.actor(&id)["status"] == "suspended" && rig.get("/api/logins?subject=ada")["data"] == json!([]));
}

#[test]
fn default_scopes_and_pins_come_from_the_settings_and_a_claim() {
    let (rig, signer) = start("default_scopes = ['notes:read']\nonly_claim = 'own'");
    assert_eq!(status_with(&rig, &signer.sign(&claims(0))), 401);
    let agent =
        rig.bearer(&signer.sign(&with(&with(&claims(0), "/scope", "openid"), "/own", json!({ "topic": ["a"] }))));
    agent.call("events/poll", &json!({ "name": NOTE, "arguments": { "topic": "a" } }));
    agent.fails("events/poll", &json!({ "name": NOTE }), -32012);

    let with_pins = |pins| rig.bearer(&signer.sign(&with(&claims(0), "/own", pins)));
    with_pins(json!("*")).cursor(NOTE);
    rig.note("e1");
    let nobody = with_pins(json!({}));
    nobody.fails("events/poll", &json!({ "name": NOTE }), -32012);
    assert_eq!(nobody.call("events/list", &json!({}))["events"], json!([]));
    assert!(crate::tools::complaint(&nobody.tool("events_recent", json!({}))).contains("pinned to no value"));
    for (tool, arguments) in [("events_recent", json!({})), ("events_get", json!({ "eventId": "e1" }))] {
        assert!(!nobody.tool(tool, arguments).to_string().contains(NOTE), "{tool}");
    }
}

#[test]
fn clients_are_told_only_the_scopes_that_the_issuer_knows() {
    let cases = [
        ("", json!(["notes:read", "webhooks:write"])),
        ("default_scopes = ['notes:read']", Value::Null),
        ("default_scopes = ['notes:read']\nadvertised_scopes = ['openid']", json!(["openid"])),
    ];
    for (settings, scopes) in cases {
        let (rig, _) = start(settings);
        assert_eq!(rig.get("/.well-known/oauth-protected-resource")["scopes_supported"], scopes);
        let refused = rig.bearer("").send("events/list", &json!({}), &[]);
        assert_eq!(refused.header("www-authenticate").contains("notes:read"), settings.is_empty());
    }
}

#[test]
fn embedded_a_salvage_that_loses_a_revocation_revives_no_token() {
    let (mut rig, signer) = start("");
    let old = signer.sign(&claims(5));
    rig.admin("DELETE", "/api/logins?subject=ada", Value::Null).expect(204);
    rig.process.stop(Signal::TERM);
    assert!(crate::damage::flip_in(&rig.process.path("data/state/db"), "rvk_"));
    assert!(rig.process.run(&["verify", "--salvage"]).1.contains("tokens from before now are refused"));
    rig.start_again();
    assert_eq!([old, signer.sign(&claims(-2))].map(|token| status_with(&rig, &token)), [401, 200]);
}
