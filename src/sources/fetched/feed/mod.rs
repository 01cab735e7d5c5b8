//! `feed`: RSS, Atom and JSON Feed.

mod xml;

use std::borrow::Cow;
use std::collections::HashSet;
use std::time::Duration;

use actix_web::http::header::CONTENT_TYPE;
use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use encoding_rs::{Encoding, UTF_8};
use jiff::Timestamp;
use rookery_actors::model::json::{self, shorten};
use serde_json::{Value, json};
use url::Url;

use super::memory::{MOST_ITEMS, Memory, hash};
use super::web::Site;
use super::{Fetcher, Found, Item, html};

const ACCEPT: &str = "application/atom+xml, application/rss+xml, application/feed+json, */*;q=0.5";
const TITLE_CHARS: usize = 1_000;
const AUTHOR_CHARS: usize = 200;
const SUMMARY_CHARS: usize = 10_000;

pub struct Feed<'a> {
    pub every: Duration,
    pub site: Site<'a>,
}

#[async_trait(?Send)]
impl Fetcher for Feed<'_> {
    async fn look(&mut self, _: &Memory) -> Result<Found> {
        let Some(page) = self.site.visit(ACCEPT).first().await? else { return Ok(Found::default()) };
        let media_type =
            page.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned();
        let base = Url::parse(page.url.as_str())?;
        let items = tokio::task::spawn_blocking(move || read(&decode(&page.body, &media_type), &base)).await??;
        self.site.has_read(&page.headers);
        Ok(Found { items, ..Found::default() })
    }

    fn pause(&self) -> Duration {
        self.every
    }
}

#[derive(Default)]
struct Entry {
    id: Option<String>,
    title: Option<String>,
    url: Option<String>,
    /// Counts where there is no `url`.
    other_url: Option<String>,
    summary: Option<String>,
    /// Counts where there is no `summary`.
    content: Option<String>,
    author: Option<String>,
    published: Option<Timestamp>,
}

struct Parsed {
    /// What the feed says of itself.
    feed: Entry,
    entries: Vec<Entry>,
}

/// The encoding that the document declares counts before its server's, which is often only a default.
fn decode<'a>(body: &'a [u8], media_type: &str) -> Cow<'a, str> {
    let label = |text: &str, key| {
        Encoding::for_label(text.split_once(key)?.1.split(['"', '\'', ';']).find(|label| !label.is_empty())?.as_bytes())
    };
    let start = String::from_utf8_lossy(&body[..body.len().min(200)]);
    let declared = start.split_once("?>").and_then(|(declaration, _)| label(declaration, "encoding="));
    // Bytes in which a declaration can be read are not UTF-16, whatever it says.
    declared.map(Encoding::output_encoding).or_else(|| label(media_type, "charset=")).unwrap_or(UTF_8).decode(body).0
}

/// Oldest first.
fn read(text: &str, base: &Url) -> Result<Vec<Item>> {
    let text = text.trim_start();
    let parsed = if text.starts_with('{') { read_json(text) } else { xml::read(text) };
    let Parsed { feed, mut entries } = parsed.context("the answer cannot be read as RSS, Atom or JSON Feed")?;
    entries.reverse();
    if entries.iter().all(|entry| entry.published.is_some()) {
        entries.sort_by_key(|entry| entry.published);
    }
    let short =
        |text: Option<String>, most| Some(shorten(text?.trim(), most).into_owned()).filter(|text| !text.is_empty());
    let (feeds_author, mut made_ids) = (short(feed.author, AUTHOR_CHARS), HashSet::new());
    let item = |entry: Entry| {
        let (title, summary) = (short(entry.title, TITLE_CHARS), short(entry.summary.or(entry.content), SUMMARY_CHARS));
        let published = entry.published.map(|time| time.to_string());
        let own_id = entry.id.filter(|id| !id.is_empty());
        let url = entry.url.or(own_id.clone().filter(|id| id.starts_with("http"))).or(entry.other_url);
        // The least that tells an entry from the older ones, so that a corrected title or a new date makes no event.
        let id = own_id.unwrap_or_else(|| {
            let (link, words) = (url.as_ref().filter(|_| url != feed.url), title.as_ref().or(summary.as_ref()));
            let keys = link.map(|link| json!([link])).into_iter().chain([json!([link, words])]);
            let key = keys.map(|key| hash(&key.to_string())).find(|key| made_ids.insert(*key));
            format!("{:016x}", key.unwrap_or_else(|| hash(&json!([link, words, published]).to_string())))
        });
        let url = url.and_then(|url| base.join(url.trim()).ok()).map(String::from);
        let author = short(entry.author, AUTHOR_CHARS).or_else(|| feeds_author.clone());
        let payload = json!({ "id": id, "title": title, "url": url, "summary": summary, "author": author, "published": published });
        Item { id, payload: Some(payload.to_string()), ..Item::default() }
    };
    Ok(entries.into_iter().map(item).collect())
}

