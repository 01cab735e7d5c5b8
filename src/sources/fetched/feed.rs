//! `feed`: RSS, Atom and JSON Feed.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::LazyLock;
use std::time::Duration;

use actix_web::http::header::CONTENT_TYPE;
use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use encoding_rs::{Encoding, UTF_8};
use feed_rs::model::Text;
use jiff::Timestamp;
use regex::{Captures, Regex};
use rookery_actors::model::json::shorten;
use serde_json::{Value, json};
use url::Url;

use super::memory::{MOST_ITEMS, Memory, hash};
use super::web::Site;
use super::{Fetcher, Found, Item, html};

const ACCEPT: &str = "application/atom+xml, application/rss+xml, application/feed+json, */*;q=0.5";
const TITLE_CHARS: usize = 1_000;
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

struct Entry {
    id: Option<String>,
    title: Option<String>,
    url: Option<String>,
    summary: Option<String>,
    author: Option<String>,
    published: Option<Timestamp>,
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
    let mut entries = if text.starts_with('{') { json_entries(text) } else { xml_entries(text) }
        .context("the answer is not RSS, Atom or JSON Feed")?;
    ensure!(entries.len() <= MOST_ITEMS, "the feed has more than {MOST_ITEMS} entries");
    entries.reverse();
    if entries.iter().all(|entry| entry.published.is_some()) {
        entries.sort_by_key(|entry| entry.published);
    }
    let mut made_ids = HashSet::new();
    let item = |Entry { id, title, url, summary, author, published }: Entry| {
        let text =
            |text: Option<String>, most| Some(shorten(text?.trim(), most).into_owned()).filter(|text| !text.is_empty());
        let (title, summary) = (text(title, TITLE_CHARS), text(summary, SUMMARY_CHARS));
        let published = published.map(|time| time.to_string());
        // Without an id, an entry is its link and time, so that a corrected title makes no event.
        let id = id.filter(|id| !id.is_empty()).unwrap_or_else(|| {
            let by_link = Some(json!([url, published]).to_string()).filter(|_| url.is_some() && published.is_some());
            let by_text = || json!([url, published, title.as_ref().or(summary.as_ref())]).to_string();
            format!("{:016x}", hash(&by_link.filter(|key| made_ids.insert(key.clone())).unwrap_or_else(by_text)))
        });
        let url = url.and_then(|url| base.join(url.trim()).ok()).map(String::from);
        let author = text(author, TITLE_CHARS);
        let payload = json!({ "id": id, "title": title, "url": url, "summary": summary, "author": author, "published": published });
        Item { id, payload: Some(payload.to_string()), ..Item::default() }
    };
    Ok(entries.into_iter().map(item).collect())
}

/// Mends what feeds get wrong and readers forgive: a bare `&`, HTML's entities, and any version of RSS.
/// It drops the declaration too, which may deny that the text is UTF-8 by now.
fn mended(xml: &str) -> Cow<'_, str> {
    static SUSPECTS: LazyLock<Regex> = LazyLock::new(|| {
        let pattern =
            r#"(?s)<!\[CDATA\[.*?(?:\]\]>|\z)|\A<\?xml\s.*?\?>|&(?:#?[[:alnum:]]{1,32};)?|<rss\b(?<more>[^<>]*)"#;
        Regex::new(pattern).expect("the pattern is valid")
    });
    SUSPECTS.replace_all(xml, |found: &Captures| match &found[0] {
        data if data.starts_with("<![") => data.to_owned(),
        declaration if declaration.starts_with("<?") => String::new(),
        root if root.starts_with('<') => format!("<rss version='2.0'{}", found["more"].replace("version", "stated")),
        // Between two letters, so that a space is kept.
        reference => {
            let text = html::to_text(&format!("a{reference}a"), false);
            text[1..text.len() - 1].chars().map(|c| format!("&#{};", u32::from(c))).collect()
        }
    })
}

