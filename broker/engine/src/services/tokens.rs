//! Makes, lists, rotates and revokes tokens.

use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Command, Credential};
use tidelog_proto::access::{Pattern, Secret, Token, TokenSettings};
use tidelog_proto::units::duration_within;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Release, Result, check_name, duration_from_wire};

use crate::access::{Caller, rules, scram_keys};
use crate::routing::Router;

const DEFAULT_OVERLAP: Duration = Duration::from_secs(3600);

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
        let created_at = Some(self.router.now().into());
        let token = Token::try_from(v1::Token { name, settings, created_at, expires_at: None })?;
        self.require_checks()?;
        if token.settings.consumers.iter().any(|pattern| pattern.to_string().parse::<Pattern>().is_err()) {
            self.router.require_format_2("a pattern with such characters")?;
        }
        if !token.settings.transactional_ids.is_empty() {
            self.router.require_format_2("a token with transactional ids")?;
        }
        if token.settings.lifetime.is_some() || token.settings.is_for_logins() {
            self.router.require_format_2("a token with a lifetime, claims or certificates")?;
        }
        let (credential, secret) = self.issue(token).await;
        let token = Some(Token::clone(&credential.token).into());
        self.router.metadata().propose(Command::CreateToken { credential }).await?;
        Ok(v1::CreateTokenResponse { token, secret })
    }

    /// Gives a token a new secret, and has the present one end after an overlap. Only this answer has the new one.
    pub async fn rotate(&self, caller: &Caller, request: v1::RotateTokenRequest) -> Result<v1::RotateTokenResponse> {
        caller.admit(rules::ROTATE_TOKEN.on(&request.name)).await?;
        let overlap = request.overlap.map_or(Ok(DEFAULT_OVERLAP), |it| duration_from_wire("overlap", it))?;
        let overlap = duration_within("overlap", overlap, Duration::ZERO..=TokenSettings::LONGEST_TIME)?;
        self.require_checks()?;
        self.router.require_format_2("a rotation")?;
        let present = self.find(&request.name).await?;
        let token = Token::clone(&present.token);
        if token.settings.is_for_logins() {
            return Err(Error::new(ErrorCode::Conflict, "this token is for claims or certificates, and has no secret"));
        }
        let expires_at = token.expires_at.into_iter().chain([self.router.now().plus(overlap)]).min();
        let ending = Arc::new(Token { expires_at, ..token.clone() });
        let former = Arc::new(Credential { token: ending, is_replaced: true, ..Credential::clone(&present) });
        let (next, secret) = self.issue(token).await;
        let token = Some(Token::clone(&next.token).into());
        self.router.metadata().propose(Command::RotateToken { former, next }).await?;
        Ok(v1::RotateTokenResponse { token, secret })
    }

    /// Whoever reaches an open broker could otherwise leave themselves a way in for when it is secured.
    fn require_checks(&self) -> Result<()> {
        let why = "this broker checks no tokens; start it with --admin-token-file";
        self.are_checked.then_some(()).ok_or_else(|| Error::new(ErrorCode::Conflict, why))
    }

    /// A new secret, whose lifetime begins now. That of a token for logins is told to nobody.
    async fn issue(&self, token: Token) -> (Arc<Credential>, String) {
        let (env, mut random) = (self.router.env(), [0; 32]);
        random.chunks_mut(8).for_each(|part| part.copy_from_slice(&env.random.next_u64().to_le_bytes()));
        let (secret, is_told) = (Secret::of_random(random), !token.settings.is_for_logins());
        let has_scram = is_told && self.router.catalog().format() >= Release::FORMAT_2;
        let (user, password) = (token.name.clone(), secret.clone());
        let scram = if has_scram { env.compute(move || scram_keys(&user, &password)).await } else { Vec::new() };
        let token =
            Arc::new(Token { expires_at: token.settings.lifetime.map(|it| self.router.now().plus(it)), ..token });
        let credential = Credential { digest: secret.digest(), token, is_replaced: false, scram: scram.into() };
        (Arc::new(credential), if is_told { secret.reveal().to_owned() } else { String::new() })
    }

    /// A token's present secret.
    async fn find(&self, name: &str) -> Result<Arc<Credential>> {
        check_name("token", name)?;
        let found = self.router.metadata().sync().await?.credentials_of(name).find(|it| !it.is_replaced).cloned();
        found.ok_or_else(|| Error::new(ErrorCode::NotFound, format!("there is no token called {name:?}")))
    }

    /// In order of name.
    pub async fn list(&self, caller: &Caller) -> Result<Vec<Arc<Token>>> {
        caller.admit(rules::LIST_TOKENS.on("")).await?;
        let catalog = self.router.latest_catalog().await;
        let mut tokens = Vec::from_iter(catalog.credentials().filter(|it| !it.is_replaced).map(|it| it.token.clone()));
        tokens.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(tokens)
    }

    /// Revokes a token, and so ends its streams at every broker.
    pub async fn revoke(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.admit(rules::REVOKE_TOKEN.on(name)).await?;
        let digest = self.find(name).await?.digest;
        self.router.metadata().propose(Command::RevokeToken { digest }).await?;
        Ok(())
    }
}
