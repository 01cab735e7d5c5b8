//! Upstreams that are programs. A real one is in `tests/interop`.

use crate::support::*;
use crate::upstream::{LEGACY, tool};

#[test]
fn a_command_that_keeps_failing_is_rested_and_its_words_are_logged() {
    let command = r#"command = ["sh", "-c", "echo >> starts; echo 'no token' >&2; exit 3"]"#;
    let rig = Rig::with_config(&format!("{NOTE_TYPE}[[mcp.endpoints]]\n{command}"), &[]);
    let agent = rig.agent();
    assert!(!rig.process.path("starts").exists());
    for _ in 0..30 {
        assert_eq!(agent.fails("tools/call", &tool("any"), -32603)["data"]["reason"], "upstream_unavailable");
    }
    assert!((2..10).contains(&std::fs::read(rig.process.path("starts")).unwrap().len()));
    until("the log", || {
        Some(rig.process.log()).filter(|log| log.contains("no token") && log.contains("exit status: 3"))
    });
    agent.subscribe(&rig.notes("/a"));
}

/// A stdio server that answers only `initialize` and notes the rest. It exits on the word `die`, and leaves a helper.
const QUIET_SERVER: &str = r#"[[mcp.endpoints]]
upstream_timeout = "2s"
command = ["sh", "-c", '''
read line; echo '{"jsonrpc":"2.0","id":0,"result":{"protocolVersion":"2025-11-25","capabilities":{}}}'
sleep 120 &
while read -r line; do echo "$line" >> seen; case $line in *'"die"'*) exit;; esac; done
kill $!
''']"#;

#[test]
fn a_command_gets_cancellations_and_its_exit_is_noticed_though_a_helper_has_its_pipes() {
    let rig = Rig::with_config(&format!("{NOTE_TYPE}{QUIET_SERVER}"), &[]);
    let agent = rig.agent().on(LEGACY);
    let seen = |method: &str| -> Vec<Value> {
        let lines = std::fs::read_to_string(rig.process.path("seen")).unwrap_or_default();
        let messages = lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        messages.filter(|message| message["method"] == method).collect()
    };
    let open = || agent.send("initialize", &json!({}), &[]).header("mcp-session-id").to_owned();
    let (own, other) = (open(), open());
    let cancel = |session: &str| {
        let headers = [("authorization", &*format!("Bearer {}", agent.key)), ("mcp-session-id", session)];
        let message = json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": 7 } });
        assert_eq!(http::send("POST", &agent.url, &headers, message.to_string()).status, 202);
    };
    let call = std::thread::scope(|threads| {
        threads.spawn(|| agent.send("tools/call", &json!({ "name": "slow", "task": {} }), &[("mcp-session-id", &own)]));
        let call = until("the call", || seen("tools/call").pop());
        [&other, &own].into_iter().for_each(|session| cancel(session));
        call
    });
    let cancelled = until("both", || Some(seen("notifications/cancelled")).filter(|seen| seen.len() == 2));
    assert_eq!([0, 1].map(|index| cancelled[index]["params"]["requestId"] == call["id"]), [false, true]);
    assert_eq!(call["params"], tool("slow"));

    assert!(agent.fails("tools/list", &Value::Null, -32603).to_string().contains("upstream_timeout"));
    assert_eq!(seen("tools/list")[0].get("params"), None);
    assert!(agent.fails("tools/call", &tool("die"), -32603).to_string().contains("ended before it answered"));
}

#[test]
fn a_command_that_cannot_work_is_named_at_the_start() {
    let cases = [
        ("command = []", "give the program"),
        ("command = ['no-such-program --flag']", "each argument as a string of its own"),
        ("command = ['sh']\nupstream = 'http://127.0.0.1:1/'", "either"),
        ("command = ['sh']\nenv = ['A=b']", "only the names"),
        ("command = ['sh']\nworkspace = '*'", "cannot tell workspaces apart"),
    ];
    for (keys, words) in cases {
        let said = Process::new(&format!("[[mcp.endpoints]]\n{keys}"), &[]).try_start().unwrap_err();
        assert!(said.contains(words), "{said}");
    }
}
