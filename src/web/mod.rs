//! What handlers need of HTTP: headers, bodies, problems and pages. It knows no route.

pub mod answers;
pub mod body;
mod budget;
pub mod frames;
pub mod page;
pub mod problem;
pub mod stall;

use actix_web::HttpRequest;
use actix_web::http::header::{AUTHORIZATION, HeaderValue};
use actix_web::web::Data;

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// A request header as text, if it is there and is ASCII.
pub fn header<'a>(request: &'a HttpRequest, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

/// The request's bearer token, or nothing.
pub fn bearer(request: &HttpRequest) -> &str {
    credential(request, "bearer")
}

/// What `Authorization` has after this scheme, or nothing.
pub fn credential<'a>(request: &'a HttpRequest, scheme: &str) -> &'a str {
    let header = request.headers().get(AUTHORIZATION).and_then(|header| header.to_str().ok());
    header
        .and_then(|header| header.split_once(' '))
        .filter(|(given, _)| given.eq_ignore_ascii_case(scheme))
        .map_or("", |(_, token)| token.trim())
}

/// State that the table of routes has given to every handler.
pub fn state<T: 'static>(request: &HttpRequest) -> &T {
    request.app_data::<Data<T>>().expect("the table of routes gives this state to every handler")
}
