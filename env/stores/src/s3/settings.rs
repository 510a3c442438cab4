//! Where S3 is and who we are to it, and the two clients that are made from that.
//!
//! Instance metadata is the last link of the credential chain and is asked for nothing else, not even the region, so a
//! node with keys in its variables or its profile never contacts it.

use std::sync::Arc;
use std::time::Duration;

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_sdk_s3::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};
use aws_sdk_s3::config::retry::RetryConfig as SdkRetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{IdentityCache, RequestChecksumCalculation};
use aws_types::service_config::ServiceConfigKey;
use object_store::aws::{AmazonS3, AmazonS3Builder, Checksum};
use object_store::{BackoffConfig, RetryConfig};
use tidelog_node::bucket::BucketError;
use tidelog_proto::units::quoted;
use url::Url;

use super::credentials::Keys;
use super::transport::{CONNECT_DEADLINE, Trust};
use crate::failure::root_cause;

pub(super) const DEFAULT_REGION: &str = "us-east-1";

/// No pause starts later than this after the first attempt. Callers outlast a longer outage, and can report it.
const RETRY_WINDOW: Duration = Duration::from_secs(8);

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The SDK counts attempts and not time. With these, it pauses for at most 3.1 s in all.
const SDK_ATTEMPTS: u32 = 6;

/// An S3 server and a key to it.
#[derive(Clone, derive_more::Debug)]
pub struct S3Access {
    /// Such as `http://127.0.0.1:9000`.
    pub endpoint: String,
    /// Such as `us-east-1`.
    pub region: String,
    /// The public half of the key.
    #[debug(skip)]
    pub access_key_id: String,
    /// The secret half.
    #[debug(skip)]
    pub secret_access_key: String,
}

pub(super) struct Settings {
    /// Without one, the server is Amazon's for the region.
    pub(super) endpoint: Option<String>,
    pub(super) region: String,
    pub(super) keys: Keys,
    trust: Trust,
    /// Which of Amazon's endpoints for the region it is.
    uses_fips: bool,
    uses_dual_stack: bool,
    /// Object Lock requires it. A few other servers refuse it.
    sends_checksums: bool,
}

impl Settings {
    pub(super) fn given(access: &S3Access) -> Result<Self, BucketError> {
        let keys = Credentials::new(&access.access_key_id, &access.secret_access_key, None, None, "given");
        Self::checked(Some(&access.endpoint), &access.region, SharedCredentialsProvider::new(keys))
    }

    pub(super) async fn from_environment() -> Result<Self, BucketError> {
        let is_set = |name| std::env::var(name).is_ok_and(|value| !value.trim().is_empty());
        // The chain would pass over half a key, and go on under some other identity.
        if is_set("AWS_ACCESS_KEY_ID") != is_set("AWS_SECRET_ACCESS_KEY") {
            let problem = "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set; set both, or neither";
            return Err(BucketError::Refused(problem.into()));
        }
        let configured = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
            .or_else(ProfileFileRegionProvider::new());
        let region = configured.region().await.filter(|region| !region.as_ref().is_empty());
        let region = region.unwrap_or(Region::from_static(DEFAULT_REGION));
        let bundle = std::env::var("AWS_CA_BUNDLE").ok().filter(|path| !path.is_empty());
        let trust = bundle.as_deref().map(Trust::in_bundle).transpose()?.unwrap_or_default();
        let (client, own_region) = (trust.sdk_client(true), region.clone());
        let load = move || {
            aws_config::defaults(BehaviorVersion::latest())
                .http_client(client.clone())
                .region(own_region.clone())
                .load()
        };
        let config = load().await;
        // A chain reads its files only once, so each load has a new one.
        let chain = provide_credentials_fn(move || {
            let loading = load();
            async move {
                let chain = loading.await.credentials_provider().expect("the loader falls back on the default chain");
                chain.provide_credentials().await
            }
        });
        Ok(Self {
            trust,
            uses_fips: config.use_fips().unwrap_or(false),
            uses_dual_stack: config.use_dual_stack().unwrap_or(false),
            sends_checksums: config.request_checksum_calculation() != Some(RequestChecksumCalculation::WhenRequired),
            ..Self::checked(
                configured_endpoint(&config).as_deref(),
                region.as_ref(),
                SharedCredentialsProvider::new(chain),
            )?
        })
    }

    /// object_store panics on what cannot be part of a request.
    fn checked(endpoint: Option<&str>, region: &str, source: SharedCredentialsProvider) -> Result<Self, BucketError> {
        if !(1..=63).contains(&region.len()) || !made_of(region, "-_") {
            let problem = format!("{} is not a region such as eu-west-1; correct AWS_REGION", quoted(region));
            return Err(BucketError::Refused(problem));
        }
        let endpoint = endpoint.map(checked_endpoint).transpose()?;
        let (region, keys, trust) = (region.to_owned(), Keys::new(source), Trust::default());
        Ok(Self { endpoint, region, keys, trust, uses_fips: false, uses_dual_stack: false, sends_checksums: true })
    }

    /// The bucket's URL. Among Amazon's, the SDK's rules choose, which know China, GovCloud, FIPS and IPv6.
    async fn url_of(&self, bucket: &str) -> Result<String, BucketError> {
        if let Some(endpoint) = &self.endpoint {
            return Ok(format!("{endpoint}/{bucket}"));
        }
        let place = Params::builder().bucket(bucket).region(&self.region);
        let place = place.use_fips(self.uses_fips).use_dual_stack(self.uses_dual_stack).build();
        let found = DefaultResolver::new().resolve_endpoint(&place.expect("all else has a default")).await;
        found.map(|endpoint| endpoint.url().to_owned()).map_err(|error| {
            let why = root_cause(&*error);
            BucketError::Refused(format!("S3 has no such endpoint: {why}; check AWS_REGION and AWS_USE_FIPS_ENDPOINT"))
        })
    }

