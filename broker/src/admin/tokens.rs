//! Makes, lists and revokes tokens.

use std::sync::Arc;

use tidelog_metadata::Command;
use tidelog_proto::access::{Secret, Token};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Result, check_name};

use super::latest_catalog;
use crate::Access;
use crate::core::Core;

pub(crate) async fn create(core: &Core, request: v1::CreateTokenRequest) -> Result<v1::CreateTokenResponse> {
    let v1::CreateTokenRequest { name, settings } = request;
    let token = Token::try_from(v1::Token { name, settings, created_at: Some(core.now().into()) })?;
    // Whoever reaches an open broker could otherwise leave themselves a way in for when it is secured.
    if !matches!(core.config().access, Access::Tokens(_)) {
        return Err(Error::new(ErrorCode::Conflict, "this broker checks no tokens; start it with --admin-token-file"));
    }
    let mut random = [0; 32];
    random.chunks_mut(8).for_each(|part| part.copy_from_slice(&core.env().random.next_u64().to_le_bytes()));
    let secret = Secret::of_random(random);
    core.metadata()?.propose(Command::CreateToken { digest: secret.digest(), token: Arc::new(token.clone()) }).await?;
    Ok(v1::CreateTokenResponse { token: Some(token.into()), secret: secret.reveal().to_owned() })
}

/// In order of name.
pub(crate) async fn list(core: &Core) -> Result<Vec<Arc<Token>>> {
    let mut tokens: Vec<_> = latest_catalog(core).await?.tokens().map(|(_, token)| token.clone()).collect();
    tokens.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(tokens)
}

pub(crate) async fn revoke(core: &Core, name: &str) -> Result<()> {
    check_name("token", name)?;
    let catalog = core.metadata()?.sync().await?;
    let digest = catalog.tokens().find(|(_, token)| token.name == name).map(|(digest, _)| *digest);
    let digest = digest.ok_or_else(|| Error::new(ErrorCode::NotFound, format!("there is no token called {name:?}")))?;
    core.metadata()?.propose(Command::RevokeToken { digest }).await?;
    Ok(())
}
