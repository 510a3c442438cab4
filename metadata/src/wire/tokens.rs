//! Tokens and their digests.

use std::sync::Arc;

use bytes::Bytes;
use tidelog_proto::access::{Digest, Token};
use tidelog_proto::{Error, Result};

use super::{pb, required};

pub(super) fn to_wire(digest: Digest, token: &Token) -> pb::Token {
    pb::Token { digest: digest_to_wire(digest), token: Some(token.clone().into()) }
}

pub(super) fn from_wire(pb::Token { digest, token }: pb::Token) -> Result<(Digest, Arc<Token>)> {
    Ok((digest_from_wire(&digest)?, Arc::new(required("token", token)?.try_into()?)))
}

pub(super) fn digest_to_wire(digest: Digest) -> Bytes {
    Bytes::copy_from_slice(&digest.0)
}

pub(super) fn digest_from_wire(wire: &[u8]) -> Result<Digest> {
    wire.try_into().map(Digest).map_err(|_| Error::invalid("a token's digest must have 32 bytes"))
}