fn xml_entries(text: &str) -> Result<Vec<Entry>> {
    let parser = feed_rs::parser::Builder::new().id_generator(|_, _, _| String::new()).build();
    let feed = parser.parse(mended(text).as_bytes())?;
    let plain =
        |text: String, media_type: &str| if media_type.contains("html") { html::to_text(&text, false) } else { text };
    let of_text = |text: Text| plain(text.content, text.content_type.as_str());
    let name = |people: &[feed_rs::model::Person]| {
        people.iter().find_map(|person| person.name.clone().or(person.email.clone()))
    };
    let entry = |entry: feed_rs::model::Entry| {
        let is_page = |link: &&feed_rs::model::Link| {
            link.target.is_none() && link.rel.as_deref().is_none_or(|rel| rel == "alternate")
        };
        let content = || entry.content.and_then(|content| Some(plain(content.body?, content.content_type.as_str())));
        let described = || entry.media.into_iter().find_map(|media| media.description).map(of_text);
        Entry {
            url: entry.links.iter().find(is_page).map(|link| link.href.clone()),
            id: Some(entry.id),
            title: entry.title.map(of_text),
            summary: entry.summary.map(of_text).or_else(content).or_else(described),
            author: name(&entry.authors).or_else(|| name(&feed.authors)),
            published: entry.published.or(entry.updated).and_then(|time| Timestamp::from_second(time.timestamp()).ok()),
        }
    };
    Ok(feed.entries.iter().cloned().map(entry).collect())
}

/// Not through the library for XML, which refuses a whole feed for an id that is a number.
fn json_entries(text: &str) -> Result<Vec<Entry>> {
    let items = rookery_actors::model::json::member(text, "items").and_then(rookery_actors::model::json::items);
    let entry = |item: &str| {
        let value = |pointer| {
            rookery_actors::model::json::pointed(item, pointer).filter(|value| !value.starts_with(['{', '[']))
        };
        let text = |pointer| match serde_json::from_str(value(pointer)?).ok()? {
            Value::String(text) => Some(text),
            other => other.as_number().map(ToString::to_string),
        };
        Entry {
            id: text("/id"),
            title: text("/title"),
            url: text("/url").or_else(|| text("/external_url")),
            summary: text("/summary")
                .or_else(|| text("/content_text"))
                .or_else(|| Some(html::to_text(&text("/content_html")?, false))),
            author: text("/authors/0/name").or_else(|| text("/author/name")),
            published: text("/date_published").or_else(|| text("/date_modified")).and_then(|time| time.parse().ok()),
        }
    };
    Ok(items.context("it has no `items`")?.into_iter().take(MOST_ITEMS + 1).map(entry).collect())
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
            (atom.into(), ""),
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
    fn entries_without_ids_keep_theirs_and_sloppy_text_loses_none() {
        let dated = |title: &str| {
            format!("<item><title>{title}</title><link>/a</link><pubDate>1 Jan 2027 00:00 GMT</pubDate></item>")
        };
        let ids = |items: &str| {
            Vec::from_iter(payloads(rss(items).as_bytes(), "").iter().map(|payload| payload["id"].to_string()))
        };
        assert_eq!(ids(&dated("Tpyo")), ids(&dated("Typo")));
        let all = [dated("b"), dated("a"), "<item><description>c</description></item>".into()].concat();
        assert_eq!((HashSet::<String>::from_iter(ids(&all)).len(), ids(&all)), (3, ids(&all)));

        let sloppy = rss(
            "<item><title>Q & A&nbsp;\u{b}</title><link>/a?b=1&c=2</link><pubDate>soon</pubDate><description>a<br/>b</description></item>",
        );
        let payload = payloads(sloppy.as_bytes(), "").remove(0);
        assert_eq!([&payload["title"], &payload["url"]], ["Q & A", "https://site.example/a?b=1&c=2"]);
        assert!(read("<html><body>Sign in</body></html>", &"https://site.example".parse().unwrap()).is_err());
    }
}
