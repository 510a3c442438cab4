//! Making, listing and revoking tokens, which takes the admin right on `*`.

use tidelog_proto::Result;
use tidelog_proto::access::TokenSettings;
use tidelog_proto::wire::v1;

use crate::admin::HEAD_START;
use crate::{Client, CreatedToken, Token};

impl Client {
    /// Makes a token. The answer has its secret, which cannot be had again.
    pub async fn create_token(&self, name: &str, settings: TokenSettings) -> Result<CreatedToken> {
        let request = &v1::CreateTokenRequest { name: name.to_owned(), settings: Some(settings.into()) };
        self.brokers.write(false, |broker| async move { broker.tokens().create_token(request.clone()).await }).await
    }

    /// Every token, in order of name.
    pub async fn tokens(&self) -> Result<Vec<Token>> {
        let (mut tokens, mut page_token) = (Vec::new(), String::new());
        loop {
            let request = &v1::ListTokensRequest { page_token };
            let listing = self
                .brokers
                .read(HEAD_START, |broker| async move { broker.tokens().list_tokens(request.clone()).await });
            let page = listing.await?;
            tokens.extend(page.tokens);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(tokens);
            }
        }
    }

    /// Removes a token, and ends the streams that use it.
    pub async fn revoke_token(&self, name: &str) -> Result<()> {
        let request = &v1::RevokeTokenRequest { name: name.to_owned() };
        let answer =
            self.brokers.write(false, |broker| async move { broker.tokens().revoke_token(request.clone()).await });
        answer.await.map(drop)
    }
}
