//! An OIDC provider on loopback, with RSA keys that openssl has made.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use serde_json::{Value, json};

use crate::harness::{Sandbox, run, run_with_input};

pub(super) const AUDIENCE: &str = "tidelog";

#[derive(Clone)]
pub(super) struct Key {
    pub(super) header: Header,
    private: EncodingKey,
    pub(super) public: Value,
}

impl Key {
    pub(super) fn new(id: &str) -> Self {
        let pem = run(Command::new("openssl").args(["genrsa", "2048"])).success().stdout;
        let rsa = |flags: &[&str]| run_with_input(Command::new("openssl").arg("rsa").args(flags), &pem).success();
        let digits = rsa(&["-noout", "-modulus"]).text().trim().replace("Modulus=", "");
        let modulus = (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap());
        let base64 = run_with_input(Command::new("openssl").args(["base64", "-A"]), &Vec::from_iter(modulus)).success();
        let modulus = base64.text().trim().replace('+', "-").replace('/', "_").replace('=', "");
        Self {
            header: Header { kid: Some(id.to_owned()), ..Header::new(Algorithm::RS256) },
            private: EncodingKey::from_rsa_der(&rsa(&["-traditional", "-outform", "DER"]).stdout),
            public: json!({"kty": "RSA", "use": "sig", "alg": "RS256", "kid": id, "n": modulus, "e": "AQAB"}),
        }
    }

    pub(super) fn sign(&self, claims: &Value) -> String {
        jsonwebtoken::encode(&self.header, claims, &self.private).unwrap()
    }
}

#[derive(Clone)]
pub(super) struct Provider {
    pub(super) issuer: String,
    /// The last one signs. Without any, the provider answers 503.
    pub(super) keys: Arc<Mutex<Vec<Key>>>,
}

impl Provider {
    pub(super) fn start(sandbox: &Sandbox) -> Self {
        let address = sandbox.address();
        let listener = TcpListener::bind(&address).unwrap();
        let provider =
            Self { issuer: format!("http://{address}/realm"), keys: Arc::new(vec![Key::new("first")].into()) };
        let serving = provider.clone();
        let serve = move || listener.incoming().flatten().for_each(|connection| drop(serving.answer(&connection)));
        std::thread::Builder::new().spawn(serve).unwrap();
        provider
    }

    pub(super) fn key(&self) -> Key {
        self.keys.lock().unwrap().last().unwrap().clone()
    }

    /// Those of a good token for the group `billing`, with `changes`. Null removes a claim.
    pub(super) fn claims(&self, changes: Value) -> Value {
        let end = get_current_timestamp() + 3600;
        let mut claims =
            json!({"iss": self.issuer, "aud": AUDIENCE, "sub": "invoicer", "groups": ["billing"], "exp": end});
        let members = claims.as_object_mut().unwrap();
        members.extend(changes.as_object().unwrap().clone());
        members.retain(|_, value| !value.is_null());
        claims
    }

    pub(super) fn token(&self, changes: Value) -> String {
        self.key().sign(&self.claims(changes))
    }

    fn answer(&self, mut connection: &TcpStream) -> std::io::Result<()> {
        let mut input = BufReader::new(connection);
        let head = Vec::from_iter((&mut input).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
        let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        input.read_exact(&mut vec![0; length.unwrap_or(0)])?;
        let keys = Vec::from_iter(self.keys.lock().unwrap().iter().map(|key| key.public.clone()));
        let (status, body) = match head.first().and_then(|line| line.split(' ').nth(1)) {
            _ if keys.is_empty() => (503, json!({})),
            Some("/realm/.well-known/openid-configuration") => {
                (200, json!({"issuer": self.issuer, "jwks_uri": format!("{}/keys", self.issuer)}))
            }
            Some("/realm/keys") => (200, json!({"keys": ([vec![json!({"kty": "unknown"})], keys].concat())})),
            Some("/realm/token") => (200, json!({"access_token": self.token(json!({})), "token_type": "Bearer"})),
            _ => (404, json!({})),
        };
        let body = body.to_string();
        write!(
            connection,
            "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
    }
}
