//! The arguments of the filters `contains` and `glob`. Each is matched in time linear in the text.

use memchr::memmem::Finder;

/// A part between two `*` that has a `?` is searched for with one bit for each of its characters.
const PART_CHARS: usize = u128::BITS as usize;

#[derive(Clone, Debug)]
pub enum Pattern {
    /// Folded, as the texts are that it is given.
    Contains(Box<Finder<'static>>),
    Glob(Glob),
}

/// A pattern, cut at each `*`.
#[derive(Clone, Debug)]
pub struct Glob {
    first: String,
    middle: Vec<Part>,
    /// `None` without a `*`.
    last: Option<String>,
}

#[derive(Clone, Debug)]
enum Part {
    Plain(String),
    /// For the shift-and search: the places at which each character may stand, and those at which any may.
    Wild {
        places: Vec<(char, u128)>,
        any: u128,
        end: u128,
    },
}

/// Makes texts equal that differ only in case, such as "Straße" and "STRASSE".
pub fn fold(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    text.chars().flat_map(char::to_lowercase).flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect()
}

impl Pattern {
    pub fn contains(text: &str) -> Self {
        Self::Contains(Finder::new(&fold(text)).into_owned().into())
    }

    /// The error says what is wrong with the pattern.
    pub fn glob(pattern: &str) -> Result<Self, String> {
        let mut parts = pattern.split('*');
        let (first, last) = (parts.next().unwrap_or_default().into(), parts.next_back().map(Into::into));
        let middle = parts.filter(|part| !part.is_empty()).map(Part::new).collect::<Result<_, _>>()?;
        Ok(Self::Glob(Glob { first, middle, last }))
    }

    pub fn ignores_case(&self) -> bool {
        matches!(self, Self::Contains(_))
    }

    /// `text` has to be folded if the pattern ignores case.
    pub fn matches(&self, text: &str) -> bool {
        match self {
            Self::Contains(finder) => finder.find(text.as_bytes()).is_some(),
            Self::Glob(glob) => glob.matches(text),
        }
    }
}

impl Glob {
    /// To take each part where it first fits leaves the most for the others, so nothing is tried twice.
    fn matches(&self, text: &str) -> bool {
        let fits = |wanted: char, found: Option<char>| found.is_some_and(|found| wanted == '?' || wanted == found);
        let mut rest = text.chars();
        if !self.first.chars().all(|wanted| fits(wanted, rest.next())) {
            return false;
        }
        let Some(last) = &self.last else { return rest.next().is_none() };
        last.chars().rev().all(|wanted| fits(wanted, rest.next_back()))
            && self.middle.iter().try_fold(rest.as_str(), |rest, part| part.skip_past(rest)).is_some()
    }
}

impl Part {
    fn new(part: &str) -> Result<Self, String> {
        let length = part.chars().count();
        if !part.contains('?') {
            return Ok(Self::Plain(part.into()));
        } else if length > PART_CHARS {
            return Err(format!("has a ? among more than {PART_CHARS} characters between two *"));
        }
        let mut places = std::collections::BTreeMap::<char, u128>::new();
        part.chars().enumerate().for_each(|(index, c)| *places.entry(c).or_default() |= 1 << index);
        let any = places.remove(&'?').unwrap_or(0);
        Ok(Self::Wild { places: places.into_iter().collect(), any, end: 1 << (length - 1) })
    }

    /// What follows its first occurrence.
    fn skip_past<'a>(&self, text: &'a str) -> Option<&'a str> {
        let (places, any, end) = match self {
            Self::Plain(part) => return Some(text.split_once(part.as_str())?.1),
            Self::Wild { places, any, end } => (places, any, end),
        };
        let (mut rest, mut begun) = (text.chars(), 0_u128);
        while begun & end == 0 {
            let c = rest.next()?;
            let own = places.binary_search_by_key(&c, |(c, _)| *c).map_or(0, |index| places[index].1);
            begun = (begun << 1 | 1) & (own | any);
        }
        Some(rest.as_str())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn contains_ignores_case_in_any_script() {
        for (text, part) in [("Re: BILLING", "billing"), ("STRASSE", "straße"), ("ΟΔΟΣΤΡΩΜΑ", "οδος"), ("ÉTÉ", "été")]
        {
            assert!(Pattern::contains(part).matches(&fold(text)), "{text}");
        }
        assert!(!Pattern::contains("bill.ng").matches("billing"));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(4000))]

        #[test]
        fn a_glob_matches_what_a_backtracking_matcher_does(pattern in "[aé/*?]{0,8}", text in "[aé/\n]{0,9}") {
            prop_assert_eq!(Pattern::glob(&pattern).unwrap().matches(&text), wildmatch::WildMatch::new(&pattern).matches(&text));
        }
    }
}
