//! Serves the files of `broker/console`. The console is a client of REST like any other.

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};

const ROOT: &str = "/console/";

/// Each file's name and text.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/console.rs"));

/// Nothing is loaded from elsewhere, no string can become markup, and no other page can frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const LEADING_THERE: [&str; 2] = ["/", "/console"];

pub(super) fn serves(path: &str) -> bool {
    LEADING_THERE.contains(&path) || path.starts_with(ROOT)
}

pub(super) fn routes() -> Router {
    // Relative, so that it holds behind a proxy that adds a prefix.
    let redirects = LEADING_THERE.map(|path| (path.to_owned(), get(async || Redirect::temporary("console/"))));
    let files = FILES.iter().map(|&(name, text)| {
        let kind = match name.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/javascript; charset=utf-8",
        };
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ];
        (format!("{ROOT}{}", name.trim_end_matches("index.html")), get(async move || (headers, text)))
    });
    files.chain(redirects).fold(Router::new(), |router, (path, file)| router.route(&path, file))
}
