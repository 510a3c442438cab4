//! Makes, lists and revokes tokens.

use std::sync::Arc;

use tidelog_metadata::Command;
use tidelog_proto::access::{Pattern, Secret, Token};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Result, check_name};

use crate::access::{Caller, rules};
use crate::routing::Router;

/// The service for tokens.
pub struct Tokens {
    pub(super) router: Router,
    /// Whether this broker asks for them.
    pub(super) are_checked: bool,
}

impl Tokens {
    /// Makes a token. Only this answer has its secret.
    pub async fn create(&self, caller: &Caller, request: v1::CreateTokenRequest) -> Result<v1::CreateTokenResponse> {
        caller.admit(rules::CREATE_TOKEN.on(&request.name)).await?;
        let v1::CreateTokenRequest { name, settings } = request;
        let token = Token::try_from(v1::Token { name, settings, created_at: Some(self.router.now().into()) })?;
        // Whoever reaches an open broker could otherwise leave themselves a way in for when it is secured.
        if !self.are_checked {
            return Err(Error::new(
                ErrorCode::Conflict,
                "this broker checks no tokens; start it with --admin-token-file",
            ));
        }
        if token.settings.consumers.iter().any(|pattern| pattern.to_string().parse::<Pattern>().is_err()) {
            self.router.require_format_2("a pattern with such characters")?;
        }
        if !token.settings.transactional_ids.is_empty() {
            self.router.require_format_2("a token with transactional ids")?;
        }
        let mut random = [0; 32];
        random.chunks_mut(8).for_each(|part| part.copy_from_slice(&self.router.env().random.next_u64().to_le_bytes()));
        let secret = Secret::of_random(random);
        self.router
            .metadata()
            .propose(Command::CreateToken { digest: secret.digest(), token: Arc::new(token.clone()) })
            .await?;
        Ok(v1::CreateTokenResponse { token: Some(token.into()), secret: secret.reveal().to_owned() })
    }

    /// In order of name.
    pub async fn list(&self, caller: &Caller) -> Result<Vec<Arc<Token>>> {
        caller.admit(rules::LIST_TOKENS.on("")).await?;
        let mut tokens: Vec<_> = self.router.latest_catalog().await.tokens().map(|(_, token)| token.clone()).collect();
        tokens.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(tokens)
    }

    /// Revokes a token, and so ends its streams at every broker.
    pub async fn revoke(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.admit(rules::REVOKE_TOKEN.on(name)).await?;
        check_name("token", name)?;
        let catalog = self.router.metadata().sync().await?;
        let digest = catalog.tokens().find(|(_, token)| token.name == name).map(|(digest, _)| *digest);
        let digest =
            digest.ok_or_else(|| Error::new(ErrorCode::NotFound, format!("there is no token called {name:?}")))?;
        self.router.metadata().propose(Command::RevokeToken { digest }).await?;
        Ok(())
    }
}
