//! The `Tokens` service.

use tidelog_proto::access::Token;
use tidelog_proto::wire::v1;
use tonic::{Request, Response};

use super::rules::admit;
use super::{Answer, Grpc};
use crate::admin::tokens;

/// So many tokens with the most and longest grants still make an answer under 4 MiB.
const PAGE_TOKENS: usize = 64;

#[tonic::async_trait]
impl v1::tokens_server::Tokens for Grpc {
    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Answer<v1::CreateTokenResponse> {
        Ok(Response::new(tokens::create(&self.core, admit(request).await?.1).await?))
    }

    async fn list_tokens(&self, request: Request<v1::ListTokensRequest>) -> Answer<v1::ListTokensResponse> {
        let after = admit(request).await?.1.page_token;
        let mut rest = tokens::list(&self.core).await?.into_iter().skip_while(|token| token.name <= after);
        let tokens: Vec<v1::Token> = rest.by_ref().take(PAGE_TOKENS).map(|token| Token::clone(&token).into()).collect();
        let next_page_token = rest.next().and(tokens.last()).map(|last| last.name.clone()).unwrap_or_default();
        Ok(Response::new(v1::ListTokensResponse { tokens, next_page_token }))
    }

    async fn revoke_token(&self, request: Request<v1::RevokeTokenRequest>) -> Answer<v1::RevokeTokenResponse> {
        tokens::revoke(&self.core, &admit(request).await?.1.name).await?;
        Ok(Response::new(v1::RevokeTokenResponse {}))
    }

    async fn get_caller(&self, request: Request<v1::GetCallerRequest>) -> Answer<v1::GetCallerResponse> {
        let token = admit(request).await?.0.token().cloned().map(Into::into);
        Ok(Response::new(v1::GetCallerResponse { token }))
    }
}
