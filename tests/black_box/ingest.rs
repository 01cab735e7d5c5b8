use std::io::Write;

use crate::support::*;

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn note(id: impl Into<Value>) -> Value {
    json!({ "name": NOTE, "eventId": id.into(), "data": {} })
}

#[test]
fn every_form_gives_the_same_events() {
    let rig = Rig::new(&[]);
    rig.agent().subscribe(&rig.notes("/a"));
    let (a, b) = (
        r#"{"name":"note.added","eventId":"ID-a","data":{"t":"é"}}"#,
        r#"{"type":"note.added","id":"ID-b","data":{"t":"é"},"x":1}"#,
    );
    let (array, lines) = (format!("[{a}, {b}]"), format!("{a}\n{b}"));
    let plain: fn(&str) -> Vec<u8> = |text| text.into();
    let utf16: fn(&str) -> Vec<u8> =
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms = [
        (&array, ("content-type", "application/json"), plain),
        (&array, ("content-type", "application/json; charset=utf-8"), plain),
        (&array, ("content-type", "application/x-www-form-urlencoded"), plain),
        (&format!("\u{feff}{array}\r\n"), ("content-type", "text/plain"), plain),
        (&lines, ("content-type", "application/x-ndjson"), plain),
        (&format!("\u{feff}\r\n{a}\r\n\r\n  \r\n{b}\r\n\r\n"), ("content-type", "application/x-ndjson"), plain),
        (&lines, ("content-type", "application/x-ndjson"), utf16),
        (&lines, ("content-encoding", "gzip"), |text| gzip(text.as_bytes())),
    ];
    for (index, (text, header, encode)) in forms.iter().enumerate() {
        let expected = ["a", "b"].map(|end| json!({ "eventId": format!("{index}-{end}"), "status": "accepted" }));
        assert_eq!(
            rig.ingest(&[*header], encode(&text.replace("ID", &index.to_string()))).expect(202),
            json!({ "events": expected })
        );
    }
    assert!(rig.hook.wait("/a", 2 * forms.len()).iter().all(|post| post.text.contains(r#""data":{"t":"é"}"#)));
    assert_eq!(rig.ingest(&[], "[]").expect(202), json!({ "events": [] }));
}

#[test]
fn ids_are_kept_mapped_or_made() {
    let rig = Rig::new(&[]);
    rig.agent().subscribe(&rig.notes("/a"));
    let given = [
        json!("Ok_-9"),
        json!(42),
        json!("a.b"),
        json!("a\r\nx-evil: 1"),
        json!("🦉"),
        json!("x".repeat(129)),
        json!(""),
        Value::Null,
    ];
    let send = || rig.ingest(&[], json!(given.clone().map(note)).to_string()).expect(202)["events"].take();
    let (first, second) = (send(), send());
    let ids = column(&first, "eventId");
    assert!(
        ids[..2] == ["Ok_-9", "42"]
            && ids[2..].iter().all(|id| id.starts_with("evt_") && id[4..].chars().all(|c| c.is_ascii_hexdigit())),
        "{ids:?}"
    );
    assert_eq!(column(&second, "eventId")[..6], ids[..6]);
    assert_eq!(column(&second, "status"), [&["duplicate"; 6][..], &["accepted"; 2]].concat());
    assert_eq!(rig.emit(NOTE, &ids[7], json!({})), "duplicate");
    assert!(
        rig.hook
            .wait("/a", 10)
            .iter()
            .all(|post| post.headers["webhook-id"] == post.id() && !post.headers.contains_key("x-evil"))
    );
}

#[test]
fn one_id_is_one_event_in_each_workspace_and_type() {
    let mut rig = Rig::new(&[]);
    rig.source = rig.source_key("*");
    let send = |rig: &Rig, events: &[(&str, &str, &str)]| {
        let events: Vec<_> = events
            .iter()
            .map(|(workspace, name, id)| json!({ "workspace": workspace, "name": name, "id": id, "data": {} }))
            .collect();
        column(&rig.ingest(&[], json!(events).to_string()).expect(202)["events"], "status")
    };
    let events = [("a", NOTE, "1"), ("a", NOTE, "1"), ("b", NOTE, "1"), ("a", "sms.received", "1")];
    assert_eq!(send(&rig, &events), ["accepted", "duplicate", "accepted", "accepted"]);
    let raced: Vec<_> = std::thread::scope(|scope| {
        [(); 16].map(|()| scope.spawn(|| send(&rig, &[("a", NOTE, "2")]))).map(|thread| thread.join().unwrap())
    })
    .concat();
    assert_eq!(raced.iter().filter(|status| *status == "accepted").count(), 1);
    rig.restart(Signal::KILL);
    assert_eq!(send(&rig, &events), ["duplicate"; 4]);
    rig.ingest(&[], note("x").to_string()).refused(422, "`workspace`");
}

#[test]
fn a_request_is_taken_whole_or_not_at_all() {
    let rig = Rig::new(&[]);
    let cases = [
        (r#"{"name":"note.added","data":{"#, 400, "not JSON"),
        ("7", 400, "an event"),
        (r#"{"name":"note.added","data":{"s":"\ud800"}}"#, 400, "index 1"),
        (r#"{"name":"note.added","data":{},"workspace":"other"}"#, 403, "\"other\""),
        (r#"{"name":"nope","data":{}}"#, 422, "\"nope\" is not in the catalog"),
        (r#"{"data":{}}"#, 422, "`name`"),
        (r#"{"name":"note.added"}"#, 422, "`data`"),
        (r#"{"name":"note.added","data":[]}"#, 422, "object"),
        (r#"{"name":"note.added","data":{},"id":1.5}"#, 422, "string or an integer"),
        (r#"{"name":"note.added","data":{},"timestamp":"2027-01-02 03:04"}"#, 422, "RFC 3339"),
    ];
    for (bad, status, words) in cases {
        rig.ingest(&[], format!("[{}, {bad}]", note("good"))).refused(status, words);
        rig.ingest(&[], format!("{}\n{bad}\n", note("good"))).refused(status, words);
    }
    let problem = rig
        .ingest(
            &[],
            json!([note("good"), { "name": "whatsapp.received", "data": { "text": { "body": 1 } } }]).to_string(),
        )
        .refused(422, "/text/body");
    assert_eq!((&problem["index"], &problem["pointer"]), (&json!(1), &json!("/text/body")));
    rig.ingest(&[], "").refused(400, "empty");
    rig.ingest(&[], b"{\"name\":\"\xff\"}").refused(400, "UTF-8");
    rig.ingest(&[("content-encoding", "gzip")], "{}").refused(400, "gzip");
    rig.ingest(&[("content-encoding", "br")], "{}").refused(415, "gzip");
    assert_eq!(rig.get("/debug/actors")["registry"]["head"], 0);
}
