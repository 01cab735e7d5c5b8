//! The new text of a mail, without the earlier mails that it quotes.

/// How a forward's subject begins. What it quotes is what it is about.
const FORWARDS: [&str; 7] = ["fwd:", "fw:", "wg:", "tr:", "rv:", "enc:", "doorst:"];
const WROTE: [&str; 8] = ["wrote", "schrieb", "écrit", "escribió", "escreveu", "scritto", "schreef", "skrev"];
/// The names of the first two headers that Outlook copies above an earlier mail.
const FROM: [&str; 6] = ["from", "von", "de", "da", "van", "från"];
const SENT: [&str; 9] = ["sent", "date", "gesendet", "datum", "envoyé", "enviado", "inviato", "verzonden", "skickat"];

fn is_header(line: &str, names: &[&str]) -> bool {
    line.split_once(':').is_some_and(|(name, _)| names.contains(&name.trim_matches(['*', ' ']).to_lowercase().as_str()))
}

/// How many lines at the start say who has written what follows, such as "On Monday 4 January, Ada wrote:".
fn attribution(lines: &[&str]) -> Option<usize> {
    // Clients wrap a long one, mostly at the address.
    let count = lines.iter().take(2).take_while(|line| !line.is_empty()).position(|line| line.ends_with(':'))? + 1;
    let text = lines[..count].join(" ");
    let names_verb = text.split([' ', ':']).any(|word| WROTE.contains(&word));
    let has_date = lines[0].contains(|c: char| c.is_ascii_digit());
    let is_quote_next = lines[count..].iter().find(|line| !line.is_empty()).is_some_and(|line| line.starts_with('>'));
    let is_one = match count {
        1 if is_quote_next => names_verb || text.contains('@'),
        1 => names_verb && has_date && text.contains(['@', ',']),
        _ => {
            names_verb && has_date && text.contains('@') && !lines[1].contains(|c: char| c.is_ascii_digit() || c == ',')
        }
    };
    is_one.then_some(count)
}

/// Whether all from here on is an earlier mail, which has no mark before its lines.
fn begins_copy(lines: &[&str]) -> bool {
    let is_ruled = lines[0].starts_with("---") && lines[0].to_lowercase().contains("original message");
    is_ruled || is_header(lines[0], &FROM) && lines.iter().skip(1).take(2).any(|line| is_header(line, &SENT))
}

pub fn without_quotes(text: &str, subject: &str) -> String {
    if FORWARDS.iter().any(|start| subject.trim_start().to_lowercase().starts_with(start)) {
        return text.trim().into();
    }
    let (written, lines): (Vec<_>, Vec<_>) = text.lines().map(|line| (line.trim_end(), line.trim())).unzip();
    let (mut kept, mut at) = (Vec::<&str>::new(), 0);
    while at < lines.len() && !begins_copy(&lines[at..]) {
        if lines[at].starts_with('>') {
            at += 1;
        } else if let Some(count) = attribution(&lines[at..]) {
            at += count;
            // Answers between marked lines are new. After a quote without marks nothing can be told apart.
            if !lines[at..].iter().find(|line| !line.is_empty()).is_some_and(|line| line.starts_with('>')) {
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
    kept.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_clients_quote_goes() {
        for quote in [
            "On Mon, Jan 4, 2027 at 9:00 AM Ada <ada@example.com> wrote:\n\n> Old\n>> Older\n",
            "On Mon, Jan 4, 2027 at 9:00 AM Ada Lovelace <\nada@example.com> wrote:\n> Old",
            "Am 04.01.27 um 09:00 schrieb Ada:\n> Old",
            "> On 4 Jan 2027, at 09:00, Ada wrote:\n>\n> Old",
            "On Monday, January 4, 2027, Ada wrote:\n\nOld",
            "________________________________\nFrom: Ada\nSent: Monday\nTo: Bob\n\nOld",
            "-----Original Message-----\nOld",
        ] {
            for gap in ["\n", "\n\n"] {
                assert_eq!(without_quotes(&format!("Yes,\n  at 9.{gap}{quote}"), "Re: x"), "Yes,\n  at 9.", "{quote}");
            }
        }
    }

    #[test]
    fn answers_between_quotes_and_forwarded_mails_stay() {
        assert_eq!(without_quotes("Ada wrote:\n> One?\n\nYes.\n\n> Two?\n\nNo.", "Re: x"), "Yes.\n\nNo.");
        for text in ["This is what I wrote:\nA plan", "From: Lisbon\nTo: Porto"] {
            assert_eq!(without_quotes(text, ""), text);
        }
        let forward = "See this.\n\nFrom: Ada\nDate: Monday\n\nOld";
        assert_eq!(without_quotes(forward, "FW: x"), forward);
    }
}
