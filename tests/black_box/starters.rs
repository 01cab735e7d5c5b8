//! `rookery add`, drafts of types, and what `check` says of a source.

use crate::dashboard::{page, sign_in};
use crate::sources::{github, post};
use crate::support::*;

fn config(process: &Process) -> String {
    std::fs::read_to_string(process.path("config.toml")).unwrap()
}

#[test]
fn all_starters_fit_into_one_file_and_none_is_added_twice() {
    let starters = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/sources")).unwrap();
    let kinds: Vec<_> = starters.map(|file| file.unwrap().file_name().to_str().unwrap().replace(".toml", "")).collect();
    let presets: toml::Table = include_str!("../../src/config/source/providers.toml").parse().unwrap();
    assert!(presets.keys().all(|preset| kinds.contains(preset)), "{kinds:?}");
    let add: Vec<_> = ["add"].into_iter().chain(kinds.iter().map(String::as_str)).chain(["github"]).collect();

    let own = "# Mine\r\n[server] # too\r\nlisten = '127.0.0.1:1'\r\n# the end";
    for before in [SHIPPED, own, "", "events = [ # mine\n  { name = 'a', scope = 's' },\n]\nsources = []\n"] {
        let process = Process::new(before, &[]);
        let (code, said) = process.run(&add);
        let after = config(&process);
        assert!(code == 0 && said.contains("export GITLAB_WEBHOOK_TOKEN="), "{said}");
        assert!(after.starts_with(before) || before.starts_with("events") && after.contains("# mine"));
        assert_eq!(after.contains("\r\n"), after.matches('\n').count() == after.matches("\r\n").count());
        let said = process.run(&add).1;
        assert!(said.contains("is unchanged") && config(&process) == after, "{said}");
        assert!(process.run(&["check"]).1.contains(&format!("Sources: {}.", kinds.len() + 1)));
    }
}

#[test]
fn add_follows_a_source_that_is_there_and_leaves_a_file_that_it_cannot_extend() {
    let process =
        Process::new("[[sources]]\nname = 'jira'\nkind = 'github'\nsecret_env = 'MINE'\nprefix = 'gh.'\n", &[]);
    let said = process.run(&["add", "github"]).1;
    assert!(
        ["/ingest/jira", "export MINE=", "gh.push", "gh.comment_burst"].iter().all(|words| said.contains(words)),
        "{said}"
    );
    let before = config(&process);
    let (code, said) = process.run(&["add", "gitlab", "jira"]);
    assert!(code == 1 && said.contains("another kind is named \"jira\"") && config(&process) == before, "{said}");

    let broken = Process::new("[server]\nlisen = 1", &[]);
    let (code, said) = broken.run(&["add", "github"]);
    assert!(code == 1 && said.contains("line 2") && config(&broken) == "[server]\nlisen = 1", "{said}");
    assert!(broken.run(&["add", "gitlub"]).1.contains("gitlab"));
}

#[test]
fn a_type_that_is_there_stays_and_one_that_is_only_built_in_gives_way() {
    let process = Process::new("[[events]]\nname = 'github.issue_comment.created'\nscope = 's'\n", &[]);
    let (code, said) = process.run(&["add", "github", "slack"]);
    let told = ["could also have: actor = \"/sender/login\"", "Left out       github.member_comment", "slack.message"];
    assert!(code == 0 && told.iter().all(|words| said.contains(words)), "{said}");

    std::fs::remove_file(process.path("config.toml")).unwrap();
    assert!(process.run(&["add", "meta"]).1.contains("New types      whatsapp.received"));
    assert!(process.run(&["check"]).1.contains("Event types: 6."));
}

