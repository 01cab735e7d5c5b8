//! What about a login is allowed, since a type may come later, but is more likely a mistake.

use rookery_actors::model::json::excerpt;
use rookery_actors::model::login::Login;
use rookery_actors::model::scope::WEBHOOK_SCOPE;

use crate::context::App;

fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a String>) -> String {
    let word: String = word.chars().take(100).collect();
    let nearest = known.into_iter().min_by_key(|known| strsim::damerau_levenshtein(&word, known));
    nearest.map(|nearest| format!(" The nearest is {}.", excerpt(nearest))).unwrap_or_default()
}

pub fn of(app: &App, login: &Login) -> Vec<String> {
    const MOST: usize = 10;
    let (catalog, scopes) = (app.router.catalog(), crate::auth::known_scopes(app));
    let all_filters = catalog.all_types().iter().flat_map(|kind| kind.filters());
    let filters: Vec<_> = all_filters.filter(|filter| filter.op.is_indexed()).map(|filter| &filter.name).collect();
    // An issuer's tokens also have scopes that are meant for others.
    let unknown_scopes = login.scopes.iter().filter(|scope| login.subject.is_none() && !scopes.contains(scope));
    let unknown_pins = login.only.keys().filter(|name| !filters.contains(name));
    let readable = catalog.all_types().iter().filter(|kind| login.holds(&kind.scope));
    let reads_nothing = !scopes.iter().any(|scope| scope != WEBHOOK_SCOPE && login.holds(scope));
    (unknown_scopes.map(|scope| format!("No event type has the scope {}.{}", excerpt(scope), nearest(scope, &scopes))))
        .chain(reads_nothing.then(|| "It has no scope that reads an event type, so it gets no events.".into()))
        .chain(unknown_pins.map(|name| {
            format!("No event type has a filter {} to pin.{}", excerpt(name), nearest(name, filters.iter().copied()))
        }))
        .chain(
            readable
                .filter_map(|kind| Some(format!("It gets no events of {}. {}", kind.name, login.view(kind).err()?))),
        )
        .take(MOST)
        .collect()
}

/// `grant` is as it counts, after it was given `asked`.
pub fn beyond_parent(grant: &Login, asked: &[String]) -> Option<String> {
    let beyond: Vec<_> = asked.iter().filter(|scope| !grant.holds(scope)).map(|scope| excerpt(scope)).collect();
    (!beyond.is_empty()).then(|| format!("A grant cannot have {}, which its key's login lacks.", beyond.join(", ")))
}
