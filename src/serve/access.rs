//! Who may use the server.
//!
//! With a key, whoever has it may. Without one, any web page that the user has open could: it may post to
//! loopback, and by pointing its own name there it may read the answers too. A browser tells on such a
//! page in the `Origin` and `Host` headers.

use crate::serve::failure::{Failure, Result};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use std::net::IpAddr;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, CorsLayer};

/// No stranger can point these at loopback. The second is how a container names its host.
const LOCAL_NAMES: [&str; 3] = ["localhost", "host.docker.internal", "host.containers.internal"];

#[derive(Clone)]
pub struct Access {
    pub api_key: Option<String>,
    /// Whether the server listens on loopback alone.
    pub is_local: bool,
    /// The user's own names for it.
    pub hosts: Vec<String>,
    /// The sites whose pages may use it, as a browser writes them.
    pub origins: Vec<String>,
}

fn address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

impl Access {
    pub fn check(&self, headers: &HeaderMap) -> Result<()> {
        let Some(key) = &self.api_key else { return self.check_browser(headers) };
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, token) = value.as_bytes().split_at_checked("Bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token)
        });
        let mut given =
            bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        let is_right = given.any(|token| token.ct_eq(key.trim().as_bytes()).into());
        let wrong = || Failure::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong");
        is_right.then_some(()).ok_or_else(|| wrong().code("invalid_api_key"))
    }

    /// The first that is not a scheme and a host, with or without a port.
    pub fn bad_origin(&self) -> Option<&String> {
        let is_origin = |text: &str| {
            let rebuilt = |uri: Uri| Some(format!("{}://{}", uri.scheme()?, uri.authority()?));
            !text.contains(['*', '@'])
                && text.parse().ok().and_then(rebuilt).is_some_and(|rebuilt| rebuilt == text)
        };
        self.origins.iter().find(|origin| !is_origin(origin))
    }

    /// It answers a browser's preflight, which has no key, by itself.
    pub fn cors(&self) -> Option<CorsLayer> {
        let origins =
            Vec::from_iter(self.origins.iter().flat_map(|origin| HeaderValue::from_str(origin)));
        let layer = CorsLayer::new()
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request());
        (!origins.is_empty()).then(|| layer.allow_origin(origins))
    }

    fn check_browser(&self, headers: &HeaderMap) -> Result<()> {
        let parsed = |name| {
            headers.get(name).map(|value| Uri::try_from(value.as_bytes()).unwrap_or_default())
        };
        let refusal = |problem: &str| Err(Failure::new(StatusCode::FORBIDDEN, problem));
        let is_allowed = headers
            .get(header::ORIGIN)
            .is_some_and(|origin| self.origins.iter().any(|own| origin == own));
        if let Some(origin) = parsed(header::ORIGIN).filter(|_| !is_allowed) {
            // Desktop programs and browser extensions have schemes of their own.
            let is_page = matches!(origin.scheme_str(), None | Some("http" | "https"));
            let is_own =
                |host| self.is_named(host) || address(host).is_some_and(|ip| ip.is_loopback());
            if is_page && !origin.host().is_some_and(is_own) {
                return refusal(
                    "the request's Origin is another site. Start the server with --allow-origin for that site",
                );
            }
        }
        let is_own = |host: &str| self.is_named(host) || address(host).is_some();
        match parsed(header::HOST) {
            Some(host) if self.is_local && !host.host().is_some_and(is_own) => refusal(
                "the request's Host is not this machine. Start the server with --allow-host for that name, or with --api-key",
            ),
            _ => Ok(()),
        }
    }

    fn is_named(&self, host: &str) -> bool {
        let mut names = LOCAL_NAMES.into_iter().chain(self.hosts.iter().map(String::as_str));
        names.any(|name| name.eq_ignore_ascii_case(host))
    }
}
