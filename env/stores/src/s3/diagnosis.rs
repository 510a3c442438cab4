//! What a failed call to S3 means, and what to do about it. Both clients' errors come down to one [`Failure`].

use std::error::Error;

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::SdkError;
use tidelog_node::bucket::BucketError;

use super::credentials::Keys;
use crate::failure::{cause, cut_short, exists_already, not_found, root_cause, upload_gone};

/// The most of a server's own words that a message repeats.
const MAX_QUOTED_CHARS: usize = 200;

#[derive(Debug)]
pub(super) enum Failure {
    /// Before any request, as for want of credentials.
    Explained(BucketError),
    /// There was no answer, for this reason.
    Silence(String),
    Answer(Answer),
}

/// An answer that is no success. What it does not tell is empty.
#[derive(Debug, Default)]
pub(super) struct Answer {
    status: u16,
    code: String,
    message: String,
    /// Where the bucket is.
    region: String,
}

impl Answer {
    fn parse(status: u16, body: &str) -> Self {
        let element = |name: &str| {
            let text = body.split_once(&format!("<{name}>")).and_then(|(_, rest)| rest.split('<').next());
            text.unwrap_or_default().chars().filter(|letter| !letter.is_control()).take(MAX_QUOTED_CHARS).collect()
        };
        Self { status, code: element("Code"), message: element("Message"), region: element("Region") }
    }
}

impl Failure {
    /// Whether the server answered with this error code.
    pub(super) fn is(&self, code: &str) -> bool {
        matches!(self, Self::Answer(answer) if answer.code == code)
    }

    /// Takes the error code `harmless` for a success.
    pub(super) fn unless<T: Default>(self, harmless: &str) -> Result<T, Self> {
        if self.is(harmless) { Ok(T::default()) } else { Err(self) }
    }

    /// Whether the server would have said more, had the answer had a body.
    pub(super) fn lacks_detail(&self) -> bool {
        matches!(self, Self::Answer(Answer { status: 400..=404, code, .. }) if code.is_empty())
    }

    fn unanswered(error: &(dyn Error + 'static)) -> Self {
        cause(error).cloned().map_or_else(|| Self::Silence(root_cause(error)), Self::Explained)
    }
}

impl<E: Error + 'static> From<SdkError<E, HttpResponse>> for Failure {
    fn from(error: SdkError<E, HttpResponse>) -> Self {
        // The connection broke within the body, or else there is none to be had.
        let Some((response, body)) = error.raw_response().and_then(|raw| Some((raw, raw.body().bytes()?))) else {
            return Self::unanswered(&error);
        };
        let mut answer = Answer::parse(response.status().as_u16(), &String::from_utf8_lossy(body));
        if let Some(region) = response.headers().get("x-amz-bucket-region") {
            answer.region = region.chars().take(MAX_QUOTED_CHARS).collect();
        }
        Self::Answer(answer)
    }
}

/// object_store keeps the type that has the status and the body private, so they are read from its text.
impl From<&object_store::Error> for Failure {
    fn from(error: &object_store::Error) -> Self {
        let text = root_cause(error);
        let status = text.strip_prefix("Server returned non-2xx status code: ");
        match status.and_then(|rest| rest.get(..3)?.parse().ok()) {
            Some(status) => Self::Answer(Answer::parse(status, &text)),
            None if text.starts_with("Received redirect") => Self::Answer(Answer { status: 301, ..Answer::default() }),
            None => Self::unanswered(error),
        }
    }
}

/// What messages need to know of a store.
#[derive(Debug)]
pub(super) struct Target {
    pub(super) url: String,
    pub(super) bucket: String,
    pub(super) endpoint: Option<String>,
    pub(super) region: String,
    pub(super) keys: Keys,
}

impl Target {
    pub(super) fn explain_object_error(&self, error: &object_store::Error) -> BucketError {
        use object_store::Error::{AlreadyExists, InvalidPath, NotFound, NotImplemented, NotSupported};
        match (error, Failure::from(error)) {
            (NotFound { path, .. }, failure) if failure.is("NoSuchKey") => not_found(&self.url, path),
            (AlreadyExists { path, .. }, Failure::Answer(Answer { status: 304 | 412, .. })) => {
                exists_already(&self.url, path)
            }
            (InvalidPath { .. } | NotImplemented { .. } | NotSupported { .. }, _) => {
                BucketError::Refused(format!("cannot use the store {}: {error}", self.url))
            }
            (_, failure) => self.explain(failure),
        }
    }

