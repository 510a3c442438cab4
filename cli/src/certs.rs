//! `tidelog certs`: an authority for a cluster, and certificates for its nodes.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData};
use tidelog_env::Env;
use tidelog_node::tls::NODE_NAME;
use tidelog_proto::check_name;

use crate::output::print;

const EXAMPLES: &str = "\
Examples:
  tidelog certs --dir certs localhost
  tidelog certs --dir certs a.internal b.internal c.internal
  tidelog certs --dir certs --days 90 'brokers=*.tidelog.svc,10.0.0.7'";

const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_DAYS: u32 = 20 * 365;

/// So that a node can be reached from its own machine.
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

const SECRET: u32 = 0o600;
const PUBLIC: u32 = 0o644;

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct CertsArgs {
    /// Where the authority is, or is to be made; each node gets a folder there for its --tls-dir
    #[arg(long, value_name = "DIR", default_value = "./tidelog-certs")]
    dir: PathBuf,
    /// How long the nodes' certificates are valid; run the command again to renew them
    #[arg(long, value_name = "N", default_value = "365", value_parser = clap::value_parser!(u32).range(1..=3650))]
    days: u32,
    /// A node's folder, and the hosts by which clients call it [default: the folder's name]
    #[arg(value_name = "NODE[=HOST,...]", required = true, value_parser = parse_node)]
    nodes: Vec<Node>,
}

#[derive(Clone)]
struct Node {
    name: String,
    hosts: Vec<String>,
}

impl CertsArgs {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let (authority, key) = self.authority()?;
        let issuer = Issuer::from_ca_cert_pem(&authority, key).context("ca.crt is not a certificate")?;
        for Node { name, hosts } in &self.nodes {
            let names = hosts.iter().map(String::as_str).chain(LOOPBACK).chain([NODE_NAME]);
            let mut params = valid_for(self.days, name, names.map(str::to_owned).collect())?;
            params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            params.extended_key_usages = vec![ServerAuth, ClientAuth];
            params.use_authority_key_identifier_extension = true;
            let (key, folder) = (KeyPair::generate()?, self.dir.join(name));
            // An operator who is changing authorities has put both in there.
            let trusted = fs::read_to_string(folder.join("ca.crt")).ok().filter(|both| both.contains(&authority));
            write(&folder.join("ca.crt"), trusted.as_ref().unwrap_or(&authority), PUBLIC)?;
            write(&folder.join("tls.key"), &key.serialize_pem(), SECRET)?;
            write(&folder.join("tls.crt"), &params.signed_by(&key, &issuer)?.pem(), PUBLIC)?;
            print(format_args!("--tls-dir {}  for {}", folder.display(), hosts.join(", ")))?;
        }
        let (certificate, key) = (self.dir.join("ca.crt"), self.dir.join("ca.key"));
        print(format_args!("Give clients --tls-ca {}. Keep {} away from nodes.", certificate.display(), key.display()))
    }

    /// The certificate and the key that are there, or new ones.
    fn authority(&self) -> anyhow::Result<(String, KeyPair)> {
        let [certificate, key] = ["ca.crt", "ca.key"].map(|name| self.dir.join(name));
        if !certificate.exists() && !key.exists() {
            let pair = KeyPair::generate()?;
            let name = format!("Tidelog authority {:08x}", Env::real().random.next_u64() as u32);
            let mut params = valid_for(AUTHORITY_DAYS, &name, Vec::new())?;
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
            write(&key, &pair.serialize_pem(), SECRET)?;
            write(&certificate, &params.self_signed(&pair)?.pem(), PUBLIC)?;
        }
        let read = |path: &Path| {
            let advice = || format!("cannot read {}; an authority needs both ca.crt and ca.key", path.display());
            fs::read_to_string(path).with_context(advice)
        };
        let pair =
            KeyPair::from_pem(&read(&key)?).with_context(|| format!("{} is not a PKCS #8 key", key.display()))?;
        let pem = read(&certificate)?;
        if !holds_key(&pem, &pair) {
            bail!("{} is not the certificate of {}", certificate.display(), key.display());
        }
        Ok((pem, pair))
    }
}

fn holds_key(certificate: &str, key: &KeyPair) -> bool {
    use rustls::pki_types::CertificateDer;
    use rustls::pki_types::pem::PemObject;

    let der = CertificateDer::from_pem_slice(certificate.as_bytes());
    der.is_ok_and(|der| der.windows(key.der_bytes().len()).any(|part| part == key.der_bytes()))
}

/// It starts a day ago, for the sake of clocks that are behind.
fn valid_for(days: u32, name: &str, hosts: Vec<String>) -> anyhow::Result<CertificateParams> {
    let (mut params, now) = (CertificateParams::new(hosts)?, Env::real().clock.now());
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + DAY * days).into());
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

/// A running node may read the file at any moment, so it is replaced whole.
fn write(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let replace = || {
        let folder = path.parent().expect("it is a file in a folder");
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        anyhow::Ok(file.persist(path).map(drop)?)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

fn parse_node(text: &str) -> Result<Node, String> {
    let (name, hosts) = text.split_once('=').unwrap_or((text, text));
    check_name("node", name).map_err(|error| error.message)?;
    let hosts = hosts.split(',').map(|host| {
        let host = host.trim().trim_matches(['[', ']']);
        match rustls::pki_types::ServerName::try_from(host.strip_prefix("*.").unwrap_or(host)) {
            Ok(_) => Ok(host.to_owned()),
            Err(_) => Err(format!("{host:?} is neither a host name nor an IP address; leave any port out")),
        }
    });
    Ok(Node { name: name.to_owned(), hosts: hosts.collect::<Result<_, _>>()? })
}
