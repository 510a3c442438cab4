//! TLS, as libpq's `sslmode`, `sslrootcert`, `sslcert` and `sslkey` ask for it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::TlsConnector;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc5912 as oid;

use super::Socket;
use super::conninfo::Parameters;

type Certificates = Vec<CertificateDer<'static>>;

pub(super) struct Tls {
    pub(super) mode: SslMode,
    config: ClientConfig,
}

impl Tls {
    pub(super) fn new(given: &Parameters, home: Option<&Path>) -> Result<Self, String> {
        let file = |name, usual: &str| {
            let usual = home.map(|home| home.join(".postgresql").join(usual)).filter(|path| path.exists());
            given.get(name).map(PathBuf::from).or(usual)
        };
        let roots = file("sslrootcert", "root.crt");
        let wants_system = roots.as_deref() == Some(Path::new("system"));
        let sslmode = given.get("sslmode").map_or(if wants_system { "verify-full" } else { "prefer" }, String::as_str);
        let mode = match sslmode {
            "disable" => SslMode::Disable,
            "allow" | "prefer" => SslMode::Prefer,
            "require" | "verify-ca" | "verify-full" => SslMode::Require,
            _ => return Err("`sslmode` must be disable, allow, prefer, require, verify-ca or verify-full".into()),
        };
        let trusted = match (sslmode, roots.filter(|_| !wants_system)) {
            ("disable", _) => None,
            (_, Some(path)) => Some(certificates(&path)?),
            ("verify-full", None) => Some(rustls_native_certs::load_native_certs().certs),
            // Anybody can get some certificate from a public authority.
            (_, None) if sslmode == "verify-ca" || wants_system => {
                return Err(format!("sslmode={sslmode} needs a file as `sslrootcert`; name one, or use verify-full"));
            }
            (_, None) => None,
        };

        #[expect(deprecated, reason = "ring has no post-quantum key exchange, and is the build's one provider")]
        let provider = ring::default_provider();
        let verifier = Verifier::new(trusted, sslmode == "verify-full", provider.signature_verification_algorithms);
        let builder = ClientConfig::builder_with_provider(Arc::new(provider)).with_safe_default_protocol_versions();
        let builder = builder.expect("ring has them").dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let config = match (file("sslcert", "postgresql.crt"), file("sslkey", "postgresql.key")) {
            (Some(chain), Some(key)) => {
                let key = PrivateKeyDer::from_pem_file(&key)
                    .map_err(|why| format!("cannot read an unencrypted PEM key from {}: {why}", key.display()))?;
                let config = builder.with_client_auth_cert(certificates(&chain)?, key);
                config.map_err(|why| format!("`sslcert` and `sslkey` cannot be used together: {why}"))?
            }
            (Some(_), None) => return Err("`sslcert` needs its key; name that with `sslkey` or PGSSLKEY".into()),
            (None, _) => builder.with_no_client_auth(),
        };
        Ok(Self { mode, config })
    }

    /// What shakes hands for `tokio-postgres` with the server of this name.
    pub(super) fn connector(&self, name: &str) -> <MakeRustlsConnect as MakeTlsConnect<Socket>>::TlsConnect {
        let Ok(connector) =
            MakeTlsConnect::<Socket>::make_tls_connect(&mut MakeRustlsConnect::new(self.config.clone()), name);
        connector
    }

    /// Shakes hands with the server of this name. Also returns what binds a login to its certificate.
    pub(super) async fn handshake(&self, name: &str, socket: Socket) -> io::Result<(Socket, Option<Vec<u8>>)> {
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let stream = TlsConnector::from(Arc::new(self.config.clone())).connect(name, socket).await?;
        let binding = stream.get_ref().1.peer_certificates().and_then(|chain| end_point(chain.first()?));
        Ok((Box::new(stream), binding))
    }
}

/// The binding `tls-server-end-point`: the certificate under the hash function of its own signature.
fn end_point(certificate: &[u8]) -> Option<Vec<u8>> {
    match Certificate::from_der(certificate).ok()?.signature_algorithm.oid {
        oid::SHA_256_WITH_RSA_ENCRYPTION | oid::ECDSA_WITH_SHA_256 => Some(Sha256::digest(certificate).to_vec()),
        oid::SHA_384_WITH_RSA_ENCRYPTION | oid::ECDSA_WITH_SHA_384 => Some(Sha384::digest(certificate).to_vec()),
        oid::SHA_512_WITH_RSA_ENCRYPTION | oid::ECDSA_WITH_SHA_512 => Some(Sha512::digest(certificate).to_vec()),
        _ => None,
    }
}

fn certificates(path: &Path) -> Result<Certificates, String> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Certificates, _>>) {
        Ok(found) if found.is_empty() => Err(format!("{} holds no certificate in PEM form", path.display())),
        read => read.map_err(|why| format!("cannot read certificates from {}: {why}", path.display())),
    }
}

/// Checks as much of a server's certificate as `sslmode` asks for.
#[derive(Debug)]
struct Verifier {
    /// Without them, any certificate will do.
    trusted: Option<Certificates>,
    roots: RootCertStore,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn new(trusted: Option<Certificates>, checks_name: bool, algorithms: WebPkiSupportedAlgorithms) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().flatten().cloned());
        Self { trusted, roots, checks_name, algorithms }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(trusted) = &self.trusted {
            let parsed = ParsedCertificate::try_from(certificate)?;
            // A self-signed certificate that is its own root is common, and no valid chain.
            if !trusted.contains(certificate) {
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    &self.roots,
                    intermediates,
                    now,
                    self.algorithms.all,
                )?;
            }
            if self.checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
