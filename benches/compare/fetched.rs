//! Sources that Rookery looks at.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use crate::dovecot::{Dovecot, PASSWORD};
use crate::load::{FIRST_ROW, Form, Shape, percentile};
use crate::report::{Goal, Report};
use crate::system::{Kind, NAME, System};
use crate::wire::Reader;

const SOURCES: usize = 1000;

pub async fn fetched(report: &Report) {
    mailbox(report).await;
    idle(report).await;
    list(report).await;
}

/// Waits until `count` sources have made a look that worked.
async fn looked(system: &System, count: usize) {
    loop {
        let all = system.admin("GET", "/api/sources?limit=1000", Value::Null).await["data"].take();
        if all.as_array().unwrap().iter().filter(|source| source["health"] == "healthy").count() == count {
            return;
        }
        sleep(Duration::from_millis(10)).await;
    }
}

fn mail_source(name: &str, server: &Dovecot) -> String {
    let url = format!("imaps://me@example.com@localhost:{}/INBOX", server.tls_port);
    format!(
        "[[sources]]\nname = '{name}'\nkind = 'imap'\nevent = 'bench.mail'\nworkspace = 'w0'\nurl = '{url}'\n\
         mailbox_id = 'mbx_1'\nsecret_env = 'ROOKERY_PASSWORD'\nca_file = {:?}\n",
        server.path("cert.pem")
    )
}

/// The receiver finds its `seq` in the text.
async fn mailbox(report: &Report) {
    const OLD: usize = 20_000;
    let server = Dovecot::start(&crate::signing::certificate(), "");
    let mail =
        |seq: usize| format!("Message-ID: <{seq}@example.com>\nSubject: Hello\n\nseq={seq} {}\n", FIRST_ROW.text());
    (1_000_000..1_000_000 + OLD).for_each(|seq| server.deliver(mail(seq)));
    let config = format!("[[events]]\nname = 'bench.mail'\nscope = 'bench:read'\n{}", mail_source("in", &server));
    let began = Instant::now();
    let mut system = System::with(Kind::Rookery, &config, &[("PASSWORD", PASSWORD)]).await;
    looked(&system, 1).await;
    let took = began.elapsed();
    system.stop(Signal::TERM).await;
    let bodies = loop {
        match server.log().split_once("body_count=") {
            Some((_, rest)) => break crate::wire::number(rest.as_bytes()),
            None => sleep(Duration::from_millis(10)).await,
        }
    };
    let detail = format!("by Dovecot's count; {took:.2?} from the router's start");
    report.figure("bodies fetched by a first look at 20,000 mails", bodies as f64, "", Goal::AtMost(0.0), detail);

    system.launch();
    system.subscribe_each("bench.mail", "/mail", 1, |_| json!({})).await;
    looked(&system, 1).await;
    let (tally, mut times) = (&system.receiver.tally, Vec::new());
    for seq in 0..11 {
        sleep(Duration::from_millis(700)).await;
        let began = Instant::now();
        server.deliver(mail(seq));
        while tally.delivered.get() <= seq as u64 {
            sleep(Duration::from_millis(1)).await;
        }
        times.push(began.elapsed().as_secs_f64() * 1000.0);
    }
    times.sort_by(f64::total_cmp);
    let detail = format!("the slowest of 11; the median is {:.0} ms", percentile(&times, 0.5));
    report.figure("from a mail to its callback", times[10], " ms", Goal::AtMost(1000.0), detail);

    let began = Instant::now();
    (11..2011).for_each(|seq| server.deliver(mail(seq)));
    tally.wait_for(2011).await;
    report.figure("a burst of 2,000 mails", 2000.0 / began.elapsed().as_secs_f64(), "/s", Goal::None, "");
}

/// Serves `list` at `/list`, and a feed of 50 entries anywhere else.
async fn serve(list: Rc<RefCell<Rc<String>>>) -> String {
    let listener = crate::receiver::listen();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    let entry = |index| {
        format!("<item><guid>{index}</guid><title>Entry</title><description>{}</description></item>", FIRST_ROW.text())
    };
    let feed =
        Rc::new(format!("<rss version='2.0'><channel>{}</channel></rss>", (0..50).map(entry).collect::<String>()));
    tokio::task::spawn_local(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (mut reader, list, feed) = (Reader::new(socket), list.clone(), feed.clone());
            tokio::task::spawn_local(async move {
                while let Some((head, _)) = reader.message().await {
                    let body = if reader.buffer[head].starts_with(b"GET /list") {
                        list.borrow().clone()
                    } else {
                        feed.clone()
                    };
                    let answer = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                    reader.io.write_all(answer.as_bytes()).await.ok()?;
                }
                Some(())
            });
        }
    });
    origin
}

