//! The source `imap`, against a real Dovecot.

use std::os::unix::fs::PermissionsExt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::fetched::{looked, source_when, values};
use crate::support::dovecot::{Dovecot, PASSWORD};
use crate::support::*;

const RECEIVED: &str = "email_mailbox.message_received";
const BY_PASSWORD: &str = "secret_env = 'ROOKERY_PASSWORD'\nca_file = 'mail.pem'";

fn mail(subject: &str) -> String {
    format!(
        "From: a@example.com\nTo: me@example.com\nMessage-ID: <{subject}@example.com>\nSubject: {subject}\n\nText\n"
    )
}

/// A server with these mails, and a rig that has not been started.
fn prepare(settings: &str, old: &[&str], keys: impl Fn(&Dovecot) -> String) -> (Dovecot, Rig) {
    let certificate = signing::certificate();
    let server = Dovecot::start(&certificate, settings);
    old.iter().for_each(|subject| server.deliver(mail(subject)));
    let source = format!("[[sources]]\nname = 'in'\nkind = 'imap'\nmailbox_id = 'mbx_1'\n{}", keys(&server));
    let rig = Rig::prepare(&format!("{SHIPPED}{source}"), &[("PASSWORD", PASSWORD)]);
    std::fs::write(rig.process.path("mail.pem"), certificate.pem).unwrap();
    (server, rig)
}

fn over_tls(server: &Dovecot, keys: &str) -> String {
    format!("url = 'imaps://me@example.com@localhost:{}/INBOX'\n{keys}", server.tls_port)
}

/// It looks only when the server tells it to.
fn start(old: &[&str]) -> (Dovecot, Rig) {
    let (server, rig) = prepare("", old, |server| over_tls(server, &format!("{BY_PASSWORD}\nevery = '1h'")));
    (server, looked(rig.started(), "in"))
}

#[test]
#[ignore = "needs Dovecot"]
fn a_new_mail_wakes_an_agent_once_and_no_flag_changes() {
    let (server, mut rig) = start(&["old"]);
    rig.agent().subscribe(&subscription(
        RECEIVED,
        json!({ "mailbox_id": "mbx_1", "automatic": false }),
        &rig.hook.url("/a"),
    ));
    server.deliver(format!("Auto-Submitted: auto-replied\n{}", mail("away")));
    server.deliver(mail("first"));
    let data = rig.hook.wait("/a", 1)[0].json["data"].clone();
    assert_eq!([&data["subject"], &data["from"], &data["extracted_text"]], ["first", "a@example.com", "Text"]);

    rig.process.stop(Signal::KILL);
    (0..250).for_each(|number| server.deliver(mail(&number.to_string())));
    rig.start_again();
    server.deliver("Subject: twin\n\nOne");
    server.deliver("Subject: twin\n\nTwo");
    let subjects = values(&rig, "subject", 254);
    assert_eq!((subjects.len(), &subjects[..3]), (254, &["away", "first", "0"].map(String::from)[..]));
    let untouched = std::fs::read_dir(server.path("mail/new")).unwrap().count();
    assert_eq!(untouched, 255, "a mail whose flags change moves to cur");
}

#[test]
#[ignore = "needs Dovecot"]
fn a_mail_that_comes_while_a_backlog_is_read_needs_no_other_to_be_noticed() {
    let (server, mut rig) = start(&[]);
    rig.process.stop(Signal::TERM);
    (0..900).for_each(|number| server.deliver(mail(&number.to_string())));
    rig.start_again();
    values(&rig, "subject", 1);
    server.deliver(mail("late"));
    assert_eq!(values(&rig, "subject", 901)[900], "late");
}

#[test]
#[ignore = "needs Dovecot"]
fn neither_a_dropped_connection_nor_new_uids_lose_a_mail_or_repeat_one() {
    let (mut server, rig) = start(&["old1", "old2"]);
    server.deliver(mail("a"));
    values(&rig, "subject", 1);
    server.stop();
    server.deliver(mail("b"));
    assert!(source_when(&rig, "in", "health", "failing")["last_error"].as_str().unwrap().contains("refused"));
    server.resume();
    values(&rig, "subject", 2);

    server.stop();
    server.renumber(7);
    server.deliver(mail("c"));
    server.resume();
    values(&rig, "subject", 3);
    // A copy of a mail that was there before.
    server.deliver(mail("old1"));
    server.deliver(mail("d"));
    assert_eq!(values(&rig, "subject", 4), ["a", "b", "c", "d"]);

    server.stop();
    std::fs::read_dir(server.path("mail/new"))
        .unwrap()
        .for_each(|file| std::fs::remove_file(file.unwrap().path()).unwrap());
    server.renumber(8);
    (0..30).for_each(|number| server.deliver(mail(&format!("stranger{number}"))));
    server.resume();
    until("the warning", || rig.get("/api/refusals").to_string().contains("numbered anew").then_some(()));
    server.deliver(mail("e"));
    assert_eq!(values(&rig, "subject", 5), ["a", "b", "c", "d", "e"]);
}

