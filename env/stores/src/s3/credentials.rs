//! The credentials that both clients sign with: loaded on first use, and again well before they expire, or once they are refused.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use tidelog_node::bucket::BucketError;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::failure::{carry, root_cause};

const LOAD_DEADLINE: Duration = Duration::from_secs(8);

/// The source is asked no sooner than this after its last answer, so callers that queued behind a failure share it.
const SHORTEST_USE: Duration = Duration::from_secs(1);

/// And no later than this, since a source can rotate keys that carry no expiry.
const LONGEST_USE: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Debug)]
pub(super) struct Keys {
    source: SharedCredentialsProvider,
    held: Arc<Mutex<Option<Held>>>,
}

#[derive(Debug)]
struct Held {
    loaded: Result<Credentials, BucketError>,
    loaded_at: Instant,
    reload_at: Instant,
}

impl Keys {
    pub(super) fn new(source: SharedCredentialsProvider) -> Self {
        Self { source, held: Arc::default() }
    }

    /// Says that the server has refused the keys. Their source may have newer ones by now.
    pub(super) fn doubt(&self) {
        // If they are locked, they are being loaded.
        if let Ok(Some(held)) = self.held.try_lock().as_deref_mut() {
            held.reload_at = held.reload_at.min(held.loaded_at + SHORTEST_USE);
        }
    }

    async fn get(&self) -> Result<Credentials, BucketError> {
        let mut held = self.held.lock().await;
        if let Some(held) = held.as_ref().filter(|held| Instant::now() < held.reload_at) {
            return held.loaded.clone();
        }
        // Reloading at half of their life leaves the other half to ride out a source that is down.
        let still_good = || held.as_ref()?.loaded.clone().ok().filter(|old| !life_left(old).is_zero());
        let loaded = self.load().await.or_else(|error| still_good().ok_or(error));
        let use_for = loaded.as_ref().map_or(Duration::ZERO, |keys| life_left(keys) / 2);
        let loaded_at = Instant::now();
        *held = Some(Held {
            loaded: loaded.clone(),
            loaded_at,
            reload_at: loaded_at + use_for.clamp(SHORTEST_USE, LONGEST_USE),
        });
        loaded
    }

    async fn load(&self) -> Result<Credentials, BucketError> {
        let loaded = tokio::time::timeout(LOAD_DEADLINE, self.source.provide_credentials()).await;
        let keys =
            loaded.unwrap_or_else(|_| Err(CredentialsError::provider_timed_out(LOAD_DEADLINE))).map_err(explain)?;
        let mut sent = keys.access_key_id().chars().chain(keys.session_token().unwrap_or_default().chars());
        if !sent.all(|letter| letter.is_ascii_graphic()) {
            let problem = "the S3 credentials hold white space or a character that is not ASCII; \
                           correct AWS_ACCESS_KEY_ID and AWS_SESSION_TOKEN";
            return Err(BucketError::Refused(problem.into()));
        }
        Ok(keys)
    }
}

#[expect(clippy::disallowed_methods, reason = "credentials expire by the real clock, and are never simulated")]
fn life_left(keys: &Credentials) -> Duration {
    keys.expiry().map_or(Duration::MAX, |expiry| expiry.duration_since(SystemTime::now()).unwrap_or_default())
}

fn explain(error: CredentialsError) -> BucketError {
    let why = root_cause(&error);
    match error {
        CredentialsError::CredentialsNotLoaded(_) => BucketError::Refused(
            "no credentials for S3 were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, name a profile in \
             AWS_PROFILE, or give the machine a role"
                .into(),
        ),
        CredentialsError::InvalidConfiguration(_) => BucketError::Refused(format!(
            "the settings for S3's credentials are wrong: {why}; correct AWS_PROFILE, or the profile"
        )),
        _ => {
            BucketError::Unavailable(format!("cannot get credentials for S3: {why}; check the source that gives them"))
        }
    }
}

#[async_trait]
impl CredentialProvider for Keys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let keys = self.get().await.map_err(carry)?;
        Ok(Arc::new(AwsCredential {
            key_id: keys.access_key_id().to_owned(),
            secret_key: keys.secret_access_key().to_owned(),
            token: keys.session_token().map(str::to_owned),
        }))
    }
}

impl ProvideCredentials for Keys {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async { self.get().await.map_err(CredentialsError::provider_error) })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use aws_credential_types::credential_fn::provide_credentials_fn;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// A source that gives these answers in turn, and fails the test if it is asked again.
    fn keys(answers: impl IntoIterator<Item = Result<Credentials, CredentialsError>>) -> Keys {
        let answers = std::sync::Mutex::new(VecDeque::from_iter(answers));
        let next = move || std::future::ready(answers.lock().unwrap().pop_front().unwrap());
        Keys::new(SharedCredentialsProvider::new(provide_credentials_fn(next)))
    }

    #[expect(clippy::disallowed_methods, reason = "credentials expire by the real clock")]
    fn lasting(id: &str, life: Duration) -> Result<Credentials, CredentialsError> {
        Ok(Credentials::new(id, "secret", None, Some(SystemTime::now() + life), "test"))
    }

    async fn id_after(keys: &Keys, pause: Duration) -> Result<String, BucketError> {
        tokio::time::sleep(pause).await;
        Ok(keys.get().await?.access_key_id().to_owned())
    }

    #[tokio::test(start_paused = true)]
    async fn keys_are_replaced_before_they_expire_and_outlast_a_failing_source() {
        let down = Err(CredentialsError::provider_error("down"));
        let keys = keys([lasting("first", 10 * MINUTE), down, lasting("second", 10 * MINUTE)]);
        for (pause, expected) in [(0, "first"), (4, "first"), (2, "first"), (6, "second")] {
            assert_eq!(id_after(&keys, pause * MINUTE).await.unwrap(), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn expired_keys_are_not_used_in_the_place_of_new_ones() {
        let keys = keys([lasting("expired", Duration::ZERO), Err(CredentialsError::provider_error("down"))]);
        keys.get().await.unwrap();
        assert!(matches!(id_after(&keys, MINUTE).await, Err(BucketError::Unavailable(why)) if why.contains("down")));
    }
}
