//! The URLs and ARNs of queues. Only the name in one counts, so those that an application has from AWS keep working.

use http::header::HOST;
use http::request::Parts;
use http::uri::Authority;
use tidelog_env::network::Peer;
use tidelog_node::server::Remote;

use crate::signature::Authorization;

/// A cluster is one account.
const ACCOUNT: &str = "000000000000";

const DEFAULT_REGION: &str = "us-east-1";

/// Answers repeat a caller's host and ARNs, up to a thousand times.
const ADDRESS_BYTES: usize = 1 << 10;

/// Where a caller stands.
pub(crate) struct Addresses<'a> {
    scheme: &'static str,
    host: &'a str,
    region: &'a str,
}

impl<'a> Addresses<'a> {
    pub(crate) fn of(head: &'a Parts, remote: &Remote) -> Self {
        let is_proxied_tls = head.headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
        Self {
            scheme: if remote.peer != Peer::Unverified || is_proxied_tls { "https" } else { "http" },
            host: host(head).filter(|host| host.len() <= ADDRESS_BYTES).unwrap_or("localhost"),
            region: Authorization::of(head).map_or(DEFAULT_REGION, |it| it.region),
        }
    }

    pub(crate) fn url(&self, queue: &str) -> String {
        format!("{}://{}/{ACCOUNT}/{queue}", self.scheme, self.host)
    }

    pub(crate) fn arn(&self, queue: &str) -> String {
        format!("arn:aws:sqs:{}:{ACCOUNT}:{queue}", self.region)
    }
}

/// What the caller has called the broker.
pub(crate) fn host(head: &Parts) -> Option<&str> {
    head.uri.authority().map(Authority::as_str).or_else(|| head.headers.get(HOST)?.to_str().ok())
}

pub(crate) fn name_in_url(url: &str) -> &str {
    url.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

/// The name in `/ACCOUNT/NAME`.
pub(crate) fn name_in_path(path: &str) -> Option<&str> {
    let (account, name) = path.strip_prefix('/')?.split_once('/')?;
    (account.len() == ACCOUNT.len() && account.bytes().all(|byte| byte.is_ascii_digit())).then(|| name_in_url(name))
}

pub(crate) fn name_in_arn(arn: &str) -> Option<&str> {
    match Vec::from_iter(arn.splitn(6, ':'))[..] {
        ["arn", _, "sqs", _, _, name] if arn.len() <= ADDRESS_BYTES => Some(name),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arn_names_a_queue_in_any_region_and_account_unless_it_is_absurdly_long() {
        assert_eq!(name_in_arn("arn:aws-cn:sqs:cn-north-1:123456789012:jobs.fifo"), Some("jobs.fifo"));
        let long = format!("arn:aws:sqs:{}:1:jobs", "x".repeat(ADDRESS_BYTES));
        assert_eq!(["jobs", "arn:aws:sns:us-east-1:1:jobs", &long].map(name_in_arn), [None; 3]);
    }
}