#[test]
#[ignore = "needs Dovecot"]
fn a_huge_or_malformed_mail_is_not_loaded_whole_and_holds_up_no_other() {
    let (server, rig) = start(&[]);
    let file = |lines: usize| {
        format!(
            "--b\nContent-Type: application/zip\nContent-Transfer-Encoding: base64\n\n{}",
            format!("{}\n", "QUJD".repeat(19)).repeat(lines)
        )
    };
    let text = "--b\nContent-Type: text/html; charset=iso-8859-1\nContent-Transfer-Encoding: quoted-printable\n\n<p>Caf=E9</p>\n";
    let huge = format!(
        "Subject: huge\nContent-Type: multipart/mixed; boundary=b\n\n{}{text}{}--b--\n",
        file(1_000_000),
        file(10)
    );
    let nested: String =
        (0..3000).map(|depth| format!("Content-Type: multipart/mixed; boundary=b{depth}x\n\n--b{depth}x\n")).collect();
    let growth = rig.process.growth_during(|| {
        server.deliver(&huge);
        server.deliver(format!("Subject: deep\n{nested}\n{}", "x\n".repeat(600_000)));
        server.deliver(b"Subject: \xff\x00 =?bad?Q?=\nFrom: <\nContent-Type: multipart/mixed\n\n\xfe");
        let enclosed = BASE64_STANDARD.encode("Content-Type: message/rfc822\n\n".repeat(5000));
        server.deliver(format!("Content-Type: message/rfc822\nContent-Transfer-Encoding: base64\n\n{enclosed}\n"));
        server.deliver(mail("last"));
        assert_eq!(values(&rig, "subject", 5)[4], "last");
    });
    assert!(growth < huge.len() / 2, "{growth}");
    assert_eq!([&values(&rig, "extracted_text", 4)[0], &values(&rig, "attachment_count", 4)[0]], ["Café", "2"]);
}

#[test]
#[ignore = "needs Dovecot"]
fn a_mail_that_the_server_cannot_read_is_passed_over_with_a_warning() {
    let (server, mut rig) = start(&[]);
    rig.process.stop(Signal::TERM);
    ["before", "unreadable", "after"].into_iter().for_each(|subject| server.deliver(mail(subject)));
    std::fs::set_permissions(server.path("mail/new/1000000001.test"), PermissionsExt::from_mode(0o0)).unwrap();
    rig.start_again();
    assert_eq!(values(&rig, "subject", 2), ["before", "after"]);
    assert!(rig.get("/api/refusals").to_string().contains("UID 2 was passed over"));
}

#[test]
#[ignore = "needs Dovecot"]
fn a_server_without_idle_is_polled_and_a_token_comes_from_a_command() {
    let (server, rig) = prepare("imap_capability = IMAP4rev1", &[], |server| {
        let url = format!("url = 'imap://me%40example.com@127.0.0.1:{}'", server.plain_port);
        format!("{url}\nevery = '100ms'\ntoken_command = ['cat', 'token']")
    });
    let rig = rig.started();
    assert!(
        source_when(&rig, "in", "health", "failing")["last_error"]
            .as_str()
            .unwrap()
            .contains("token_command: it failed")
    );
    std::fs::write(rig.process.path("token"), format!("{PASSWORD}\n")).unwrap();
    source_when(&rig, "in", "health", "healthy");
    server.deliver(mail("polled"));
    assert_eq!(values(&rig, "subject", 1), ["polled"]);
    assert!(server.log().contains("method=XOAUTH2"));
}

#[test]
#[ignore = "needs Dovecot"]
fn trying_a_mailbox_out_shows_its_newest_mails_or_names_what_is_wrong() {
    let (_server, mut rig) = prepare("", &["1", "2", "3", "4", "5", "6"], |server| over_tls(server, BY_PASSWORD));
    let (code, said) = rig.process.run(&["sources", "test", "in"]);
    assert!(code == 0 && said.matches("eventId").count() == 5 && said.contains(r#""subject":"6""#), "{said}");
    assert!(!rig.process.path("data").exists());

    let config = std::fs::read_to_string(rig.process.path("config.toml")).unwrap();
    for (changed, password, complaint) in [
        (config.replace("ca_file = 'mail.pem'", ""), PASSWORD, "issuer is unknown"),
        (config.clone(), "wrong", "the login failed: the server says \"NO [AUTHENTICATIONFAILED]"),
        (config.replace("/INBOX", "/Entwürfe"), PASSWORD, "doesn't exist: Entwürfe"),
    ] {
        std::fs::write(rig.process.path("config.toml"), changed).unwrap();
        rig.process.set("PASSWORD", password);
        let (code, said) = rig.process.run(&["sources", "test", "in"]);
        assert!(code == 1 && said.contains(complaint), "{said}");
    }
}
