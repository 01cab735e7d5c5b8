//! `rookery demo`: the real server and a real HTTPS receiver in one process.

use std::path::Path;
use std::time::Duration;

use actix_web::web::{self, Bytes};
use actix_web::{HttpRequest, HttpResponse, HttpServer};
use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rookery_actors::model::secret::SigningSecret;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::serve::Signals;
use crate::agent::Client;
use crate::config::Origin;
use crate::web::header;
use crate::{config, secrets, server, tls};

/// The configuration and the sample events.
const SCENE: &str = include_str!("../../examples/demo/config.toml");
const SAMPLES: &str = include_str!("../../examples/demo/events.ndjson");
/// More subscribers for `--keep`: client, type, filters, and the callback's path.
const CAST: &str = include_str!("../../examples/demo/subscribers.json");
const HEADERS: [&str; 4] = ["webhook-id", "webhook-timestamp", "webhook-signature", "x-mcp-subscription-id"];

/// A POST as the receiver saw it.
struct Received {
    text: String,
    is_signed: bool,
}

pub async fn demo(keep: bool) -> Result<()> {
    super::serve::start_logging("warn");
    let signals = keep.then(Signals::listen).transpose()?;
    let folder = tempfile::tempdir()?;
    let secret = format!("whsec_{}", BASE64_STANDARD.encode(rand::random::<[u8; 32]>()));
    let (callback, mut received) = start_receiver(folder.path(), &secret)?;
    let (file, admin_key) = (folder.path().join(config::DEFAULT_FILE), format!("rk_admin_{}", secrets::random_token()));
    std::fs::write(&file, SCENE)?;
    let origin = Origin { file: Some(file), public_url: None, ignores_environment: true };
    let running = server::start(config::load(&origin)?, origin, Some(admin_key.clone())).await?;
    let url = &running.local_url;
    println!("1. Rookery listens on {url}, and a receiver on {callback}.");

    let kind = running.app.router.catalog().types().first().context("the demo has no event type")?.clone();
    let admin = Client::new(url, &admin_key, Vec::new())?;
    let with_key = |made: Value| admin.with_key(made["key"].as_str().unwrap_or_default());
    let scopes = crate::auth::scopes(&running.app);
    let agent = with_key(admin.post("/api/logins", &json!({ "name": "demo agent", "scopes": scopes })).await?);
    let source = with_key(admin.post("/api/source-keys", &json!({ "name": "demo source" })).await?);
    println!("\n2. The operator made a login for an agent, and a key for a source.");

    let event: Value = serde_json::from_str(SAMPLES.lines().next().unwrap_or_default())?;
    let arguments: serde_json::Map<_, _> = kind
        .filters()
        .iter()
        .take(1)
        .filter_map(|filter| Some((filter.name.clone(), event["data"].pointer(&filter.field.pointer)?.clone())))
        .collect();
    println!("\n3. The agent calls events/subscribe for {} with {}.", kind.name, json!(arguments));
    let subscribe = async |client: &str, name: &str, arguments: &Value, path: &str| {
        let (delivery, meta) = (
            json!({ "mode": "webhook", "url": format!("{callback}{path}"), "secret": secret }),
            json!({ "io.modelcontextprotocol/clientInfo": { "name": client } }),
        );
        let params = json!({ "name": name, "arguments": arguments, "delivery": delivery, "_meta": meta });
        let answer = agent
            .post("/mcp", &json!({ "jsonrpc": "2.0", "id": 1, "method": "events/subscribe", "params": params }))
            .await?;
        ensure!(answer["result"].is_object(), "the subscription failed: {}", answer["error"]);
        Ok(answer)
    };
    let answer = subscribe("Demo Agent", &kind.name, &arguments.into(), "/hooks").await?;
    println!("\n4. Rookery challenged the callback, which echoed the challenge:\n{}", next(&mut received).await?);
    println!("\n5. The agent got its subscription:\n     {}", answer["result"]);
    println!(
        "\n6. The source posts an event to /ingest, and is answered once that is on disk:\n     {}",
        source.post("/ingest", &event).await?
    );
    println!("\n7. Rookery delivered it:\n{}", next(&mut received).await?);
    println!("\nThe receiver checked both signatures.");
    let Some(signals) = signals else {
        println!("Run `rookery` to start a router of your own, or `rookery demo --keep` to explore the dashboard.");
        drop((admin, agent, source));
        return running.stop().await;
    };

    for (client, name, arguments, path) in serde_json::from_str::<Vec<(String, String, Value, String)>>(CAST)? {
        subscribe(&client, &name, &arguments, &path).await?;
    }
    actix_web::rt::spawn(send_traffic(source));
    println!(
        "\nSample traffic is flowing, some of it failing. Ctrl-C ends the demo.\n  Admin key  {admin_key}\n  Dashboard  {url}/dashboard"
    );
    signals.obey(running).await
}

/// Posts the sample events in gentle waves. The last of them is one that the router refuses.
async fn send_traffic(source: Client) {
    for (sample, count) in SAMPLES.lines().cycle().zip(0u32..) {
        let _ = source.text(awc::http::Method::POST, "/ingest", sample).await;
        tokio::time::sleep(Duration::from_secs_f64(0.25 + 0.15 * (f64::from(count) / 9.0).sin())).await;
    }
}

async fn next(received: &mut mpsc::Receiver<Received>) -> Result<String> {
    let post = tokio::time::timeout(Duration::from_secs(20), received.recv())
        .await
        .ok()
        .flatten()
        .context("nothing reached the receiver")?;
    ensure!(post.is_signed, "a signature was wrong:\n{}", post.text);
    Ok(post.text)
}

/// Starts an HTTPS callback whose certificate is written to `folder`, and returns its origin.
fn start_receiver(folder: &Path, secret: &str) -> Result<(String, mpsc::Receiver<Received>)> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let (cert, key) = (folder.join("receiver.pem"), folder.join("receiver.key"));
    std::fs::write(&cert, made.cert.pem())?;
    crate::files::write_private(&key, &made.signing_key.serialize_pem())?;

    let ((sender, received), secret) =
        (mpsc::channel(16), SigningSecret::parse(secret).context("the secret is malformed")?);
    let receive = move |request: HttpRequest, body: Bytes| {
        let [id, timestamp, signature, _] = HEADERS.map(|name| header(&request, name).unwrap_or_default());
        let mut expected = String::new();
        secret.sign(id, timestamp, &[&body], &mut expected);
        let headers: String = HEADERS
            .iter()
            .map(|name| format!("     {name}: {}\n", header(&request, name).unwrap_or_default()))
            .collect();
        let _ = sender.try_send(Received {
            text: format!("     POST {}\n{headers}     {}", request.path(), String::from_utf8_lossy(&body)),
            is_signed: signature == expected,
        });
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let fails = body["challenge"].is_null()
            && (request.path() == "/down" || (request.path() == "/flaky" && rand::random_ratio(1, 4)));
        let mut response = match (signature == expected, fails) {
            (false, _) => HttpResponse::Unauthorized(),
            (_, true) => HttpResponse::ServiceUnavailable(),
            _ => HttpResponse::Ok(),
        };
        std::future::ready(response.json(json!({ "challenge": body["challenge"] })))
    };
    let server = HttpServer::new(move || actix_web::App::new().default_service(web::to(receive.clone())))
        .workers(1)
        .disable_signals();
    let server = server.bind_rustls_0_23("127.0.0.1:0", tls::listener(&cert, &key)?)?;
    let origin = format!("https://{}", server.addrs()[0]);
    actix_web::rt::spawn(server.run());
    Ok((origin, received))
}
