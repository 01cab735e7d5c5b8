//! Digests and text filters.

use std::time::Duration;

use serde_json::json;

use crate::load::{FIRST_ROW, Shape};
use crate::report::{Goal, Report, duration, warm_speed};
use crate::system::{Kind, NAME, System};
use crate::turns::shapes_in_turns;

const DIGEST: &str = "bench.digest";

async fn with_digest(times: &str) -> System {
    let kind = format!("[[events]]\nname = '{DIGEST}'\nscope = 'bench:read'\nfrom = '{NAME}'");
    System::with(Kind::Rookery, &format!("{kind}\ndigest = {{ by = ['key'], {times} }}"), &[]).await
}

pub async fn wakes(report: &Report) {
    let by_key = |index| json!({ "key": format!("k{index}") });
    // The load holds back at 4,000 undelivered events, so the groups have to close well before that.
    let (system, plain) =
        (with_digest("quiet = '20ms', longest = '50ms'").await, System::subscribed(Kind::Rookery, FIRST_ROW).await);
    system.subscribe_each(DIGEST, "/digest", 100, by_key).await;
    let speeds = shapes_in_turns(duration(), (&system, FIRST_ROW), (&plain, FIRST_ROW)).await;
    report.ratio("events delivered within digests", speeds, "first row", Goal::AtLeast(0.6));
    drop((system, plain));

    let mut memory = Vec::new();
    for system in [with_digest("quiet = '1h', longest = '1h'").await, System::start(Kind::Rookery).await] {
        Shape { subscriptions: 100_000, ..FIRST_ROW }.fill(&system, 100_000).await;
        tokio::time::sleep(Duration::from_secs(3)).await;
        memory.push(system.mib("VmRSS"));
    }
    let detail = format!("{:.0} MiB, against {:.0} MiB with the same events and no digest", memory[0], memory[1]);
    report.figure("memory for 100,000 open groups", memory[0] - memory[1], " MiB", Goal::AtMost(100.0), detail);

    let mut system = System::start(Kind::Rookery).await;
    let config = std::fs::read_to_string(system.process.path("config.toml")).unwrap();
    let config =
        config.replace("filters.key =", "filters.mentions = { field = '/text', op = 'contains' }\nfilters.key =");
    std::fs::write(system.process.path("config.toml"), config).unwrap();
    system.stop(rustix::process::Signal::TERM).await;
    system.launch();
    // One matches every event. The others begin with a word that the text has often.
    let words = ["quick", "brown", "fox", "jumps", "over", "the", "lazy"];
    let mention = |index: usize| match index {
        0 => json!({ "mentions": "Lazy Dog" }),
        _ => json!({ "mentions": format!("{} {}s {index}", words[index % 7], words[index / 7 % 7]) }),
    };
    system.subscribe_each(NAME, "/ok", 1000, mention).await;
    let speed = warm_speed(&system, FIRST_ROW).await;
    report.figure("events past 1,000 `contains` subscriptions", speed.per_second(), "/s", Goal::AtLeast(5000.0), speed);
}
