//! Clients' logos. The router fetches them through the address guard, so the browser asks no other site.

use std::time::{Duration, Instant};

use actix_web::HttpResponse;
use actix_web::http::header;
use actix_web::web::Bytes;
use askama::Template;
use quick_cache::sync::Cache;
use rookery_actors::model::url::CallbackUrl;

use super::{Outcome, Visit};
use crate::admin::subscriptions;

const LOGO_BYTES: usize = 256 * 1024;
const TIMEOUT: Duration = Duration::from_secs(4);
const KEPT: Duration = Duration::from_secs(600);

type Image = (&'static str, Bytes);

pub struct Logos(Cache<String, (Instant, Option<Image>)>);

impl Default for Logos {
    fn default() -> Self {
        Self(Cache::new(64))
    }
}

#[derive(Template)]
#[template(
    ext = "xml",
    source = r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32"><text x="16" y="21" text-anchor="middle" font-family="sans-serif" font-size="13" font-weight="700" fill="#767d8f">{{ self.0 }}</text></svg>"##
)]
struct Initials(String);

pub fn initials(name: &str) -> String {
    let letters: String =
        name.split(|c: char| !c.is_alphanumeric()).filter_map(|word| word.chars().next()).take(2).collect();
    if letters.is_empty() { "?".into() } else { letters.to_uppercase() }
}

/// Only what is a raster image by its own first bytes, since an SVG can hold scripts.
fn raster(bytes: Vec<u8>) -> Option<Image> {
    let kind = match &bytes[..] {
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        [0xff, 0xd8, 0xff, ..] => "image/jpeg",
        [b'G', b'I', b'F', b'8', ..] => "image/gif",
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => "image/webp",
        _ => return None,
    };
    Some((kind, bytes.into()))
}

pub(super) async fn logo(visit: &Visit<'_>, id: &str) -> Outcome {
    let (app, cache) = (visit.app, &crate::web::state::<super::State>(visit.request).logos.0);
    let client = subscriptions::find(app, visit.operator(), id).await?.client.clone().unwrap_or_default();
    let address = client.logo.unwrap_or_default();
    let fetch = async {
        let url = CallbackUrl::parse(&address, app.router.callbacks().dialer.allows_http()).ok()?;
        raster(app.router.callbacks().fetch(&url, TIMEOUT, LOGO_BYTES).await.ok()?)
    };
    cache.remove_if(&address, |(fetched, _)| fetched.elapsed() > KEPT);
    let Ok((_, image)) = cache
        .get_or_insert_async(&address, async { Ok::<_, std::convert::Infallible>((Instant::now(), fetch.await)) })
        .await;
    let (kind, bytes) = image
        .unwrap_or_else(|| ("image/svg+xml", Initials(initials(&client.name)).render().unwrap_or_default().into()));
    let headers = [
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'"),
        (header::CACHE_CONTROL, "private, max-age=600"),
    ];
    Ok(headers
        .into_iter()
        .fold(&mut HttpResponse::Ok(), |response, header| response.insert_header(header))
        .content_type(kind)
        .body(bytes))
}
