//! SCRAM (RFC 5802), with a token's name as the user and its secret as the password.
//!
//! During a rotation a user has two passwords, and the server must name a salt before it knows which one the client has.
//! So the salt follows from the name, which is safe since a secret cannot be guessed, and a proof is checked against
//! both. SASL libraries take one password for a user, so only the cryptography here is a library's.

use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::{digest, hmac, pbkdf2};
use tidelog_proto::access::Secret;

/// The least that Kafka's clients accept.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();

/// The two that Kafka has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "their names say it")]
pub enum ScramHash {
    Sha256,
    Sha512,
}

impl ScramHash {
    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }

    fn sign(self, key: &[u8], text: &str) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), text.as_bytes())
    }

    fn hash(self, bytes: &[u8]) -> digest::Digest {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes)
    }

    fn size_bytes(self) -> usize {
        self.algorithms().0.digest_algorithm().output_len()
    }

    /// The stored key, and then the server key.
    fn keys(self, salt: &[u8], password: &str) -> Vec<u8> {
        let mut salted = vec![0; self.size_bytes()];
        pbkdf2::derive(self.algorithms().1, ITERATIONS, salt, password.as_bytes(), &mut salted);
        [self.hash(self.sign(&salted, "Client Key").as_ref()).as_ref(), self.sign(&salted, "Server Key").as_ref()]
            .concat()
    }
}

fn salt_of(user: &str) -> Vec<u8> {
    ScramHash::Sha256.hash(format!("tidelog scram {user}").as_bytes()).as_ref().to_vec()
}

/// What the catalog keeps of a secret, for both hashes.
pub(crate) fn keys_of(user: &str, secret: &Secret) -> Vec<u8> {
    [ScramHash::Sha256, ScramHash::Sha512].map(|hash| hash.keys(&salt_of(user), secret.reveal())).concat()
}

/// The server's first message, and what it has to remember with it.
pub struct Challenge {
    /// What is sent.
    pub text: String,
    pub(super) user: String,
    hash: ScramHash,
    /// How the client's last message must begin, and how its nonce must end.
    binding: String,
    nonce: String,
    /// The client's first message, without its header.
    first: String,
}

/// A client's last message.
pub(super) struct Proof {
    hash: ScramHash,
    /// All that both sides have said.
    signed: String,
    proof: Vec<u8>,
}

impl Challenge {
    pub(super) fn new(hash: ScramHash, first: &[u8], random: [u64; 3]) -> Option<Self> {
        let text = str::from_utf8(first).ok()?;
        // Neither binds the login to its TLS channel, which Kafka does not offer.
        let (_acts_as, bare) = text.strip_prefix("n,").or_else(|| text.strip_prefix("y,"))?.split_once(',')?;
        let mut fields = bare.split(',');
        let (user, theirs) = (fields.next()?.strip_prefix("n=")?, fields.next()?.strip_prefix("r=")?);
        let nonce = format!("{theirs}{}", hex::encode(random.map(u64::to_le_bytes).as_flattened()));
        Some(Self {
            text: format!("r={nonce},s={},i={ITERATIONS}", STANDARD.encode(salt_of(user))),
            user: user.to_owned(),
            hash,
            binding: format!("c={}", STANDARD.encode(text.strip_suffix(bare)?)),
            nonce,
            first: bare.to_owned(),
        })
    }

    pub(super) fn proof_in(&self, last: &[u8]) -> Option<Proof> {
        let (unproved, proof) = str::from_utf8(last).ok()?.rsplit_once(",p=")?;
        let mut fields = unproved.split(',');
        // librdkafka before 2.6.1 puts its own nonce in front once more.
        let is_answer = fields.next()? == self.binding && fields.next()?.strip_prefix("r=")?.ends_with(&self.nonce);
        let proof = STANDARD.decode(proof).ok().filter(|proof| is_answer && proof.len() == self.hash.size_bytes())?;
        Some(Proof { hash: self.hash, signed: format!("{},{},{unproved}", self.first, self.text), proof })
    }
}

impl Proof {
    /// The server's last message, if the client has the secret that these keys are of.
    pub(super) fn check(&self, keys: &[u8]) -> Option<String> {
        let (hash, size_bytes) = (self.hash, self.hash.size_bytes());
        let start = if hash == ScramHash::Sha256 { 0 } else { 2 * ScramHash::Sha256.size_bytes() };
        let (stored, server) = keys.get(start..start + 2 * size_bytes)?.split_at(size_bytes);
        let signature = hash.sign(stored, &self.signed);
        let client = Vec::from_iter(self.proof.iter().zip(signature.as_ref()).map(|(one, other)| one ^ other));
        // The client cannot choose the hash, so the time of this comparison tells it nothing.
        (hash.hash(&client).as_ref() == stored)
            .then(|| format!("v={}", STANDARD.encode(hash.sign(server, &self.signed))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCE: &str = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    const SALT: &str = "W22ZaJ0SNY7soEsUEjb6gQ==";

    #[test]
    fn the_exchange_of_rfc_7677_succeeds_and_none_that_differs() {
        let hash = ScramHash::Sha256;
        let begun = Challenge::new(hash, b"n,,n=user,r=rOprNGfwEbeRWgbNEkqO", [0; 3]).unwrap();
        let challenge = Challenge { text: format!("r={NONCE},s={SALT},i=4096"), nonce: NONCE.to_owned(), ..begun };
        let last = format!("c=biws,r={NONCE},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        let check = |last: &str, password| {
            challenge.proof_in(last.as_bytes())?.check(&hash.keys(&STANDARD.decode(SALT).unwrap(), password))
        };
        assert_eq!(check(&last, "pencil").unwrap(), "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(check(&last, "pen"), None);
        for end in 0..last.len() {
            assert_eq!(check(&format!("{}{}", &last[..end], &last[end + 1..]), "pencil"), None);
        }
        assert_eq!(challenge.proof_in(last.as_bytes()).unwrap().check(&[]), None);
    }
}
