//! Tokens, and what they allow.

use anyhow::{Result, ensure};

use tidelog_proto::access::Right;
use tidelog_proto::wire::v1;
use tidelog_proto::{ErrorCode, Timestamp, duration_from_wire};

use super::{Answer, Model, accepted, refuse_if, same};

/// A name that only the pattern `*` matches.
const EVERYTHING: &str = "";

fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix))
}

fn includes(grant: &v1::Grant, right: Right) -> bool {
    [right, Right::Admin].contains(&grant.right()) || right == Right::Monitor
}

impl Model {
    pub(super) fn authenticate(&self) -> Result<()> {
        let is_good = |token: &v1::Token| token.expires_at.is_none_or(|end| self.now < end.into());
        refuse_if(
            self.caller.as_ref().is_some_and(|it| !self.tokens.get(it).is_some_and(is_good)),
            ErrorCode::Unauthenticated,
        )
    }

    /// Notes a secret whose lifetime begins now. A token without a secret is kept under its name.
    fn issue(&mut self, token: v1::Token, (told, secret): (&Option<v1::Token>, &String)) -> Result<()> {
        let settings = token.settings.clone().unwrap_or_default();
        let lifetime = settings.lifetime.map(|it| duration_from_wire("lifetime", it)).transpose()?;
        let token = v1::Token { expires_at: lifetime.map(|it| self.now.plus(it).into()), ..token };
        same("the token", told.as_ref(), Some(&token))?;
        same(
            "whether it has a secret",
            !secret.is_empty(),
            settings.claims.is_empty() && settings.certificates.is_empty(),
        )?;
        let key = if secret.is_empty() { token.name.clone() } else { secret.clone() };
        ensure!(self.tokens.insert(key, token).is_none(), "two tokens share a secret");
        Ok(())
    }

    fn require_that(&self, allows: impl FnOnce(&v1::TokenSettings) -> bool) -> Result<()> {
        let settings = self.caller.as_ref().and_then(|secret| self.tokens[secret].settings.as_ref());
        refuse_if(!settings.is_none_or(allows), ErrorCode::PermissionDenied)
    }

    pub(super) fn require(&self, right: Right, topic: &str) -> Result<()> {
        self.require_that(|it| it.grants.iter().any(|grant| includes(grant, right) && matches(&grant.topics, topic)))
    }

    fn require_consumer(&self, name: &str) -> Result<()> {
        self.require_that(|it| it.consumers.is_empty() || it.consumers.iter().any(|pattern| matches(pattern, name)))
    }

    pub(super) fn require_for_queue(&self, right: Right, topic: &str, name: &str) -> Result<()> {
        self.require(right, topic).and(self.require_consumer(name))
    }

    /// The right on some topic, and on each that the group reads.
    pub(super) fn require_for_group(&self, right: Right, name: &str) -> Result<()> {
        self.require_that(|it| it.grants.iter().any(|grant| includes(grant, right)))?;
        self.require_consumer(name)?;
        self.topics_read(name).iter().try_for_each(|topic| self.require(right, topic))
    }

    pub(super) fn require_for_cluster(&self, right: Right) -> Result<()> {
        self.require(right, EVERYTHING).and(self.require_that(|it| it.consumers.is_empty()))
    }

    /// A name that a broker has made up belongs to the token that it was made for.
    pub(super) fn require_transactional_id(&self, name: &str) -> Result<()> {
        let caller = self.caller.as_ref().map(|secret| &self.tokens[secret].name);
        let is_own = |settings: &v1::TokenSettings| match self.producers.get(name).filter(|_| name.starts_with('~')) {
            Some(producer) => producer.owner.as_ref() == caller,
            None => settings.transactional_ids.iter().any(|pattern| matches(pattern, name)),
        };
        self.require(Right::Admin, EVERYTHING).or_else(|_| self.require_that(is_own))
    }

    pub(crate) fn create_token(
        &mut self,
        request: &v1::CreateTokenRequest,
        answer: &Answer<v1::CreateTokenResponse>,
    ) -> Result<()> {
        self.require_for_cluster(Right::Admin)?;
        refuse_if(self.tokens.values().any(|token| token.name == request.name), ErrorCode::Conflict)?;
        let (name, settings) = (request.name.clone(), request.settings.clone());
        let (token, created) =
            (v1::Token { name, settings, created_at: Some(self.now.into()), expires_at: None }, accepted(answer)?);
        self.issue(token, (&created.token, &created.secret))
    }

    /// The present secret ends after the overlap, and the one before it at once.
    pub(crate) fn rotate_token(
        &mut self,
        request: &v1::RotateTokenRequest,
        answer: &Answer<v1::RotateTokenResponse>,
    ) -> Result<()> {
        self.require_for_cluster(Right::Admin)?;
        self.tokens.retain(|secret, token| token.name != request.name || !self.replaced_secrets.contains(secret));
        let present = self.tokens.iter_mut().find(|(_, token)| token.name == request.name);
        let (secret, token) = present.ok_or_else(|| tidelog_proto::Error::new(ErrorCode::NotFound, ""))?;
        refuse_if(*secret == token.name, ErrorCode::Conflict)?;
        let overlap = duration_from_wire("overlap", request.overlap.unwrap_or_default())?;
        token.expires_at =
            token.expires_at.map(Timestamp::from).into_iter().chain([self.now.plus(overlap)]).min().map(Into::into);
        self.replaced_secrets.insert(secret.clone());
        let (token, rotated) = (token.clone(), accepted(answer)?);
        self.issue(token, (&rotated.token, &rotated.secret))
    }

    pub(crate) fn revoke_token(
        &mut self,
        request: &v1::RevokeTokenRequest,
        answer: &Answer<v1::RevokeTokenResponse>,
    ) -> Result<()> {
        self.require_for_cluster(Right::Admin)?;
        refuse_if(self.tokens.values().all(|token| token.name != request.name), ErrorCode::NotFound)?;
        self.tokens.retain(|_, token| token.name != request.name);
        accepted(answer).map(drop)
    }

    pub(crate) fn list_tokens(
        &mut self,
        _: &v1::ListTokensRequest,
        answer: &Answer<v1::ListTokensResponse>,
    ) -> Result<()> {
        self.require_for_cluster(Right::Admin)?;
        let present = self.tokens.iter().filter(|(secret, _)| !self.replaced_secrets.contains(*secret));
        let mut tokens = Vec::from_iter(present.map(|(_, token)| token.clone()));
        tokens.sort_by_key(|token| token.name.clone());
        same("the tokens", &accepted(answer)?.tokens, &tokens)
    }

    /// A token always has the same key, and shares no part of it with another.
    pub(crate) fn get_access_key(
        &mut self,
        _: &v1::GetAccessKeyRequest,
        answer: &Answer<v1::GetAccessKeyResponse>,
    ) -> Result<()> {
        let key = accepted(answer)?;
        for (holder, known) in &self.access_keys {
            let shared = [known.access_key_id == key.access_key_id, known.secret_access_key == key.secret_access_key];
            same("whether it is like a key that was told before", shared, [*holder == self.caller; 2])?;
        }
        self.access_keys.insert(self.caller.clone(), key.clone());
        Ok(())
    }

    pub(crate) fn get_caller(
        &mut self,
        _: &v1::GetCallerRequest,
        answer: &Answer<v1::GetCallerResponse>,
    ) -> Result<()> {
        let seen = accepted(answer)?.token.as_ref();
        match &self.caller {
            Some(secret) => same("the caller", seen, self.tokens.get(secret)),
            None => same("when the administrator's token was made", seen.map(|token| token.created_at), Some(None)),
        }
    }
}
