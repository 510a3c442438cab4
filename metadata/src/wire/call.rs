//! Connections and deadlines, with failures as the one error type.

use std::time::Duration;

use tidelog_env::Env;
use tidelog_proto::Error;
use tonic::transport::Channel;

pub(crate) fn channel(env: &Env, address: &str) -> Result<Channel, Error> {
    tidelog_env::rpc::channel(env, address).map_err(|bad| Error::invalid(bad.to_string()))
}

/// The result of a call that is safe to repeat, if it comes in time.
pub(crate) async fn within<T>(limit: Duration, call: impl Future<Output = tonic::Result<T>>) -> Result<T, Error> {
    match tokio::time::timeout(limit, call).await {
        Ok(answer) => answer.map_err(|status| Error::from_read(&status)),
        Err(_) => Err(Error::unavailable(format!("it does not answer within {limit:.1?}"))),
    }
}