    /// Never `NotFound`, which takes the server's word that the bucket is there and one object is not.
    pub(super) fn explain(&self, failure: Failure) -> BucketError {
        let Self { url, bucket, endpoint, region, keys } = self;
        let server = endpoint.clone().unwrap_or_else(|| format!("Amazon S3 in {region}"));
        let answer = match failure {
            Failure::Explained(error) => return error,
            Failure::Answer(answer) => answer,
            Failure::Silence(why) => {
                return BucketError::Unavailable(format!(
                    "cannot reach the store {url} at {server}: {why}; check AWS_ENDPOINT_URL, the network, and that \
                     the server runs"
                ));
            }
        };
        let Answer { status, code, message, region: home } = &answer;
        if matches!(status, 400 | 401 | 403) {
            keys.doubt();
        }
        let said = format!("{status} {code} {message}");
        let said = said.trim_end_matches([' ', '.']);
        let is_elsewhere = !home.is_empty() && home != region;
        let refusal = match (code.as_str(), status) {
            ("InvalidRange", _) | (_, 416) => return cut_short(url),
            ("NoSuchUpload", _) => return upload_gone(url),
            ("RequestTimeout" | "OperationAborted" | "ConditionalRequestConflict" | "BadDigest", _)
            | ("XAmzContentSHA256Mismatch" | "IncompleteBody", _)
            | (_, 408 | 429 | 500 | 502..) => {
                return BucketError::Unavailable(format!(
                    "the store {url} is unavailable: {server} answered {said}; check the server if it lasts"
                ));
            }
            ("NoSuchBucket", _) => {
                format!("the bucket {bucket} does not exist at {server}; create it, or correct --store")
            }
            ("BucketAlreadyExists", _) => format!("the bucket {bucket} is another account's; choose another name"),
            ("InvalidAccessKeyId", _) => {
                format!("{server} does not know the access key; correct AWS_ACCESS_KEY_ID, or the profile")
            }
            ("SignatureDoesNotMatch", _) => {
                "the secret does not belong to the access key; correct AWS_SECRET_ACCESS_KEY, or the profile".to_owned()
            }
            ("ExpiredToken" | "InvalidToken" | "InvalidTokenId" | "TokenRefreshRequired", _) => {
                "the session token is wrong or has expired; renew AWS_SESSION_TOKEN, or log in again".to_owned()
            }
            ("RequestTimeTooSkewed", _) => format!("this machine's clock is far from that of {server}; set it right"),
            ("AuthorizationHeaderMalformed" | "InvalidRegion", _) | (_, 301 | 307) if is_elsewhere => {
                format!("the bucket {bucket} is in the region {home}, not {region}; set AWS_REGION={home}")
            }
            ("IllegalLocationConstraintException" | "InvalidRegion", _) | (_, 301 | 307) => {
                format!("the bucket {bucket} is not in the region {region}; set AWS_REGION to the one that it is in")
            }
            ("AccessDenied", _) => format!(
                "access is denied ({said}); give the credentials s3:ListBucket, s3:ListBucketMultipartUploads, \
                 s3:GetObject, s3:PutObject, s3:DeleteObject and s3:AbortMultipartUpload, and under a KMS key \
                 kms:GenerateDataKey and kms:Decrypt"
            ),
            ("", _) => format!("{server} answered {said}, and not as S3 does; check AWS_ENDPOINT_URL"),
            _ => format!("{server} answered {said}"),
        };
        BucketError::Refused(format!("cannot use the store {url}: {refusal}"))
    }
}

#[cfg(test)]
mod tests {
    use aws_credential_types::Credentials;
    use aws_credential_types::provider::SharedCredentialsProvider;

    use super::*;

    fn explained(status: u16, body: &str) -> BucketError {
        let keys = Keys::new(SharedCredentialsProvider::new(Credentials::new("id", "secret", None, None, "test")));
        let target =
            Target { url: "s3://logs".into(), bucket: "logs".into(), endpoint: None, region: "us-east-1".into(), keys };
        target.explain(Failure::Answer(Answer::parse(status, body)))
    }

    #[test]
    fn answers_that_only_amazon_gives_have_their_remedies() {
        for (status, body, remedy) in [
            (301, "<Code>PermanentRedirect</Code>", "set AWS_REGION to"),
            (400, "<Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region>", "AWS_REGION=eu-west-1"),
            (400, "<Code>ExpiredToken</Code>", "AWS_SESSION_TOKEN"),
            (403, "<Code>RequestTimeTooSkewed</Code>", "clock"),
            (403, "<Code>AccessDenied</Code>", "s3:PutObject"),
            (404, "<html>no such page</html>", "not as S3 does"),
        ] {
            assert!(matches!(explained(status, body), BucketError::Refused(why) if why.contains(remedy)), "{body}");
        }
        for (status, body) in [(503, "<Code>SlowDown</Code>"), (400, "<Code>RequestTimeout</Code>"), (502, "")] {
            assert!(matches!(explained(status, body), BucketError::Unavailable(_)), "{body}");
        }
    }
}
