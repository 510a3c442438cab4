//! Expiry, rotation, SCRAM, OIDC and client certificates, with librdkafka, curl and the command line.

mod provider;

use std::process::Command;
use std::time::Duration;

use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};
use serde_json::{Value, json};

use self::provider::{AUDIENCE, Key, Provider};
use super::ADMIN;
use crate::harness::{Cluster, Process, in_repository, run, run_with_input, tidelog, tool, wait_until};
use crate::steps::cli;

/// What a client shows.
#[derive(Clone, Copy)]
enum Login<'a> {
    Bearer(&'a str),
    /// A file with the certificate and its key.
    Certificate(&'a str),
}

/// `tidelog dev` with TLS, a provider and an authority for clients. The topic `orders` has the message "paid".
struct Company {
    cluster: Cluster,
    provider: Provider,
    authority: Issuer<'static, KeyPair>,
}

impl Company {
    fn start() -> Self {
        let cluster = Cluster::plan_dev();
        let (sandbox, provider) = (&cluster.sandbox, Provider::start(&cluster.sandbox));
        run(&mut tidelog(["certs", "--dir", &sandbox.path("certs"), &format!("n={}", sandbox.host())])).success();
        let (mut fields, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        fields.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        // As some editors save it.
        sandbox.write("certs/n/clients.crt", format!("\u{feff}{}", fields.self_signed(&key).unwrap().pem()));
        let flags = [
            ("--tls-dir", sandbox.path("certs/n")),
            ("--admin-token-file", sandbox.write("admin.token", ADMIN)),
            ("--signing-key-file", sandbox.write("signing.key", "the-signing-key-of-this-test")),
            ("--oidc-issuer", provider.issuer.clone()),
            ("--oidc-audience", AUDIENCE.to_owned()),
        ];
        let cluster =
            flags.iter().fold(cluster, |cluster, (flag, value)| cluster.with_flag("dev", flag, value)).started();
        let company = Self { cluster, provider, authority: Issuer::new(fields, key) };
        run_with_input(&mut company.cli(Login::Bearer(ADMIN), "produce orders"), b"paid\n").success();
        company
            .administer("token create billing --consume orders --claim groups=billing --certificate billing.internal");
        company
    }

    fn trusted(&self) -> String {
        self.cluster.sandbox.path("certs/ca.crt")
    }

    /// A file with a client's certificate for `name` and its key.
    fn certificate(&self, name: &str, end_seconds: u64) -> String {
        let (mut fields, key) = (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        fields.distinguished_name = rcgen::DistinguishedName::new();
        fields.distinguished_name.push(rcgen::DnType::CommonName, "a client");
        fields.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(end_seconds);
        let pem = fields.signed_by(&key, &self.authority).unwrap().pem() + &key.serialize_pem();
        self.cluster.sandbox.write(&format!("{name}-{end_seconds}.pem"), pem)
    }

    fn cli(&self, login: Login, arguments: &str) -> Command {
        let mut command = cli(&self.cluster, arguments);
        command.env("TIDELOG_TLS_CA", self.trusted());
        match login {
            Login::Bearer(token) => command.env("TIDELOG_TOKEN", token),
            Login::Certificate(file) => command.args(["--tls-cert", file]),
        };
        command
    }

    #[track_caller]
    fn administer(&self, arguments: &str) -> String {
        run(&mut self.cli(Login::Bearer(ADMIN), arguments)).success().text().trim().to_owned()
    }

    /// It prints the answer, and then its status.
    fn curl(&self, path: &str, flags: [&str; 2]) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--noproxy", "*", "--write-out", " %{http_code}", "--cacert", &self.trusted()])
            .args(flags);
        curl.arg(format!("https://{}{path}", self.cluster.broker().address));
        curl
    }

    fn rest(&self, login: Login, path: &str) -> Command {
        match login {
            Login::Bearer(token) => self.curl(path, ["--oauth2-bearer", token]),
            Login::Certificate(file) => self.curl(path, ["--cert", file]),
        }
    }

    #[track_caller]
    fn assert_answer(&self, login: Login, path: &str, (status, words): (u16, &str)) {
        let answer = run(&mut self.rest(login, path)).text().to_owned();
        assert!(answer.ends_with(&format!(" {status}")) && answer.contains(words), "{words}: {answer}");
    }

    /// A consumer of librdkafka that runs until its login is refused.
    fn kafka(&self, mut settings: Value) -> Process {
        settings["security.protocol"] = if settings["sasl.mechanism"].is_null() { "SSL" } else { "SASL_SSL" }.into();
        (settings["bootstrap.servers"], settings["ssl.ca.location"]) =
            (self.cluster.bootstrap().into(), self.trusted().into());
        let script = in_repository("cli/tests/e2e/security/logins/consume.py");
        Process::start(Command::new(tool("python")).arg("-B").arg(script).arg(settings.to_string()))
    }

    fn with_password(&self, mechanism: &str, user: &str, password: &str) -> Process {
        self.kafka(json!({"sasl.mechanism": mechanism, "sasl.username": user, "sasl.password": password}))
    }

    /// A stream of gRPC and a long poll of REST, which has nothing to read.
    fn listen(&self, login: Login) -> [Process; 2] {
        let mut poll = self.rest(login, "/v1/topics/orders/partitions/0/messages?offset=1&wait=5m");
        [Process::start(&mut poll), Process::start(&mut self.cli(login, "consume orders"))]
    }
}

#[track_caller]
fn assert_ends_as_expired(mut client: Process) {
    let output = client.wait();
    assert!(format!("{}{}", output.text(), output.stderr).contains("expired"), "{}{}", output.text(), output.stderr);
}

#[test]
fn both_secrets_work_during_an_overlap_and_then_the_old_one_ends_at_every_door() {
    let company = Company::start();
    company.administer("subscription create orders idle --from latest");
    let old = company.administer("token create shop --consume orders --lifetime 1d");
    let keys = run(&mut company.cli(Login::Bearer(&old), "token access-key")).success();
    let keys = Vec::from_iter(keys.text().lines().map(|line| line.split_once('=').unwrap().1)).join(":");
    let sqs = || {
        let mut curl = company.curl("/", ["--user", &keys]);
        curl.args(["--aws-sigv4", "aws:amz:eu-west-1:sqs", "-H", "X-Amz-Target: AmazonSQS.ReceiveMessage"]);
        Process::start(curl.args(["-d", r#"{"QueueUrl": "orders--idle", "WaitTimeSeconds": 20}"#]))
    };
    let mechanisms = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];
    let [poll, stream] = company.listen(Login::Bearer(&old));
    let mut open =
        Vec::from_iter(mechanisms.map(|it| company.with_password(it, "shop", &old)).into_iter().chain([stream]));
    open.iter_mut().for_each(|client| drop(client.wait_for_stdout("paid")));

    let new = company.administer("token rotate shop --overlap 15s");
    for secret in [&old, &new] {
        company.with_password("SCRAM-SHA-512", "shop", secret).wait_for_stdout("paid");
    }
    open.into_iter().chain([poll, sqs()]).for_each(assert_ends_as_expired);
    assert_ends_as_expired(sqs());
    company.assert_answer(Login::Bearer(&old), "/v1/caller", (401, "the token has expired"));
    company.assert_answer(Login::Bearer(&new), "/v1/caller", (200, "shop"));
    for (user, password) in [("shop", ADMIN), ("billing", &new), ("nobody", &new)] {
        company.with_password("SCRAM-SHA-256", user, password).wait().failure(1, &["the user must be a token's name"]);
    }
}

#[test]
fn oidc_tokens_and_certificates_work_at_every_door_until_their_end() {
    let company = Company::start();
    let (issuer, end) = (&company.provider.issuer, get_current_timestamp() + 20);
    let (token, file) = (company.provider.token(json!({"exp": end})), company.certificate("billing.internal", end));
    let [[first_poll, first], [second_poll, second]] =
        [Login::Bearer(&token), Login::Certificate(&file)].map(|it| company.listen(it));
    let mut open = [
        first,
        second,
        company.kafka(json!({"sasl.mechanism": "OAUTHBEARER", "token": token})),
        company.kafka(json!({"ssl.certificate.location": file, "ssl.key.location": file})),
    ];
    open.iter_mut().for_each(|client| drop(client.wait_for_stdout("paid")));

    let mut with_its_own_token = company.kafka(json!({
        "sasl.mechanism": "OAUTHBEARER", "sasl.oauthbearer.method": "oidc", "sasl.oauthbearer.client.id": "invoicer",
        "sasl.oauthbearer.client.secret": "any", "sasl.oauthbearer.token.endpoint.url": format!("{issuer}/token"),
    }));
    with_its_own_token.wait_for_stdout("paid");
    let [others @ .., mut certified] = open;
    others.into_iter().chain([first_poll, second_poll]).for_each(assert_ends_as_expired);
    // librdkafka tries a refused handshake again without end.
    certified.wait_for_stderr("certificate expired");
    company.assert_answer(Login::Bearer(&token), "/v1/caller", (401, "expired"));
}

#[test]
fn a_login_has_the_rights_of_each_of_its_tokens_and_ends_with_any() {
    let company = Company::start();
    let token = company.provider.token(json!({"groups": ["billing", "audit"], "scope": "openid"}));
    let login = Login::Bearer(&token);
    let [poll, mut stream] = company.listen(login);
    stream.wait_for_stdout("paid");
    run(&mut company.cli(login, "topic create ledger")).failure(1, &["lacks the admin right"]);
    run(&mut company.cli(login, "token access-key")).failure(1, &["would outlast this login"]);
    run(&mut company.cli(Login::Bearer(ADMIN), "token rotate billing")).failure(1, &["has no secret"]);

    company.administer("token create audit --admin ledger --consumer audit --claim groups=audit");
    run(&mut company.cli(login, "topic create ledger")).success();
    run(&mut company.cli(login, "subscription create ledger other")).failure(1, &["may not use"]);
    company.cluster.broker().process().wait_for_stderr(r#"login="invoicer""#);
    let stranger = company.certificate("groups.billing", get_current_timestamp() + 3600);
    company.assert_answer(Login::Certificate(&stranger), "/v1/caller", (401, "no token is for"));
    assert!(stream.is_running(), "a further right has ended a stream");

    company.administer("token revoke billing");
    stream.wait().failure(1, &["revoked"]);
    drop(poll);
    company.assert_answer(login, "/v1/topics/orders", (403, "lacks"));
}

#[test]
fn a_wrong_issuer_audience_time_key_or_algorithm_is_refused() {
    let company = Company::start();
    let (provider, now) = (&company.provider, get_current_timestamp());
    let (key, claims) = (provider.key(), provider.claims(json!({})));
    let by_public_key = EncodingKey::from_secret(key.public["n"].as_str().unwrap().as_bytes());
    let (good, mut other_algorithm) = (key.sign(&claims), key.clone());
    other_algorithm.header.alg = Algorithm::PS256;
    let refused = [
        (provider.token(json!({"iss": format!("{}2", provider.issuer)})), "another issuer"),
        (provider.token(json!({"aud": ["mail", "web"]})), "another audience"),
        (provider.token(json!({"aud": null})), "`aud`"),
        (provider.token(json!({"iss": null})), "`iss`"),
        (provider.token(json!({"exp": null})), "`exp`"),
        (provider.token(json!({"exp": "9999999999"})), "`exp`"),
        (provider.token(json!({"exp": now - 1})), "expired"),
        (provider.token(json!({"nbf": now + 600})), "not valid yet"),
        (provider.token(json!({"nbf": (now + 600).to_string()})), "`nbf`"),
        (provider.token(json!({"groups": "billing2"})), "no token is for"),
        (Key::new("first").sign(&claims), "not signed by any key"),
        (Key::new("unknown").sign(&claims), "not signed by any key"),
        (other_algorithm.sign(&claims), "with the algorithm"),
        (
            jsonwebtoken::encode(&Header { alg: Algorithm::HS256, ..key.header }, &claims, &by_public_key).unwrap(),
            "shared secret",
        ),
        (format!("eyJhbGciOiJub25lIn0.{}.", good.split('.').nth(1).unwrap()), "not signed"),
    ];
    for (token, cause) in refused {
        company.assert_answer(Login::Bearer(&token), "/v1/caller", (401, cause));
    }
    company.assert_answer(Login::Bearer(&good), "/v1/caller", (200, "billing"));
}

#[test]
fn a_new_key_is_fetched_and_known_ones_outlast_the_provider() {
    let company = Company::start();
    let (provider, second) = (&company.provider, Key::new("second"));
    let answer = |key: &Key, subject: &str, expected| {
        let token = key.sign(&provider.claims(json!({"sub": subject})));
        company.assert_answer(Login::Bearer(&token), "/v1/caller", expected);
    };
    answer(&provider.key(), "a", (200, ""));
    provider.keys.lock().unwrap().push(second.clone());
    answer(&second, "b", (200, ""));

    provider.keys.lock().unwrap().clear();
    answer(&Key::new("third"), "c", (503, "cannot get the OIDC issuer's keys"));
    answer(&second, "d", (200, ""));
    wait_until("the cause in the log", || company.cluster.broker().process().stderr().contains("503"));
}

#[test]
fn a_withdrawn_key_ends_its_logins_and_its_successor_needs_no_name() {
    let company = Company::start();
    let (provider, mut next) = (&company.provider, Key::new("next"));
    let old = provider.token(json!({}));
    let [_poll, mut stream] = company.listen(Login::Bearer(&old));
    stream.wait_for_stdout("paid");

    next.header.kid = None;
    *provider.keys.lock().unwrap() = vec![next];
    company.assert_answer(Login::Bearer(&provider.token(json!({}))), "/v1/caller", (200, "billing"));
    stream.wait().failure(1, &["revoked"]);
    company.assert_answer(Login::Bearer(&old), "/v1/caller", (401, "not signed by any key"));
}

#[test]
fn a_certificate_serves_no_foreign_page_and_gives_no_more_than_its_chain() {
    let company = Company::start();
    let end = get_current_timestamp() + 3600;
    let file = company.certificate("Billing.Internal", end);
    company.assert_answer(Login::Certificate(&file), "/v1/caller", (200, "billing"));
    for header in ["Origin: https://other.invalid", "Sec-Fetch-Site: cross-site"] {
        let answer = run(company.rest(Login::Certificate(&file), "/v1/caller").args(["-H", header]));
        assert!(answer.text().contains("another origin") && answer.text().ends_with(" 403"), "{}", answer.text());
    }

    // Its common name, and a URI, are those that the token is for.
    let by_team = |only: Option<&str>, end_seconds| {
        let (mut team, team_key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        team.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        team.distinguished_name.push(rcgen::DnType::CommonName, "a team");
        team.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(end_seconds);
        team.name_constraints = only.map(|name| rcgen::NameConstraints {
            permitted_subtrees: vec![rcgen::GeneralSubtree::DnsName(name.to_owned())],
            excluded_subtrees: Vec::new(),
        });
        let above = team.signed_by(&team_key, &company.authority).unwrap().pem();
        let (mut leaf, key) =
            (CertificateParams::new(["a.team.internal".into()]).unwrap(), KeyPair::generate().unwrap());
        leaf.distinguished_name.push(rcgen::DnType::CommonName, "billing.internal");
        leaf.subject_alt_names.push(rcgen::SanType::URI("billing.internal".try_into().unwrap()));
        let own = leaf.signed_by(&key, &Issuer::new(team, team_key)).unwrap().pem();
        company.cluster.sandbox.write("team.pem", own + &above + &key.serialize_pem())
    };
    let constrained = by_team(Some("team.internal"), end);
    company.assert_answer(Login::Certificate(&constrained), "/v1/caller", (401, "no token is for"));
    let [poll, mut stream] = company.listen(Login::Certificate(&by_team(None, get_current_timestamp() + 15)));
    stream.wait_for_stdout("paid");
    [poll, stream].into_iter().for_each(assert_ends_as_expired);
}

#[test]
fn a_provider_needs_an_audience_tokens_and_tls() {
    let sandbox = crate::harness::Sandbox::new();
    let (address, dir) = (sandbox.address(), sandbox.path("data"));
    let dev = |flags: &[&str]| {
        run(tidelog(["dev", "--listen", &address, "--kafka-listen", "off", "--data-dir", &dir]).args(flags))
    };
    dev(&["--oidc-issuer", "http://login.invalid", "--oidc-audience", "a"]).failure(2, &["https://"]);
    dev(&["--oidc-issuer", "http://127.0.0.1:1"]).failure(2, &["go together"]);
    dev(&["--oidc-issuer", "http://127.0.0.1:1", "--oidc-audience", "a"]).failure(2, &["--admin-token-file"]);
}