#[test]
fn an_ignored_event_gives_a_block_that_takes_the_next() {
    let source = "[[sources]]\nname = 'hub'\nkind = 'github'\nsecret_env = 'ROOKERY_KEY'";
    let rig = Rig::with_config(source, &[("KEY", "k")]);
    let body = json!({ "sender": { "login": "ada" }, "page": { "title": "Secret plan", "<i>\u{1b}\"_state": "x" } })
        .to_string();
    assert!(rig.process.run(&["events", "draft"]).1.contains("no event of an unknown type"));
    post(&rig, "hub", &github("forged", "evil", &body)).expect(401);
    ["wiki", "star"].into_iter().for_each(|kind| drop(post(&rig, "hub", &github("k", kind, &body)).expect(200)));
    assert_eq!(rig.process.run(&["events", "draft"]).1.matches("[[events]]").count(), 2);

    let (code, block) = rig.process.run(&["events", "draft", "wiki"]);
    assert!(code == 0 && !block.contains("Secret") && !block.contains('\u{1b}'), "{block}");
    let shown = page(&rig, &sign_in(&rig, ADMIN_KEY).cookie(), "/refusals").text;
    assert!(shown.contains("filters.title = {") && !shown.contains("<i>"), "{shown}");

    std::fs::write(rig.process.path("config.toml"), format!("{source}{block}")).unwrap();
    assert_eq!(rig.process.run(&["reload"]).0, 0);
    let agent = rig.login(json!({ "scopes": ["hub:read", "webhooks:write"] }));
    agent.subscribe(&subscription("wiki", json!({ "title": "plan", "i_state": "x" }), &rig.hook.url("/a")));
    post(&rig, "hub", &github("k", "wiki", &body)).expect(200);
    rig.hook.wait("/a", 1);
    assert_eq!(rig.process.run(&["events", "draft", "wiki"]).0, 1);
}

#[test]
fn check_names_each_key_of_a_source_that_could_not_work() {
    for (keys, complaint) in [
        ("signed = '{body}{nonsense}'", "line 7: sources.0.signed: {nonsense} is none of"),
        ("signed = '{url}'", "line 7: sources.0.signed: the signed text must hold {body}"),
        ("data_field = '/rows/*'", "line 7: sources.0.data_field: \"/rows/*\" must name one value"),
        ("id_field = 'id'", "line 7: sources.0.id_field: \"id\" is not a JSON pointer"),
        ("id_field = '../id'", "line 7: sources.0.id_field: `..` leads out"),
        ("id_header = 'X Id'", "line 7: sources.0.id_header: \"X Id\" is no header's name"),
        ("map.a = '{/b'", "line 7: sources.0.map.a: a { is not closed"),
        ("type_feld = '/t'", "line 7: sources.0.type_feld: unknown key"),
        ("rules = [{ when.x = 1 }]", "line 7: sources.0.rules.0.when: \"x\" is not a JSON pointer"),
        ("data_field = '{/data}'", "line 7: sources.0.data_field: give a JSON pointer"),
        ("workspace_field = '../w'", "line 7: sources.0.workspace_field: `..` leads out"),
        ("when.'/a' = []", "line 7: sources.0.when: give \"/a\" a value"),
        ("answer.status = 500", "line 7: sources.0.answer: give a status from 200"),
        ("algorithm = 'ed25519'", "sources.0.key: say how the public key is written"),
        ("verify_token_env = 'T'", "line 7: sources.0.verify_token_env: a handshake"),
    ] {
        let source = "[[sources]]\nname = 'a'\nkind = 'hmac'\nsecret_env = 'K'\nheader = 'S'\ntype_field = '/type'";
        let (code, said) = Process::new(&format!("{source}\n{keys}"), &[]).run(&["check"]);
        assert!(code == 1 && said.contains("1 mistake") && said.contains(complaint), "{said}");
    }
    let source = "[[sources]]\nname = 'a'\nkind = 'sendgrid'\nsecret_env = 'ROOKERY_KEY'";
    assert!(Process::new(source, &[("KEY", "AAAA")]).try_start().unwrap_err().contains("public P-256 key"));
}
