//! The two clients' connections: whom they trust, and through which proxy they go.

use std::time::Duration;

use aws_sdk_s3::config::SharedHttpClient;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use object_store::{Certificate, ClientOptions};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tidelog_env::disk::{OsDisk, read_file};
use tidelog_node::bucket::BucketError;
use tidelog_proto::units::quoted;

pub(super) const CONNECT_DEADLINE: Duration = Duration::from_secs(3);

/// Of one attempt, with its body: enough for a part of 8 MiB at 300 kB/s.
const REQUEST_DEADLINE: Duration = Duration::from_secs(30);

/// Certificates that are trusted beside the system's.
#[derive(Clone, Default)]
pub(super) struct Trust {
    pem: Option<Vec<u8>>,
}

impl Trust {
    /// Those in the file that `AWS_CA_BUNDLE` names. The SDK would panic on a wrong one, so they are checked here.
    pub(super) fn in_bundle(path: &str) -> Result<Self, BucketError> {
        let wrong =
            |why: String| BucketError::Refused(format!("cannot use {}: {why}; correct AWS_CA_BUNDLE", quoted(path)));
        let pem = read_file(&OsDisk, path.as_ref()).map_err(|error| wrong(error.to_string()))?;
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(&pem) {
            let certificate = certificate.map_err(|error| wrong(error.to_string()))?;
            roots.add(certificate).map_err(|error| wrong(error.to_string()))?;
        }
        if roots.is_empty() {
            Err(wrong("it has no certificate in PEM".to_owned()))
        } else {
            Ok(Self { pem: Some(pem) })
        }
    }

    pub(super) fn object_store_options(&self, tls: bool) -> object_store::Result<ClientOptions> {
        let options = ClientOptions::new()
            .with_allow_http(!tls)
            .with_no_system_certificates(!tls)
            .with_connect_timeout(CONNECT_DEADLINE)
            .with_timeout(REQUEST_DEADLINE);
        let own = self.pem.as_deref().map(Certificate::from_pem_bundle).transpose()?;
        Ok(own.into_iter().flatten().fold(options, ClientOptions::with_root_certificate))
    }

    /// The SDK's client, which heeds `HTTPS_PROXY` and its kin as object_store's does.
    pub(super) fn sdk_client(&self, tls: bool) -> SharedHttpClient {
        let roots = self.pem.clone().into_iter().fold(TrustStore::default(), TrustStore::with_pem_certificate);
        let context = TlsContext::builder().with_trust_store(roots).build().expect("it takes any trust store");
        Builder::new().build_with_connector_fn(move |settings, components| {
            let mut connector = Connector::builder().proxy_config(ProxyConfig::from_env());
            connector.set_connector_settings(settings.cloned());
            connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
            match tls {
                true => connector.tls_provider(Provider::Rustls(CryptoMode::Ring)).tls_context(context.clone()).build(),
                false => connector.build_http(),
            }
        })
    }
}
