//! HTTP requests as plain curl sends them: no content type, and any status is an answer.

use serde_json::Value;
use ureq::http::{HeaderMap, Request};

use crate::PATIENCE;

/// An HTTP answer.
#[derive(Debug)]
pub struct Reply {
    /// Such as 200.
    pub status: u16,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its body.
    pub text: String,
}

impl Reply {
    /// Asserts the status, and returns the body as JSON, or null if it is empty.
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        if self.text.is_empty() { Value::Null } else { serde_json::from_str(&self.text).unwrap() }
    }

    /// The value of a series in an answer of `/metrics`, such as `tidelog_group_members{group="g"}`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        self.text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}

/// Sends one request to `HOST:PORT` on a connection of its own. An error means that no answer came.
pub fn request(address: &str, method: &str, path: &str, body: &[u8]) -> Result<Reply, ureq::Error> {
    request_with(address, method, path, &[], body)
}

/// The same, with headers.
pub fn request_with(
    address: &str,
    method: &str,
    path: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> Result<Reply, ureq::Error> {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).timeout_global(Some(PATIENCE));
    let agent = config.build().new_agent();
    let request = Request::builder().method(method).uri(format!("http://{address}{path}"));
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let answer = if body.is_empty() { agent.run(request.body(())?) } else { agent.run(request.body(body)?) };
    let (head, mut body) = answer?.into_parts();
    let text = body.with_config().limit(u64::MAX).read_to_string()?;
    Ok(Reply { status: head.status.as_u16(), headers: head.headers, text })
}