fn read_json(text: &str) -> Result<Parsed> {
    let entry = |item: &str| {
        let value = |pointer| json::pointed(item, pointer).filter(|value| !value.starts_with(['{', '[']));
        let text = |pointer| match serde_json::from_str(value(pointer)?).ok()? {
            Value::String(text) => Some(text),
            other => other.as_number().map(ToString::to_string),
        };
        Entry {
            id: text("/id"),
            title: text("/title"),
            url: text("/url"),
            other_url: text("/external_url"),
            summary: text("/summary").or_else(|| text("/content_text")),
            content: text("/content_html").map(|content| html::to_text(&content, false)),
            author: text("/authors/0/name").or_else(|| text("/author/name")),
            published: text("/date_published").or_else(|| text("/date_modified")).and_then(|time| time.parse().ok()),
        }
    };
    let items = json::member(text, "items").and_then(json::items).context("it has no `items`")?;
    ensure!(items.len() <= MOST_ITEMS, "it has more than {MOST_ITEMS} entries");
    Ok(Parsed { feed: entry(&json::with_member(text, "items", "[]")), entries: items.into_iter().map(entry).collect() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn payloads(body: &[u8], media_type: &str) -> Vec<Value> {
        let items = read(&decode(body, media_type), &"https://site.example/blog/feed".parse().unwrap()).unwrap();
        items.iter().map(|item| serde_json::from_str(item.payload.as_ref().unwrap()).unwrap()).collect()
    }

    fn rss(items: &str) -> String {
        format!(
            r#"<rss version="2.0" xmlns:dc="http://purl.org/dc/elements/1.1/"><channel><title>T</title>{items}</channel></rss>"#
        )
    }

    #[test]
    fn each_format_gives_the_same_payload() {
        let rss = rss(
            "<item><guid>7</guid><title>Café</title><comments>/c</comments><link>/a</link><dc:creator>Ada</dc:creator>\
                       <description><![CDATA[<p>A &amp; B</p>]]></description><pubDate>Fri, 01 Jan 2027 01:00:00 +0100</pubDate></item>",
        );
        let atom = r#"<feed xmlns="http://www.w3.org/2005/Atom"><author><name>Ada</name></author><entry><id>7</id>
            <title type="html">Caf&amp;eacute;</title><link rel="edit" href="/e"/><link href="/a"/>
            <content type="xhtml"><div xmlns="http://www.w3.org/1999/xhtml">A &amp; B</div></content><updated>2027-01-01T00:00:00Z</updated></entry></feed>"#;
        let json = r#"{"items": [{"id": 7, "title": "Café", "url": "/a", "content_html": "A &amp; B", "authors": [{"name": "Ada"}], "date_published": "2027-01-01T00:00:00Z"}]}"#;
        let latin = |text: &str| encoding_rs::WINDOWS_1252.encode(text).0.into_owned();
        let utf16 = format!("\u{feff}<?xml version='1.0' encoding='UTF-16'?>{rss}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let expected = json!({ "id": "7", "title": "Café", "url": "https://site.example/a", "summary": "A & B", "author": "Ada", "published": "2027-01-01T00:00:00Z" });
        for (body, media_type) in [
            (format!("\u{feff}\r\n<?xml version=\"1.0\"?><?xml-stylesheet href='s'?>{rss}").into_bytes(), "text/html"),
            (latin(&format!("<?xml version='1.0' encoding='ISO-8859-1'?>{rss}")), "text/xml; charset=utf-8"),
            (latin(&rss), "text/xml; charset=\"iso-8859-1\""),
            (utf16, ""),
            (rss.replace(" version=\"2.0\"", "").into_bytes(), ""),
            (format!("<br><b>Warning</b>: late<br>{}", rss.replace("<rss", "<rss xmlns='urn:other'")).into_bytes(), ""),
            (atom.into(), ""),
            (atom.replace("http://www.w3.org/2005/Atom", "http://purl.org/atom/ns#").into_bytes(), ""),
            (format!("\u{feff}{json}").into_bytes(), ""),
        ] {
            assert_eq!(
                payloads(&body, media_type),
                std::slice::from_ref(&expected),
                "{}",
                String::from_utf8_lossy(&body)
            );
        }
    }

    #[test]
    fn entries_without_ids_keep_theirs() {
        let entry = |title: &str, day: u8| {
            format!("<item><title>{title}</title><link>/a</link><pubDate>{day} Jan 2027 00:00 GMT</pubDate></item>")
        };
        let ids = |items: &str| {
            Vec::from_iter(payloads(rss(items).as_bytes(), "").iter().map(|payload| payload["id"].to_string()))
        };
        let first = ids(&entry("Tpyo", 1));
        assert_eq!(ids(&entry("Typo", 2)), first);
        let later = ids(&[entry("b", 3), entry("b", 2), entry("Typo", 1)].concat());
        assert_eq!((&later[0], HashSet::<&String>::from_iter(&later).len()), (&first[0], 3));
        // Its link is the feed's own, and so says nothing.
        assert_ne!(
            ids(&format!("<link>/a</link>{}", entry("Rain", 1))),
            ids(&format!("<link>/a</link>{}", entry("Sun", 2)))
        );
    }

    #[test]
    fn sloppy_markup_loses_nothing_and_half_a_feed_is_an_error() {
        let deep = "<media:group>".repeat(100_000);
        let item = "<title>Q & A&nbsp;It&amp;#8217;s Vec&lt;T></title><pubDate>soon</pubDate><description>a<br>b</description>";
        let feed =
            rss(&format!("<item>{item}<link>/a?b=1&c=2</link>{deep}<author>a@example.com (Ada)</author></item>"));
        let payload = payloads(feed.as_bytes(), "").remove(0);
        assert_eq!(
            ["title", "url", "summary", "author"].map(|key| &payload[key]),
            ["Q & A\u{a0}It’s Vec<T>", "https://site.example/a?b=1&c=2", "a\nb", "Ada"]
        );
        for text in ["<html><body>Sign in</body></html>", &feed[..feed.len() - 20]] {
            assert!(read(text, &"https://site.example".parse().unwrap()).is_err());
        }
    }
}
