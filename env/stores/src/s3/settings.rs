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
use aws_credential_types::provider::SharedCredentialsProvider;
use aws_sdk_s3::config::retry::RetryConfig as SdkRetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{IdentityCache, SharedHttpClient};
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::Provider;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::{Builder, Connector};
use aws_types::service_config::ServiceConfigKey;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use tidelog_node::bucket::BucketError;
use tidelog_proto::units::quoted;
use url::Url;

use super::credentials::Keys;
use crate::failure::root_cause;

pub(super) const DEFAULT_REGION: &str = "us-east-1";

const CONNECT_DEADLINE: Duration = Duration::from_secs(3);

/// Of one attempt, with its body: enough for a part of 8 MiB at 300 kB/s.
const REQUEST_DEADLINE: Duration = Duration::from_secs(30);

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
    keys: Keys,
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
        let loader = aws_config::defaults(BehaviorVersion::latest()).http_client(http_client(true));
        let config = loader.region(region.clone()).load().await;
        let chain = config.credentials_provider().expect("the loader falls back on the default chain");
        Self::checked(configured_endpoint(&config).as_deref(), region.as_ref(), chain)
    }

    /// object_store panics on what cannot be part of a request.
    fn checked(endpoint: Option<&str>, region: &str, source: SharedCredentialsProvider) -> Result<Self, BucketError> {
        if !(1..=63).contains(&region.len()) || !made_of(region, "-_") {
            let problem = format!("{} is not a region such as eu-west-1; correct AWS_REGION", quoted(region));
            return Err(BucketError::Refused(problem));
        }
        let endpoint = endpoint.map(checked_endpoint).transpose()?;
        Ok(Self { endpoint, region: region.to_owned(), keys: Keys::new(source) })
    }

    fn uses_tls(&self) -> bool {
        self.endpoint.as_ref().is_none_or(|endpoint| endpoint.starts_with("https:"))
    }

    pub(super) fn object_store(&self, bucket: &str) -> Result<AmazonS3, BucketError> {
        // It fails only if the process has a provider already.
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, and is the build's one provider")]
        drop(rustls::crypto::ring::default_provider().install_default());
        let options = ClientOptions::new()
            .with_allow_http(!self.uses_tls())
            .with_no_system_certificates(!self.uses_tls())
            .with_connect_timeout(CONNECT_DEADLINE)
            .with_timeout(REQUEST_DEADLINE);
        let backoff = BackoffConfig { init_backoff: FIRST_PAUSE, max_backoff: LONGEST_PAUSE, base: 3.0 };
        let builder = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_region(&self.region)
            .with_credentials(Arc::new(self.keys.clone()))
            .with_client_options(options)
            .with_retry(RetryConfig { backoff, max_retries: usize::MAX, retry_timeout: RETRY_WINDOW })
            // Not every server has it, and those that do bury errors in a success.
            .with_disable_bulk_delete(true)
            // TLS guards a body on its way. Without it, only the signature's hash does.
            .with_unsigned_payload(self.uses_tls());
        let builder = match &self.endpoint {
            Some(endpoint) => builder.with_endpoint(endpoint),
            // Amazon's certificates cover a bucket as a host name only if it is one label.
            None => builder.with_virtual_hosted_style_request(!bucket.contains(['.', '_'])),
        };
        builder.build().map_err(|error| {
            let why = root_cause(&error);
            BucketError::Refused(format!("cannot make a client for S3: {why}; check the system's CA certificates"))
        })
    }

    pub(super) fn sdk_client(&self) -> aws_sdk_s3::Client {
        let retries = SdkRetryConfig::standard().with_max_attempts(SDK_ATTEMPTS).with_initial_backoff(FIRST_PAUSE);
        let deadlines =
            TimeoutConfig::builder().connect_timeout(CONNECT_DEADLINE).operation_timeout(RETRY_WINDOW + LONGEST_PAUSE);
        let mut config = aws_sdk_s3::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .http_client(http_client(self.uses_tls()))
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

/// The SDK's client, which heeds `HTTPS_PROXY` and its kin as object_store's does.
fn http_client(tls: bool) -> SharedHttpClient {
    Builder::new().build_with_connector_fn(move |settings, components| {
        let mut connector = Connector::builder().proxy_config(ProxyConfig::from_env());
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
        if tls { connector.tls_provider(Provider::Rustls(CryptoMode::Ring)).build() } else { connector.build_http() }
    })
}
