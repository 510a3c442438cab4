//! What a certificate says of its holder.

use rustls::pki_types::CertificateDer;
use tidelog_env::network::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{NameConstraints, SubjectAltName};

const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");

/// `None` if it cannot be read. Nothing is verified here.
///
/// Constraints on one kind of name leave the other kinds free, so none may pass for another. A common name can pass for
/// any, and counts only if neither the chain nor a root has constraints.
pub(super) fn describe(chain: &[CertificateDer<'_>], is_root_constrained: bool) -> Option<Certificate> {
    let read = |der: &CertificateDer<'_>| Some(x509_cert::Certificate::from_der(der).ok()?.tbs_certificate);
    let chain: Vec<_> = chain.iter().map(read).collect::<Option<_>>()?;
    let leaf = chain.first()?;
    let mut names = Vec::new();
    for name in leaf.get::<SubjectAltName>().ok()?.map_or_else(Vec::new, |(_, names)| names.0) {
        match name {
            GeneralName::DnsName(it) if !it.as_str().contains([':', '@']) => {
                names.extend([it.as_str().to_ascii_lowercase(), it.to_string()]);
            }
            GeneralName::UniformResourceIdentifier(it) if it.as_str().contains(':') => names.push(it.to_string()),
            GeneralName::Rfc822Name(it) if it.as_str().contains('@') && !it.as_str().contains(':') => {
                names.push(it.to_string());
            }
            _ => {}
        }
    }
    if !is_root_constrained && chain.iter().all(|it| matches!(it.get::<NameConstraints>(), Ok(None))) {
        let common = leaf.subject.0.iter().flat_map(|part| part.0.iter()).filter(|it| it.oid == COMMON_NAME);
        names.extend(common.filter_map(|it| String::from_utf8(it.value.value().to_vec()).ok()));
    }
    let end = chain.iter().map(|it| it.validity.not_after.to_unix_duration()).min()?;
    Some(Certificate { names, expires_at: end.as_secs().try_into().ok()? })
}
