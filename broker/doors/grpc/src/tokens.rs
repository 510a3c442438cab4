//! The `Tokens` service.

use tidelog_proto::access::Token;
use tidelog_proto::wire::v1;
use tonic::{Request, Response};

use super::{Answer, Grpc, next_page_token};

/// So many tokens with the most and longest grants still make an answer under 4 MiB.
const PAGE_TOKENS: usize = 48;

#[tonic::async_trait]
impl v1::tokens_server::Tokens for Grpc {
    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Answer<v1::CreateTokenResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.tokens.create(&caller, request).await?))
    }

    async fn list_tokens(&self, request: Request<v1::ListTokensRequest>) -> Answer<v1::ListTokensResponse> {
        let (services, caller, request) = self.open(request)?;
        let mut rest =
            services.tokens.list(&caller).await?.into_iter().skip_while(|token| token.name <= request.page_token);
        let tokens: Vec<v1::Token> = rest.by_ref().take(PAGE_TOKENS).map(|token| Token::clone(&token).into()).collect();
        let next_page_token = next_page_token(tokens.last().map(|last| &last.name), rest.next().is_some());
        Ok(Response::new(v1::ListTokensResponse { tokens, next_page_token }))
    }

    async fn rotate_token(&self, request: Request<v1::RotateTokenRequest>) -> Answer<v1::RotateTokenResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.tokens.rotate(&caller, request).await?))
    }

    async fn revoke_token(&self, request: Request<v1::RevokeTokenRequest>) -> Answer<v1::RevokeTokenResponse> {
        let (services, caller, request) = self.open(request)?;
        services.tokens.revoke(&caller, &request.name).await?;
        Ok(Response::new(v1::RevokeTokenResponse {}))
    }

    async fn get_access_key(&self, request: Request<v1::GetAccessKeyRequest>) -> Answer<v1::GetAccessKeyResponse> {
        Ok(Response::new(super::caller(&request).access_key()?))
    }

    async fn get_caller(&self, request: Request<v1::GetCallerRequest>) -> Answer<v1::GetCallerResponse> {
        Ok(Response::new(v1::GetCallerResponse { token: super::caller(&request).token().cloned().map(Into::into) }))
    }
}
