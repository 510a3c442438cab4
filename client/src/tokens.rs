//! Making, listing, rotating and revoking tokens, which takes the admin right on `*`.

use std::time::Duration;

use tidelog_proto::access::TokenSettings;
use tidelog_proto::wire::v1;
use tidelog_proto::{Result, duration_to_wire};

use crate::call::call;
use crate::{Client, CreatedToken, Token};

impl Client {
    /// Makes a token. The answer has its secret, which cannot be had again.
    pub async fn create_token(&self, name: &str, settings: TokenSettings) -> Result<CreatedToken> {
        let request = v1::CreateTokenRequest { name: name.to_owned(), settings: Some(settings.into()) };
        call!(self, write, tokens.create_token(request))
    }

    /// Every token, in order of name.
    pub async fn tokens(&self) -> Result<Vec<Token>> {
        let (mut tokens, mut page_token) = (Vec::new(), String::new());
        loop {
            let request = v1::ListTokensRequest { page_token };
            let page = call!(self, read, tokens.list_tokens(request))?;
            tokens.extend(page.tokens);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(tokens);
            }
        }
    }

    /// What this client's own token signs with at the SQS API. That takes no right.
    pub async fn access_key(&self) -> Result<v1::GetAccessKeyResponse> {
        call!(self, read, tokens.get_access_key(v1::GetAccessKeyRequest {}))
    }

    /// Gives a token a new secret, which cannot be had again. The present one works for the `overlap`.
    pub async fn rotate_token(&self, name: &str, overlap: Duration) -> Result<CreatedToken> {
        let request = v1::RotateTokenRequest { name: name.to_owned(), overlap: Some(duration_to_wire(overlap)) };
        let v1::RotateTokenResponse { token, secret } = call!(self, write, tokens.rotate_token(request))?;
        Ok(CreatedToken { token, secret })
    }

    /// Removes a token, and ends the streams that use it.
    pub async fn revoke_token(&self, name: &str) -> Result<()> {
        let request = v1::RevokeTokenRequest { name: name.to_owned() };
        call!(self, write, tokens.revoke_token(request)).map(drop)
    }
}
