//! Signature Version 4, in the `Authorization` header. AWS's library signs the request again, and the two are compared.

use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use http::header::AUTHORIZATION;
use http::request::Parts;
use subtle::ConstantTimeEq;
use tidelog_broker_engine::access::{Authenticator, Caller, Signer};
use tidelog_node::server::Remote;
use tidelog_proto::Timestamp;

use crate::addresses;
use crate::fault::{Code, Faulty};
use crate::protocol::TARGET;

const DATE: &str = "x-amz-date";

/// How far a request's time may be from the broker's, and so for how long it can be replayed.
const SKEW: Duration = Duration::from_secs(15 * 60);

/// `AWS4-HMAC-SHA256 Credential=KEY/DAY/REGION/sqs/aws4_request, SignedHeaders=a;b, Signature=HEX`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Authorization<'a> {
    key_id: &'a str,
    pub(crate) region: &'a str,
    signed_headers: &'a str,
    signature: &'a str,
}

impl<'a> Authorization<'a> {
    pub(crate) fn of(head: &'a Parts) -> Option<Self> {
        Self::parse(head.headers.get(AUTHORIZATION)?.to_str().ok()?)
    }

    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        let fields = text.strip_prefix("AWS4-HMAC-SHA256 ")?.split(',');
        let field = |name: &str| fields.clone().find_map(|field| field.trim().strip_prefix(name)?.strip_prefix('='));
        let mut scope = field("Credential")?.rsplitn(5, '/');
        let (region, key_id) = (scope.nth(2)?, scope.nth(1)?);
        let is_plain = region.len() <= 64 && region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        is_plain.then_some(Self {
            key_id,
            region,
            signed_headers: field("SignedHeaders")?,
            signature: field("Signature")?,
        })
    }

    fn signs(&self, header: &str) -> bool {
        self.signed_headers.split(';').any(|name| name == header)
    }

    /// The signature that a request has under this secret.
    fn expected(&self, head: &Parts, body: &[u8], time: SystemTime, secret: &str) -> Option<String> {
        let identity = Credentials::new(self.key_id, secret, None, None, "token").into();
        let mut settings = SigningSettings::default();
        settings.excluded_headers = None;
        let parameters = SigningParams::builder().identity(&identity).region(self.region).name("sqs").time(time);
        let parameters = parameters.settings(settings).build().ok()?.into();

        let signed = head.headers.iter().filter(|(name, _)| self.signs(name.as_str()));
        let signed: Option<Vec<_>> = signed.map(|(name, value)| Some((name.as_str(), value.to_str().ok()?))).collect();
        let uri = format!("https://{}{}", addresses::host(head)?, head.uri.path_and_query()?);
        let request = SignableRequest::new(head.method.as_str(), uri, signed?.into_iter(), SignableBody::Bytes(body));
        Some(sign(request.ok()?, &parameters).ok()?.into_parts().1)
    }
}

/// Who calls, as far as the head of a request tells.
pub(crate) enum Claim<'a> {
    /// The broker asks no token.
    Open(Caller),
    Signed(Signer, Authorization<'a>, SystemTime),
}

impl<'a> Claim<'a> {
    /// Refuses all that it can before a stranger's body takes any memory.
    pub(crate) async fn of(
        authenticator: &Authenticator,
        remote: &Remote,
        head: &'a Parts,
        now: Timestamp,
    ) -> Faulty<Self> {
        if let Some(caller) = authenticator.without_token(remote) {
            return Ok(Self::Open(caller));
        }
        let (authorization, time) = read(head, now).inspect_err(|_| authenticator.count_refusal("unauthenticated"))?;
        Ok(Self::Signed(authenticator.with_access_key(remote, authorization.key_id).await?, authorization, time))
    }

    pub(crate) fn verify(self, head: &Parts, body: &[u8]) -> Faulty<Caller> {
        let (signer, authorization, time) = match self {
            Self::Open(caller) => return Ok(caller),
            Self::Signed(signer, authorization, time) => (signer, authorization, time),
        };
        let is_signed_by = |secret: &str| {
            let expected = authorization.expected(head, body, time, secret);
            expected.is_some_and(|it| it.as_bytes().ct_eq(authorization.signature.as_bytes()).into())
        };
        signer.verify(is_signed_by).ok_or_else(|| {
            Code::SignatureDoesNotMatch.saying(
                "The request's signature is not the one that its access key gives. Check the secret, and that no proxy \
                 changes the host or the path.",
            )
        })
    }
}

fn read(head: &Parts, now: Timestamp) -> Faulty<(Authorization<'_>, SystemTime)> {
    if !head.headers.contains_key(AUTHORIZATION) {
        let why = "This broker needs a signed request; `tidelog token access-key` prints credentials.";
        return Err(Code::MissingAuthenticationToken.saying(why));
    }
    let incomplete = |why: &str| Code::IncompleteSignature.saying(why);
    let authorization =
        Authorization::of(head).ok_or_else(|| incomplete("Authorization is not of Signature Version 4."))?;
    if !authorization.signs("host") || (head.headers.contains_key(TARGET) && !authorization.signs(TARGET)) {
        return Err(incomplete("Host and X-Amz-Target must be among the SignedHeaders."));
    }
    let time = head.headers.get(DATE).and_then(|text| {
        let civil = jiff::civil::DateTime::strptime("%Y%m%dT%H%M%SZ", text.as_bytes()).ok()?;
        jiff::tz::Offset::UTC.to_timestamp(civil).ok()
    });
    let time = time.ok_or_else(|| incomplete("X-Amz-Date must be a time such as 20270102T103000Z."))?;
    if time.as_millisecond().abs_diff(now.0) > SKEW.as_millis() as u64 {
        let why = format!("Signature expired: {time} is more than 15 minutes from the broker's time, {now}.");
        return Err(Code::SignatureDoesNotMatch.saying(why));
    }
    Ok((authorization, time.into()))
}
