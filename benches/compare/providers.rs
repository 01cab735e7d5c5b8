//! Providers' webhooks coming in.

use std::io::Write;

use serde_json::json;

use crate::load::{FIRST_ROW, Form, Shape, measure};
use crate::receiver::now_us;
use crate::report::{Goal, Report, duration};
use crate::signatures::{SendGrid, twilio_signature};
use crate::signing::mac;
use crate::system::{Kind, NAME, System};
use crate::turns::in_turns;
use crate::wire::Connection;

async fn with_source(kind: &str, secret: &str, keys: &str) -> System {
    let source =
        format!("[[sources]]\nname = 'in'\nkind = '{kind}'\nsecret_env = 'ROOKERY_KEY'\nworkspace = 'w0'\n{keys}");
    let mut system = System::with(Kind::Rookery, &source, &[("KEY", secret)]).await;
    FIRST_ROW.subscribe(&mut system).await;
    system
}

fn head(headers: &[(&str, String)]) -> String {
    headers
        .iter()
        .fold("POST /ingest/in HTTP/1.1\r\n".into(), |head, (name, value)| format!("{head}{name}: {value}\r\n"))
}

/// Runs `send`, which has as many events in a request as `plain` has, in turns with that shape at `/ingest`.
async fn compare(
    report: &Report,
    (what, goal): (&str, Goal),
    (system, send): (&System, impl AsyncFn(&mut Connection, &mut Vec<u8>)),
    (plain_name, plain): (&str, Shape),
) {
    let other = System::subscribed(Kind::Rookery, plain).await;
    let speeds = in_turns(
        duration(),
        (system, async |time| measure(system, plain.batch(), time, &send).await),
        (&other, async |time| plain.run(&other, time).await),
    );
    report.ratio(what, speeds.await, plain_name, goal);
}

pub async fn provider(report: &Report) {
    github(report).await;
    twilio(report).await;
    sendgrid(report).await;
}

/// Like GitHub's, the payload is mostly small nested fields.
async fn github(report: &Report) {
    let account = |index| json!({ "login": "octocat", "id": index, "url": "https://api.github.com/users/octocat", "admin": false });
    let filler = json!((0..305).map(account).collect::<Vec<_>>()).to_string();
    let system = with_source("github", "secret", "prefix = 'bench.'").await;
    let send = async |connection: &mut Connection, body: &mut Vec<u8>| {
        let seq = system.sent.replace(system.sent.get() + 1);
        body.clear();
        write!(body, r#"{{"seq":{seq},"sent":{},"key":"k{}","text":"","accounts":{filler}}}"#, now_us(), seq % 100)
            .unwrap();
        let headers = [
            ("x-github-event", "event".into()),
            ("x-github-delivery", format!("d{seq}")),
            ("x-hub-signature-256", format!("sha256={}", hex::encode(mac(b"secret", &[body])))),
        ];
        connection.call(&head(&headers), body).await;
    };
    let what = format!("GitHub webhooks of {} KiB", filler.len() / 1024);
    compare(report, (&what, Goal::None), (&system, send), ("first row", FIRST_ROW)).await;
}

/// The 19 fields of a text message. A form has only texts, so its type has no schema that wants numbers.
async fn twilio(report: &Report) {
    let rule = "rules = [{ type = 'bench.sms', id_field = '/MessageSid', only_mapped = true, map = { seq = '/Seq', key = '/To', text = '/Body' } }]";
    let kind = "[[events]]\nname = 'bench.sms'\nscope = 'bench:read'\nfilters.key = {}";
    let system = with_source("twilio", "secret", &format!("{rule}\n{kind}")).await;
    system.subscribe_each("bench.sms", "/ok", 100, |index| json!({ "key": format!("k{index}") })).await;
    let url = format!("{}/ingest/in", system.process.url);
    let others = "AccountSid ApiVersion From FromCity FromCountry FromState FromZip NumMedia NumSegments SmsMessageSid SmsSid ToCity ToCountry ToState ToZip";
    let text = Shape { bytes: 228, ..FIRST_ROW }.text();
    let send = async |connection: &mut Connection, _: &mut Vec<u8>| {
        let seq = system.sent.replace(system.sent.get() + 1);
        let (seq, id, to) = (seq.to_string(), format!("SM{seq:032x}"), format!("k{}", seq % 100));
        let mut fields = vec![("Seq", &*seq), ("MessageSid", &id), ("To", &to), ("Body", &text)];
        fields.extend(others.split(' ').map(|name| (name, "SAN FRANCISCO")));
        let body = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(&fields).finish();
        connection
            .call(&head(&[("x-twilio-signature", twilio_signature("secret", &url, &fields))]), body.as_bytes())
            .await;
    };
    let plain = Shape { bytes: 228, has_ids: true, ..FIRST_ROW };
    compare(report, ("Twilio's forms", Goal::None), (&system, send), ("/ingest", plain)).await;
}

/// SendGrid's own fields and map, with those that the receiver needs as custom arguments.
async fn sendgrid(report: &Report) {
    const BATCH: u64 = 1000;
    let signer = SendGrid::new();
    let system = with_source("sendgrid", &signer.verification_key(), &format!("type = '{NAME}'")).await;
    let fields = r#""email":"someone@example.com","event":"delivered","ip":"192.0.2.1","tls":1,"category":["news"],"response":"250 OK","timestamp":1798761600,"sg_message_id":"LRzXl_NHStOGhQ4kofSm_A.filterdrecv-756b745b58-kmzbl-18-5F5FC76C-9.0""#;
    let send = async |connection: &mut Connection, body: &mut Vec<u8>| {
        let first = system.sent.replace(system.sent.get() + BATCH);
        body.clear();
        for seq in first..first + BATCH {
            body.push(if seq == first { b'[' } else { b',' });
            FIRST_ROW.payload(body, seq, "");
            body.pop();
            write!(body, r#","sg_event_id":"{:032x}",{fields}}}"#, rand::random::<u128>()).unwrap();
        }
        body.push(b']');
        connection.call(&head(&signer.headers(jiff::Timestamp::now().as_second(), body)), body).await;
    };
    let plain = Shape { bytes: 68 + 50 + fields.len(), form: Form::Array(BATCH), has_ids: true, ..FIRST_ROW };
    compare(report, ("SendGrid's batches of 1,000", Goal::AtLeast(0.5)), (&system, send), ("an array", plain)).await;
}
