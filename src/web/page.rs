//! What every HTML page shares: its protections, its style sheet, its forms and its cookies.

use actix_web::http::{StatusCode, header};
use actix_web::web::Payload;
use actix_web::{HttpRequest, HttpResponse};
use askama::Template;

use super::body::{Bodies, SMALL_BYTES};
use super::problem::Problem;

/// No script runs, and nothing comes from elsewhere.
const POLICY: &str = "default-src 'none'; style-src 'self'; img-src 'self'; base-uri 'none'; frame-ancestors 'none'";

/// `leads_away` lets a form end in a redirect to another site.
pub fn render(status: StatusCode, page: &impl Template, leads_away: bool) -> HttpResponse {
    HttpResponse::build(status)
        .content_type("text/html; charset=utf-8")
        .insert_header((
            header::CONTENT_SECURITY_POLICY,
            if leads_away { POLICY.into() } else { format!("{POLICY}; form-action 'self'") },
        ))
        .insert_header((header::X_FRAME_OPTIONS, "DENY"))
        .insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .insert_header((header::REFERRER_POLICY, "same-origin"))
        .insert_header((header::CACHE_CONTROL, "no-store"))
        .body(page.render().unwrap_or_default())
}

#[derive(Template)]
#[template(path = "problem.html")]
struct ProblemPage<'a> {
    problem: &'a Problem,
    back: Option<&'a str>,
}

pub fn problem(problem: &Problem, back: Option<&str>) -> HttpResponse {
    with_retry_after(render(actix_web::ResponseError::status_code(problem), &ProblemPage { problem, back }, false))
}

pub fn with_retry_after(mut response: HttpResponse) -> HttpResponse {
    if matches!(response.status().as_u16(), 429 | 503) {
        response.headers_mut().insert(header::RETRY_AFTER, 6.into());
    }
    response
}

pub fn see_other(location: &str) -> HttpResponse {
    HttpResponse::SeeOther()
        .insert_header((header::LOCATION, location))
        .insert_header((header::CACHE_CONTROL, "no-store"))
        .finish()
}

/// The fields of a query or of a posted form.
#[derive(Default, serde::Serialize)]
pub struct Form(Vec<(String, String)>);

impl Form {
    pub fn new(bytes: &[u8]) -> Self {
        Self(url::form_urlencoded::parse(bytes).into_owned().collect())
    }

    pub async fn read(bodies: &Bodies, request: &HttpRequest, payload: Payload) -> Result<Self, Problem> {
        Ok(Self::new(&bodies.read(request, payload, SMALL_BYTES).await?.decompressed()?))
    }

    pub fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, value)| key == name && !value.is_empty()).map(|(_, value)| value.as_str())
    }

    /// The field's value, or nothing if it is absent or has several.
    pub fn get(&self, name: &str) -> &str {
        let mut values = self.all(name);
        values.next().filter(|first| values.all(|other| other == *first)).unwrap_or_default()
    }

    pub fn given(&self, name: &str) -> Option<String> {
        Some(self.get(name).trim().to_owned()).filter(|value| !value.is_empty())
    }
}

impl FromIterator<(String, String)> for Form {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(fields: I) -> Self {
        Self(fields.into_iter().collect())
    }
}

pub fn cookie<'a>(request: &'a HttpRequest, name: &str) -> Option<&'a str> {
    let pairs = request
        .headers()
        .get_all(header::COOKIE)
        .filter_map(|header| header.to_str().ok())
        .flat_map(|header| header.split(';'));
    pairs.filter_map(|pair| pair.trim().split_once('=')).find(|(key, _)| *key == name).map(|(_, value)| value)
}

/// Sets a cookie for the routes under `path`, or with an empty value removes it.
pub fn set_cookie(
    public_url: &str,
    request: &HttpRequest,
    mut response: HttpResponse,
    path: &str,
    name: &str,
    value: &str,
) -> HttpResponse {
    let connection = request.connection_info();
    let is_secure = connection.scheme() == "https" || public_url.strip_prefix("https://") == Some(connection.host());
    let cookie = format!(
        "{name}={value}; Path={path}; HttpOnly; SameSite=Lax{}{}",
        if is_secure { "; Secure" } else { "" },
        if value.is_empty() { "; Max-Age=0" } else { "" }
    );
    cookie.try_into().into_iter().for_each(|cookie| response.headers_mut().append(header::SET_COOKIE, cookie));
    response
}

/// Whether a browser says that another site made this request.
pub fn is_cross_site(public_url: &str, request: &HttpRequest) -> bool {
    let is_own = |origin: &str| {
        origin == public_url
            || origin.split_once("://").is_some_and(|(_, host)| host == request.connection_info().host())
    };
    match super::header(request, "sec-fetch-site") {
        Some(site) => !matches!(site, "same-origin" | "none"),
        None => super::header(request, "origin").is_some_and(|origin| !is_own(origin)),
    }
}
