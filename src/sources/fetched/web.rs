//! GET for feeds and lists: conditional, bounded, and with the secret only for the configured origin.

use std::io::Read;

use actix_web::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use actix_web::http::{Method, StatusCode};
use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::TryStreamExt;
use rookery_actors::callback::HttpClient;
use rookery_actors::model::failure::retry_after;
use rookery_actors::model::time::Moment;
use rookery_actors::model::url::CallbackUrl;
use url::Url;

use super::{ANSWER_BYTES, RetryAfter, Source};
use crate::config::source::Address;

const REDIRECTS: usize = 5;

pub struct Site<'a> {
    source: &'a Source,
    address: &'a Address,
    /// The headers that ask for the first page only if it has changed.
    conditions: Vec<(HeaderName, HeaderValue)>,
}

pub struct Page {
    /// After any redirects.
    pub url: CallbackUrl,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    pub has_no_content: bool,
}

impl Page {
    pub fn next(&self) -> Option<&str> {
        self.headers.get_all(header::LINK).find_map(|links| next_link(links.to_str().ok()?))
    }
}

/// The requests of one look, which share a connection.
pub struct Visit<'a> {
    site: &'a Site<'a>,
    accept: &'static str,
    client: HttpClient,
}

impl<'a> Site<'a> {
    pub fn new(source: &'a Source, address: &'a Address) -> Self {
        Self { source, address, conditions: Vec::new() }
    }

    pub fn visit(&self, accept: &'static str) -> Visit<'_> {
        Visit { site: self, accept, client: self.source.dialer.unguarded().client(&self.address.url) }
    }

    /// Takes the headers of the first page, once the whole look has worked.
    pub fn has_read(&mut self, headers: &HeaderMap) {
        let pairs = [(header::ETAG, header::IF_NONE_MATCH), (header::LAST_MODIFIED, header::IF_MODIFIED_SINCE)];
        // A copy, since a header's value would keep the whole buffer of its answer.
        let copy = |name| HeaderValue::from_bytes(headers.get(name)?.as_bytes()).ok();
        self.conditions = pairs.into_iter().filter_map(|(told, asked)| Some((asked, copy(told)?))).collect();
    }

    /// The configured headers, with the secret where they name it and else as a bearer token.
    fn own_headers(&self) -> Vec<(HeaderName, String)> {
        let (secret, mut headers) = (self.source.secret.as_deref(), self.address.headers.clone());
        if secret.is_some() && !headers.iter().any(|(_, value)| value.contains("{secret}")) {
            headers.push((header::AUTHORIZATION, "Bearer {secret}".into()));
        }
        headers.into_iter().map(|(name, value)| (name, value.replace("{secret}", secret.unwrap_or_default()))).collect()
    }
}

impl Visit<'_> {
    /// `None` if it has not changed.
    pub async fn first(&self) -> Result<Option<Page>> {
        self.get(self.site.address.url.clone(), &self.site.conditions).await
    }

    /// The page that `page` names as its next.
    pub async fn after(&self, page: &Page) -> Result<Page> {
        let url = resolve(&page.url, page.next().context("there is no next page")?)?;
        self.get(url, &[]).await?.context("the next page has no content")
    }

    async fn get(&self, url: CallbackUrl, conditions: &[(HeaderName, HeaderValue)]) -> Result<Option<Page>> {
        let (origin, limit) = (url.origin().to_owned(), self.site.source.config.timeout);
        let late = |_| Err(anyhow!("no whole answer came within {}; see `timeout`", humantime::format_duration(limit)));
        // Only the origin is named, since a query can hold a secret.
        tokio::time::timeout(limit, self.follow(url, conditions)).await.unwrap_or_else(late).context(origin)
    }

