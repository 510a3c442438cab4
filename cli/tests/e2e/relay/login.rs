//! Passwords, TLS and the `PG*` variables, in the mode that logs in twice: for SQL and for replication.

use std::os::unix::fs::PermissionsExt;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::{Shop, insert};
use crate::harness::{Process, Sandbox, run};

fn write_secret(sandbox: &Sandbox, name: &str, content: &str) -> String {
    let path = sandbox.write(name, content);
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    path
}

fn parameters(name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::new([name.to_owned()]).unwrap();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut parameters = parameters(name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
}

#[test]
fn every_way_to_log_in_works_over_tls_and_a_wrong_one_says_why() {
    let mut shop = Shop::open("cdc");
    let (sandbox, ours) = (&shop.postgres.sandbox, authority("ours"));
    let (root, other_root) =
        (sandbox.write("root.crt", ours.pem()), sandbox.write("other.crt", authority("other").pem()));
    let issue = |name: &str| {
        let key = KeyPair::generate().unwrap();
        let certificate = parameters(name).signed_by(&key, &ours).unwrap().pem();
        (
            sandbox.write(&format!("{name}.crt"), certificate),
            write_secret(sandbox, &format!("{name}.key"), &key.serialize_pem()),
        )
    };
    let ((server_crt, server_key), (client_crt, client_key)) = (issue("db.test"), issue("by_certificate"));
    let passfile = write_secret(sandbox, "pgpass", "db.test:*:*:by_md5:hunter2\n");
    shop.sql.run(
        "CREATE ROLE relays; GRANT SELECT, DELETE ON tidelog_outbox TO relays;
         GRANT SELECT, INSERT, UPDATE ON tidelog_outboxes TO relays;
         GRANT SELECT, INSERT, UPDATE, DELETE ON tidelog_aside TO relays;
         CREATE USER by_scram REPLICATION PASSWORD 'hunter2' IN ROLE relays;
         CREATE USER by_text REPLICATION PASSWORD 'hunter2' IN ROLE relays;
         CREATE USER by_certificate REPLICATION IN ROLE relays;
         CREATE USER unreplicated PASSWORD 'hunter2' IN ROLE relays;
         SET password_encryption = md5; CREATE USER by_md5 REPLICATION PASSWORD 'hunter2' IN ROLE relays",
    );
    let rules = ["by_md5 all md5", "by_text all password", "by_certificate all cert", "all all scram-sha-256"];
    let rules = rules.map(|rule| format!("hostssl all {rule}\n")).concat();
    sandbox.write("data/pg_hba.conf", format!("host all postgres all trust\n{rules}"));
    let files = format!("ssl_cert_file = '{server_crt}'\nssl_key_file = '{server_key}'\nssl_ca_file = '{root}'");
    shop.postgres.configure(&format!("ssl = on\n{files}"));
    shop.crash_postgres();

    let (address, port) = shop.postgres.address.split_once(':').unwrap();
    let relay = |variables: &[(&str, &str)]| {
        let mut command = shop.command(&["--exit-with-stdin"]);
        command.env_remove("TIDELOG_POSTGRES").env("HOME", shop.cluster.sandbox.path(""));
        command.envs([("PGHOST", "db.test"), ("PGHOSTADDR", address), ("PGPORT", port), ("PGDATABASE", "postgres")]);
        command.envs([("PGUSER", "by_scram"), ("PGPASSWORD", "hunter2"), ("PGSSLMODE", "verify-full")]);
        Process::start(command.env("PGSSLROOTCERT", &root).envs(variables.iter().copied()))
    };
    let logins: [&[(&str, &str)]; 5] = [
        &[("PGCHANNELBINDING", "require")],
        &[("PGHOST", "other.test"), ("PGSSLMODE", "verify-ca"), ("PGCHANNELBINDING", "disable")],
        &[("PGUSER", "by_md5"), ("PGPASSWORD", ""), ("PGPASSFILE", &passfile)],
        &[("PGUSER", "by_text"), ("PGSSLMODE", ""), ("PGSSLROOTCERT", "")],
        &[("PGUSER", "by_certificate"), ("PGSSLCERT", &client_crt), ("PGSSLKEY", &client_key)],
    ];
    for variables in logins {
        let mut relay = relay(variables);
        relay.wait_for_stderr("relaying");
        shop.sql.run(&insert("a"));
        shop.wait_drained();
        drop(relay);
        shop.sql.wait_until("NOT EXISTS (SELECT FROM pg_replication_slots WHERE active)");
    }
    assert_eq!(shop.published(), "a a a a a");

    for (variable, words) in [
        (("PGPASSWORD", "hunter22"), "PGPASSWORD"),
        (("PGPASSWORD", ""), "password missing"),
        (("PGHOST", "other.test"), "not valid for name"),
        (("PGSSLROOTCERT", &other_root), "UnknownIssuer"),
        (("PGSSLMODE", "disable"), "pg_hba.conf"),
        (("PGUSER", "unreplicated"), "ALTER ROLE ... REPLICATION"),
    ] {
        assert!(!relay(&[variable]).wait().failure(1, &[words]).stderr.contains("hunter2"));
    }
    run(shop.command(&[]).env("PGSSLROOTCERT", &passfile)).failure(2, &["holds no certificate"]);
}
