//! Cuts one text of a payload so that its webhook fits.

use crate::model::catalog::Truncate;
use crate::model::json;

/// `data` in at most `room` bytes, with the rule's text cut as little as fits and its flag set.
pub fn cut(data: &str, rule: &Truncate, room: usize) -> Option<String> {
    let mut data = json::with_member(data, &rule.flag, "true");
    let text = json::pointed(&data, &rule.field)?.strip_prefix('"')?.strip_suffix('"')?;
    // Turning the flag from `false` to `true` can be enough by itself, but then it would not be true.
    let excess = data.len().saturating_sub(room).max(1);
    let kept = boundary(text, text.len().checked_sub(excess)?);
    let span = json::span(&data, text);
    data.replace_range(span.start + kept..span.end, "");
    Some(data)
}

/// The last offset up to `most` in an escaped JSON string that lies between two characters.
fn boundary(text: &str, most: usize) -> usize {
    let mut at = 0;
    while let Some(escape) = text[at..].find('\\').map(|offset| at + offset).filter(|escape| *escape < most) {
        let width = match text.as_bytes()[escape + 1..] {
            [b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
            [b'u', ..] => 6,
            _ => 2,
        };
        if escape + width > most {
            return escape;
        }
        at = escape + width;
    }
    text.floor_char_boundary(most)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn text_is_cut_between_characters_and_as_little_as_fits(
            pieces in proptest::collection::vec(proptest::sample::select(vec!["a", "é", "🦉", "\\\"", "\\\\", "\\n", "\\u0001", "\\ud83e\\uDD89"]), 1..40),
            flag in proptest::sample::select(vec!["", r#""cut":false,"#]),
            less in 1usize..80,
        ) {
            let rule = Truncate { field: "/m/body".into(), flag: "cut".into() };
            let spell = |count: usize| format!(r#"{{{flag}"z":1.0,"m":{{"body":"{}","n":"\u00e9"}}}}"#, pieces[..count].concat());
            let room = spell(pieces.len()).len().saturating_sub(less);
            let best = (0..pieces.len()).rev().map(|count| json::with_member(&spell(count), "cut", "true")).find(|data| data.len() <= room);
            let cut = cut(&spell(pieces.len()), &rule, room);
            prop_assert_eq!(&cut, &best);
            prop_assert!(cut.is_none_or(|cut| serde_json::from_str::<Value>(&cut).unwrap()["cut"] == true));
        }
    }
}