    async fn follow(&self, mut url: CallbackUrl, conditions: &[(HeaderName, HeaderValue)]) -> Result<Option<Page>> {
        for _ in 0..=REDIRECTS {
            let is_own = url.origin() == self.site.address.url.origin();
            let other = (!is_own).then(|| self.client_for(&url));
            let send = |client: &HttpClient| {
                let request = client.request(Method::GET, url.target());
                let request = request
                    .insert_header((header::ACCEPT, self.accept))
                    .insert_header((header::ACCEPT_ENCODING, "gzip"));
                let request = conditions.iter().cloned().fold(request, awc::ClientRequest::insert_header);
                self.site
                    .own_headers()
                    .into_iter()
                    .filter(|_| is_own)
                    .fold(request, awc::ClientRequest::insert_header)
                    .send()
            };
            let response = other.as_ref().unwrap_or(&self.client).exchange(true, send).await?;
            let (status, headers) = (response.status(), response.headers().clone());
            let text = |name| headers.get(name).and_then(|value| str::from_utf8(value.as_bytes()).ok());
            match (status.as_u16(), text(header::LOCATION)) {
                (200..=299, _) => {
                    let has_no_content = status == StatusCode::NO_CONTENT;
                    return Ok(Some(Page { body: read(response).await?, has_no_content, url, headers }));
                }
                (304, _) if !conditions.is_empty() => return Ok(None),
                (301..=303 | 307 | 308, Some(location)) => url = resolve(&url, location)?,
                _ => return Err(refusal(status, text(header::RETRY_AFTER))),
            }
        }
        bail!("it redirects more than {REDIRECTS} times")
    }

    /// The operator has chosen one host. Another that its answer names is checked as a callback's is.
    fn client_for(&self, url: &CallbackUrl) -> HttpClient {
        let host = |url: &CallbackUrl| Url::parse(url.origin()).ok()?.host_str().map(String::from);
        let dialer = &self.site.source.dialer;
        if host(url) == host(&self.site.address.url) { dialer.unguarded().client(url) } else { dialer.client(url) }
    }
}

fn refusal(status: StatusCode, pause: Option<&str>) -> anyhow::Error {
    let words = format!("the answer had status {}", status.as_u16());
    match pause.and_then(|pause| retry_after(pause, Moment::now())) {
        Some(pause) => anyhow::Error::new(RetryAfter(pause)).context(words),
        None => anyhow!(words),
    }
}

async fn read(mut response: awc::ClientResponse) -> Result<Vec<u8>> {
    let (mut body, too_large) = (Vec::new(), || format!("the answer has more than {ANSWER_BYTES} bytes"));
    while let Some(chunk) = response.try_next().await.context("the answer broke off")? {
        body.extend_from_slice(&chunk);
        ensure!(body.len() <= ANSWER_BYTES, too_large());
    }
    if response
        .headers()
        .get(header::CONTENT_ENCODING)
        .is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"gzip"))
    {
        let packed = std::mem::take(&mut body);
        let mut unpacked = flate2::bufread::MultiGzDecoder::new(&*packed).take(ANSWER_BYTES as u64 + 1);
        unpacked.read_to_end(&mut body).context("the answer is not gzip, though it says so")?;
        ensure!(body.len() <= ANSWER_BYTES, too_large());
    }
    Ok(body)
}

/// A server behind a proxy often takes itself for plain HTTP, and is still reached as before.
fn resolve(from: &CallbackUrl, reference: &str) -> Result<CallbackUrl> {
    let from = Url::parse(from.as_str())?;
    let mut to = from.join(reference).context("it leads on to something that is no URL")?;
    to.set_fragment(None);
    if from.scheme() == "https" && to.scheme() == "http" {
        let _ = to.set_scheme("https");
    }
    CallbackUrl::parse(to.as_str(), true).map_err(|fault| anyhow!("it leads on to a URL that {fault}"))
}

/// The target with `rel="next"` in a `Link` header (RFC 8288). A target may have commas and semicolons in it.
fn next_link(header: &str) -> Option<&str> {
    let is_next = |parameter: &str| {
        let (name, relations) = parameter.split_once('=').unwrap_or_default();
        name.trim().eq_ignore_ascii_case("rel")
            && relations.split(['"', ' ']).any(|name| name.eq_ignore_ascii_case("next"))
    };
    let mut links = header.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.split([';', ',']).any(is_next)).map(|(target, _)| target)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_link_is_found_among_others() {
        let headers = [
            r#"</a?x=1,2>; rel="prev", </b?x=1,2;3>; title="t"; REL="last next""#,
            "<c>;rel=next",
            r#"<d>; rel="next-archive""#,
        ];
        assert_eq!(headers.map(next_link), [Some("/b?x=1,2;3"), Some("c"), None]);
    }
}