fn rows(range: std::ops::Range<u64>, shape: Shape) -> Rc<String> {
    let (mut list, text) = (Vec::new(), shape.text());
    for seq in range.rev() {
        list.push(if list.is_empty() { b'[' } else { b',' });
        shape.payload(&mut list, seq, &text);
    }
    Rc::new(if list.is_empty() { "[]".into() } else { String::from_utf8(list).unwrap() + "]" })
}

fn list_source(name: &str, origin: &str, every: &str) -> String {
    format!(
        "[[sources]]\nname = '{name}'\nkind = 'http'\nevent = '{NAME}'\nworkspace = 'w0'\nurl = '{origin}/list'\n\
         items = ''\nid = '/seq'\nevery = '{every}'\n"
    )
}

/// A tenth are mailboxes in IDLE, and the rest are timers, feeds and lists of 50 items of 1 KiB in equal parts.
async fn idle(report: &Report) {
    let server = Dovecot::start(
        &crate::signing::certificate(),
        "mail_max_userip_connections = 1000\ndefault_process_limit = 400",
    );
    let origin = serve(Rc::new(rows(0..50, FIRST_ROW).into())).await;
    let source = |index: usize| match index % 10 {
        0 => mail_source(&format!("s{index}"), &server),
        1..4 => list_source(&format!("s{index}"), &origin, "5m"),
        4..7 => format!("[[sources]]\nname = 's{index}'\nkind = 'feed'\nevent = 'bench.mail'\nurl = '{origin}/feed'\n"),
        _ => format!("[[sources]]\nname = 's{index}'\nkind = 'timer'\nevent = 'bench.mail'\ncron = '0 9 1 1 *'\n"),
    };
    let mut figures = Vec::new();
    for count in [0, SOURCES] {
        let config = format!(
            "[[events]]\nname = 'bench.mail'\nscope = 'bench:read'\n{}",
            (0..count).map(source).collect::<String>()
        );
        let system = System::with(Kind::Rookery, &config, &[("PASSWORD", PASSWORD)]).await;
        looked(&system, count).await;
        sleep(Duration::from_secs(5)).await;
        let (cpu, span) = (system.cpu_seconds(), Duration::from_secs(30));
        sleep(span).await;
        figures.push(((system.cpu_seconds() - cpu) / span.as_secs_f64() * 100.0, system.mib("VmRSS")));
    }
    let [(base_cpu, base_memory), (cpu, memory)] = figures[..] else { unreachable!() };
    report.figure(
        "CPU with 1,000 idle sources",
        cpu,
        "% of a core",
        Goal::AtMost(2.0),
        format!("{base_cpu:.2}% with none"),
    );
    let detail = format!("{memory:.0} MiB, against {base_memory:.0} MiB with none");
    report.figure(
        "memory for each",
        (memory - base_memory) * 1024.0 / SOURCES as f64,
        " KiB",
        Goal::AtMost(100.0),
        detail,
    );
}

/// Lists of 10,000 new items, one after the other, so that the last ones meet a source that remembers all it can.
async fn list(report: &Report) {
    const ITEMS: u64 = 10_000;
    let list = Rc::new(RefCell::new(rows(0..0, FIRST_ROW)));
    let mut system = System::with(Kind::Rookery, &list_source("list", &serve(list.clone()).await, "10ms"), &[]).await;
    FIRST_ROW.subscribe(&mut system).await;
    looked(&system, 1).await;
    let mut spent = Duration::ZERO;
    for round in 0..15 {
        let next = rows(round * ITEMS..(round + 1) * ITEMS, FIRST_ROW);
        let began = Instant::now();
        // It is served once, so that the looks after it cost nothing.
        list.replace(next);
        while system.receiver.tally.delivered.get() <= round * ITEMS {
            sleep(Duration::from_millis(1)).await;
        }
        list.replace(rows(0..0, FIRST_ROW));
        system.receiver.tally.wait_for((round + 1) * ITEMS).await;
        spent += began.elapsed();
    }
    drop(system);
    let pushed =
        crate::report::speed(Kind::Rookery, Shape { form: Form::Array(1000), has_ids: true, ..FIRST_ROW }).await;
    let rate = (15 * ITEMS) as f64 / spent.as_secs_f64();
    report.figure(
        "lists of 10,000 new items",
        rate / pushed.per_second(),
        "× an array",
        Goal::None,
        format!("{rate:.0}/s; an array {pushed}"),
    );
}
