//! HTML as plain text, in one pass. What a `blockquote` holds gets `>` before each line, as in a plain mail.

use html5gum::{DefaultEmitter, Token, Tokenizer};

const PARAGRAPHS: [&str; 10] = ["p", "h1", "h2", "h3", "h4", "h5", "h6", "table", "pre", "hr"];
const LINES: [&str; 10] = ["div", "li", "tr", "dt", "dd", "ul", "ol", "blockquote", "section", "article"];
const UNSEEN: [&str; 3] = ["style", "script", "title"];

#[derive(Default)]
struct Writer {
    text: String,
    /// What is owed before the next word.
    breaks: usize,
    has_space: bool,
    quotes: usize,
    is_preformatted: bool,
}

impl Writer {
    fn write(&mut self, text: &str) {
        for c in text.chars() {
            if c == '\n' && self.is_preformatted {
                self.breaks += 1;
            } else if c.is_whitespace() {
                self.has_space = true;
            } else {
                if self.text.is_empty() || self.breaks > 0 {
                    self.text.push_str(&"\n\n"[..if self.text.is_empty() { 0 } else { self.breaks.min(2) }]);
                    self.text.push_str(if self.quotes > 0 { "> " } else { "" });
                } else if self.has_space {
                    self.text.push(' ');
                }
                self.text.push(c);
                self.breaks = 0;
                self.has_space = false;
            }
        }
    }

    fn tag(&mut self, name: &str, opens: bool) {
        match name {
            "br" => self.breaks += 1,
            "td" | "th" => self.has_space = true,
            "blockquote" if opens => self.quotes += 1,
            "blockquote" => self.quotes = self.quotes.saturating_sub(1),
            "pre" => self.is_preformatted = opens,
            _ => {}
        }
        self.breaks = self.breaks.max(if PARAGRAPHS.contains(&name) { 2 } else { LINES.contains(&name).into() });
    }
}

/// Resolves entities, and leaves all else as it is.
pub fn unescape(text: &str) -> String {
    if !text.contains('&') {
        return text.into();
    }
    // As in an attribute, where the `&copy=` of a query is no entity.
    match Tokenizer::new(&format!("<a a=\"{}\">", text.replace('"', "&quot;"))).next() {
        Some(Ok(Token::StartTag(tag))) => tag.attributes.values().map(|value| String::from_utf8_lossy(value)).collect(),
        _ => text.into(),
    }
}

/// `with_links` puts a link's address after its text.
pub fn to_text(html: &str, with_links: bool) -> String {
    let mut emitter = DefaultEmitter::default();
    emitter.naively_switch_states(true);
    let (mut writer, mut is_unseen, mut link) = (Writer::default(), false, None);
    for Ok(token) in Tokenizer::new_with_emitter(html, emitter) {
        match token {
            Token::String(text) if !is_unseen => writer.write(&String::from_utf8_lossy(&text)),
            Token::StartTag(tag) => {
                let name = String::from_utf8_lossy(&tag.name);
                is_unseen = UNSEEN.contains(&&*name);
                if name == "a" && with_links {
                    link = tag
                        .attributes
                        .get(b"href".as_slice())
                        .map(|address| String::from_utf8_lossy(address).into_owned());
                }
                writer.tag(&name, true);
            }
            Token::EndTag(tag) => {
                let name = String::from_utf8_lossy(&tag.name);
                is_unseen = false;
                let is_news = |address: &String| address.starts_with("http") && !writer.text.ends_with(address);
                if let Some(address) = link.take_if(|_| name == "a").filter(is_news) {
                    writer.write(&format!(" ({address})"));
                }
                writer.tag(&name, false);
            }
            _ => {}
        }
    }
    writer.text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_reader_sees_is_kept() {
        let html = "<head><title>T</title><style>a>b{}</style></head><p>Caf&eacute;\n  <b>open</b>,<br>1 < 2</p><!-- no -->\
                    <div><a href='https://x.example/?a&amp;b'>Pay</a></div><blockquote>old<div>older</div></blockquote>end";
        assert_eq!(to_text(html, true), "Café open,\n1 < 2\n\nPay (https://x.example/?a&b)\n> old\n> older\nend");
    }
}