    fn uses_tls(&self) -> bool {
        self.endpoint.as_ref().is_none_or(|endpoint| endpoint.starts_with("https:"))
    }

    pub(super) async fn object_store(&self, bucket: &str) -> Result<AmazonS3, BucketError> {
        // It fails only if the process has a provider already.
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, and is the build's one provider")]
        drop(rustls::crypto::ring::default_provider().install_default());
        let failed = |error: object_store::Error| {
            let why = root_cause(&error);
            BucketError::Refused(format!("cannot make a client for S3: {why}; check the system's CA certificates"))
        };
        let options = self.trust.object_store_options(self.uses_tls()).map_err(failed)?;
        let backoff = BackoffConfig { init_backoff: FIRST_PAUSE, max_backoff: LONGEST_PAUSE, base: 3.0 };
        let builder = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_region(&self.region)
            // Whatever the style of the URL, this has it used as it is.
            .with_virtual_hosted_style_request(true)
            .with_endpoint(self.url_of(bucket).await?)
            .with_credentials(Arc::new(self.keys.clone()))
            .with_client_options(options)
            .with_retry(RetryConfig { backoff, max_retries: usize::MAX, retry_timeout: RETRY_WINDOW })
            // Not every server has it, and those that do bury errors in a success.
            .with_disable_bulk_delete(true)
            // TLS guards a body on its way. Without it, only the signature's hash does.
            .with_unsigned_payload(self.uses_tls());
        let builder = if self.sends_checksums { builder.with_checksum_algorithm(Checksum::SHA256) } else { builder };
        builder.build().map_err(failed)
    }

    pub(super) fn sdk_client(&self) -> aws_sdk_s3::Client {
        let retries = SdkRetryConfig::standard().with_max_attempts(SDK_ATTEMPTS).with_initial_backoff(FIRST_PAUSE);
        let deadlines =
            TimeoutConfig::builder().connect_timeout(CONNECT_DEADLINE).operation_timeout(RETRY_WINDOW + LONGEST_PAUSE);
        let mut config = aws_sdk_s3::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .http_client(self.trust.sdk_client(self.uses_tls()))
            .use_fips(self.uses_fips && self.endpoint.is_none())
            .use_dual_stack(self.uses_dual_stack && self.endpoint.is_none())
            .region(Region::new(self.region.clone()))
            .credentials_provider(self.keys.clone())
            .identity_cache(IdentityCache::no_cache())
            .retry_config(retries)
            .timeout_config(deadlines.build())
            .force_path_style(self.endpoint.is_some());
        config.set_endpoint_url(self.endpoint.clone());
        aws_sdk_s3::Client::from_conf(config.build())
    }
}

/// `AWS_ENDPOINT_URL_S3` or the profile's `services` section, else `AWS_ENDPOINT_URL` or the profile's `endpoint_url`.
fn configured_endpoint(config: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder().service_id("S3").env("AWS_ENDPOINT_URL").profile("endpoint_url").build();
    let for_s3 = config.service_config()?.load_config(key.expect("the key has all three parts"));
    // The SDK drops a malformed variable with a warning, and the data would go to Amazon.
    let malformed = std::env::var("AWS_ENDPOINT_URL").ok().filter(|given| checked_endpoint(given).is_err());
    [for_s3, malformed, config.endpoint_url().map(str::to_owned)].into_iter().flatten().find(|given| !given.is_empty())
}

fn checked_endpoint(given: &str) -> Result<String, BucketError> {
    let usable = |url: &Url| {
        matches!(url.scheme(), "http" | "https") && url.as_str().len() <= 1024 && made_of(url.as_str(), "-_.~:/[]")
    };
    match Url::parse(given).ok().filter(usable) {
        Some(url) => Ok(url.as_str().trim_end_matches('/').to_owned()),
        None => Err(BucketError::Refused(format!(
            "{} is not an endpoint such as http://127.0.0.1:9000; correct AWS_ENDPOINT_URL",
            quoted(given)
        ))),
    }
}

fn made_of(text: &str, punctuation: &str) -> bool {
    text.chars().all(|letter| letter.is_ascii_alphanumeric() || punctuation.contains(letter))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Nothing is sent.
    async fn url(bucket: &str, region: &str, (uses_fips, uses_dual_stack): (bool, bool)) -> String {
        let keys = SharedCredentialsProvider::new(Credentials::new("id", "secret", None, None, "test"));
        let settings = Settings { uses_fips, uses_dual_stack, ..Settings::checked(None, region, keys).unwrap() };
        settings.url_of(bucket).await.unwrap_or_else(|error| error.to_string())
    }

    #[tokio::test]
    async fn each_of_amazons_partitions_and_variants_has_its_own_host() {
        let (plain, fips, dual_stack) = ((false, false), (true, false), (false, true));
        assert_eq!(url("logs", "eu-west-1", plain).await, "https://logs.s3.eu-west-1.amazonaws.com");
        assert_eq!(url("logs.eu", "eu-west-1", plain).await, "https://s3.eu-west-1.amazonaws.com/logs.eu");
        assert_eq!(url("logs", "cn-north-1", plain).await, "https://logs.s3.cn-north-1.amazonaws.com.cn");
        assert_eq!(url("logs", "us-gov-west-1", fips).await, "https://logs.s3-fips.us-gov-west-1.amazonaws.com");
        assert_eq!(url("logs", "eu-west-1", dual_stack).await, "https://logs.s3.dualstack.eu-west-1.amazonaws.com");
        assert!(url("logs", "cn-north-1", fips).await.contains("does not support FIPS"));
    }
}
