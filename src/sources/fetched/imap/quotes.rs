//! The new text of a mail, without the earlier mails that it quotes.

/// How a forward's subject begins. What it quotes is what it is about.
const FORWARDS: [&str; 9] = ["fwd", "fw", "wg", "tr", "rv", "enc", "doorst", "i", "vb"];
const REPLIES: [&str; 6] = ["re", "aw", "sv", "antw", "r", "res"];
const WROTE: [&str; 8] = ["wrote", "schrieb", "écrit", "escribió", "escreveu", "scritto", "schreef", "skrev"];
/// The first words of the first two headers that Outlook copies above an earlier mail.
const FROM: [&str; 7] = ["from", "von", "de", "da", "van", "från", "fra"];
const SENT: [&str; 11] =
    ["sent", "date", "gesendet", "datum", "envoyé", "enviado", "enviada", "inviato", "verzonden", "skickat", "sendt"];

/// Whether the line has a colon, and begins with one of these words.
fn is_labelled(line: &str, words: &[&str]) -> bool {
    let label = line.split_once(':').and_then(|(label, _)| label.trim_matches('*').split_whitespace().next());
    label.is_some_and(|word| words.contains(&word.to_lowercase().as_str()))
}

fn is_quoted(line: &str) -> bool {
    line.starts_with('>') && !line.starts_with(">=")
}

fn begins_with_quote(lines: &[&str]) -> bool {
    lines.iter().find(|line| !line.is_empty()).is_some_and(|line| is_quoted(line))
}

/// How many lines at the start say who has written what follows, such as "On Monday 4 January, Ada wrote:".
fn attribution(lines: &[&str]) -> Option<usize> {
    let count = lines.iter().take(2).take_while(|line| !line.is_empty()).position(|line| line.ends_with(':'))? + 1;
    let (first, text) = (lines[0], lines[..count].join(" "));
    let names_verb = text.split(|c: char| c.is_whitespace() || c == ':').any(|word| WROTE.contains(&word));
    let has_year = first.split(|c: char| !c.is_ascii_digit()).any(|number| number.len() == 4);
    let is_one = match count {
        1 if begins_with_quote(&lines[1..]) => names_verb || text.contains('@'),
        1 => names_verb && has_year,
        // Clients wrap a long one, at the address or before the verb.
        _ => names_verb && has_year && (first.ends_with(['<', '>']) || lines[1].starts_with('<')),
    };
    is_one.then_some(count)
}

/// Whether all from here on is an earlier mail, which has no mark before its lines.
fn begins_copy(lines: &[&str], is_reply: bool) -> bool {
    let is_ruled = lines[0].starts_with("---") && lines[0].to_lowercase().contains("original message");
    is_ruled
        || is_reply && is_labelled(lines[0], &FROM) && lines.iter().skip(1).take(2).any(|line| is_labelled(line, &SENT))
}

/// In a mail that is no reply, only a marked quote at its end goes.
pub fn without_quotes(text: &str, subject: &str, names_earlier_mail: bool) -> String {
    let (written, lines): (Vec<_>, Vec<_>) = text.lines().map(|line| (line.trim_end(), line.trim())).unzip();
    let whole = || written.join("\n").trim().to_owned();
    // A list or a gateway may put its tag first.
    let subject = subject.split_once(']').filter(|_| subject.starts_with('[')).map_or(subject, |(_, rest)| rest);
    if is_labelled(subject, &FORWARDS) {
        return whole();
    }
    let is_reply = names_earlier_mail || is_labelled(subject, &REPLIES);
    let last_own = lines.iter().rposition(|line| !line.is_empty() && !is_quoted(line)).unwrap_or(0);
    let (mut kept, mut at) = (Vec::<&str>::new(), 0);
    while at < lines.len() && !begins_copy(&lines[at..], is_reply) {
        let introduces = |count: &usize| is_reply || at + count > last_own;
        if is_quoted(lines[at]) && (is_reply || at > last_own) {
            at += 1;
        } else if let Some(count) = attribution(&lines[at..]).filter(introduces) {
            at += count;
            // Answers between marked lines are new. After a quote without marks nothing can be told apart.
            if !begins_with_quote(&lines[at..]) {
                break;
            }
        } else {
            if !lines[at].is_empty() || kept.last().is_some_and(|last| !last.is_empty()) {
                kept.push(written[at]);
            }
            at += 1;
        }
    }
    // Outlook draws a line above the copy.
    while kept.last().is_some_and(|line| line.bytes().all(|byte| byte == b'_')) {
        kept.pop();
    }
    if kept.is_empty() && !is_reply { whole() } else { kept.join("\n") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_clients_quote_goes() {
        for quote in [
            "On Mon, Jan 4, 2027 at 9:00 AM Ada <ada@example.com> wrote:\n\n> Old\n>> Older\n",
            "On Mon, Jan 4, 2027 at 9:00 AM Ada Lovelace <\nada1815@example.com> wrote:\n> Old",
            "Am 04.01.27 um 09:00 schrieb Ada:\n> Old",
            "> On 4 Jan 2027, at 09:00, Ada wrote:\n>\n> Old",
            "On Monday, January 4, 2027, Ada wrote:\n\nOld",
            "________________________________\nFrom: Ada\nSent: Monday\nTo: Bob\n\nOld",
            "De\u{a0}: Ada\nEnvoyé\u{a0}: lundi\n\nOld",
            "De: Ada\nEnviado el: lunes\n\nOld",
            "-----Original Message-----\nOld",
        ] {
            for gap in ["\n", "\n\n"] {
                assert_eq!(
                    without_quotes(&format!("Yes,\n  at 9.{gap}{quote}"), "Re: x", false),
                    "Yes,\n  at 9.",
                    "{quote}"
                );
            }
        }
    }

    #[test]
    fn answers_between_quotes_and_forwarded_mails_stay() {
        assert_eq!(without_quotes("Ada wrote:\n> One?\n\nYes.\n\n> Two?\n\nNo.", "Re: x", false), "Yes.\n\nNo.");
        for text in [
            "This is what I wrote:\nA plan",
            "Your trip:\nFrom: Lisbon\nDate: 5 May",
            "On 4 January 2027, Bob wrote:\n\nIt is down.",
            "Run\n>>> import x\nfirst.",
        ] {
            assert_eq!(without_quotes(text, "", false), text);
        }
        assert_eq!(without_quotes("It is 4711\nada@example.com wrote:\n> Old", "", false), "It is 4711");
        let forward = "See this.\n\nFrom: Ada\nDate: Monday\n\nOld";
        assert_eq!(without_quotes(forward, "[EXTERNAL] FW: x", true), forward);
    }
}
