use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn the_first_start_needs_no_file_and_makes_private_keys() {
    let mut process = Process::new("", &[("ADMIN_KEY", ""), ("STORAGE__MIN_FREE", "1MiB")]);
    std::fs::remove_file(process.path("config.toml")).unwrap();
    process.start();
    for name in ["data/admin.key", "data/secret.key"] {
        assert_eq!(std::fs::metadata(process.path(name)).unwrap().permissions().mode() & 0o777, 0o600);
    }
    let key = std::fs::read_to_string(process.path("data/admin.key")).unwrap();
    assert_eq!(
        column(
            &http::call("GET", &format!("{}/api/catalog", process.url), key.trim(), &Value::Null).expect(200)["data"],
            "name"
        )
        .len(),
        5
    );
    assert_eq!(http::call("GET", &format!("{}/api/catalog", process.url), "", &Value::Null).status, 401);
}

#[test]
fn every_mistake_is_listed_with_its_line() {
    let config = r#"[server]
lisen = "x"
[storage]
retention = "1h"
min_free = "lots"
[leases]
min = "2h"
max = "1h"
[[events]]
name = "a"
scope = "s"
colour = "red"
[[events]]
name = "a"
scope = "s"
filters.x = { field = "x" }
payload_schema = "missing.json"
[[events]]
name = "b"
"#;
    let said = Process::new(config, &[]).try_start().unwrap_err();
    let expected = [
        "line 2: server.lisen: unknown key `lisen`",
        "line 4: storage.retention: 1h is shorter than callbacks.retry_delays",
        "line 5: storage.min_free: ",
        "line 7: leases.min: 2h is above leases.max (1h)",
        "line 12: events.0.colour: unknown key `colour`",
        "line 14: events.1.name: \"a\" is the name of an earlier",
        "line 16: events.1.filters: \"x\" is not a JSON pointer",
        "line 17: events.1.payload_schema: cannot read missing.json",
        "line 18: events.2: missing key `scope`",
    ];
    assert_eq!(said.lines().count(), expected.len() + 1, "{said}");
    assert!(
        said.lines()
            .skip(1)
            .zip(expected)
            .all(|(line, expected)| line.starts_with(&format!("  config.toml, {expected}"))),
        "{said}"
    );
}

#[test]
fn files_work_as_people_save_them_and_paths_are_relative_to_the_configuration() {
    let config = "\u{feff}\r\n[[events]]\r\n\r\nname = \"a\"  \r\nscope = \"s\"\r\npayload_schema = \"a.json\"\r\n\r\n";
    let mut rig = Rig::prepare("", &[("CALLBACKS__CA_FILE", "../ca.pem")]);
    std::fs::create_dir(rig.process.path("etc")).unwrap();
    std::fs::write(rig.process.path("etc/rookery.toml"), config).unwrap();
    std::fs::write(rig.process.path("etc/a.json"), "\u{feff}{\r\n\"required\": [\"x\"]\r\n}\r\n").unwrap();
    rig.process.wrapper = ["sh", "-c", r#"exec "$0" "$@" --config etc/rookery.toml"#].map(String::from).into();
    let rig = rig.started();
    assert_eq!(rig.emit("a", "", json!({ "x": 1 })), "accepted");
    rig.ingest(&[], r#"{"name": "a", "data": {}}"#).refused(422, "\"x\" is a required property");
    assert_eq!(rig.process.path("etc/data").is_dir(), std::env::var(ON_POSTGRES).is_err());
}

#[test]
fn a_schema_cannot_refer_to_the_network() {
    let hook = Hook::start("127.0.0.1:0", false);
    let config =
        format!("[[events]]\nname = 'a'\nscope = 's'\npayload_schema = {{ '$ref' = '{}' }}", hook.url("/schema.json"));
    assert!(Process::new(&config, &[]).try_start().unwrap_err().contains("line 4: events.0.payload_schema"));
    assert_eq!(hook.connections(), 0);
}

#[test]
fn the_demo_shows_a_signed_delivery() {
    let (code, said) = Process::new("not even TOML", &[("STORAGE__DIR", "untouched")]).run(&["demo"]);
    assert_eq!((code, said.matches("webhook-signature: v1,").count()), (0, 2), "{said}");
    assert!(said.contains(r#""type":"verification""#) && said.contains(r#""order":"A-1042""#), "{said}");
}
