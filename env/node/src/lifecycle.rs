//! How a running role and whoever started it talk: "I am ready" one way, "please stop" the other.

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// Shared by a role and its starter. Cheap to clone.
#[derive(Clone, Default)]
pub struct Lifecycle {
    ready: watch::Sender<bool>,
    stop: CancellationToken,
}

impl Lifecycle {
    /// Sets what `/readyz` and the gRPC health service say.
    pub fn set_ready(&self, ready: bool) {
        self.ready.send_if_modified(|current| std::mem::replace(current, ready) != ready);
    }

    /// Whether the role is serving.
    pub fn is_ready(&self) -> bool {
        *self.ready.borrow()
    }

    /// Waits until the role is serving.
    pub async fn ready(&self) {
        // `self` holds the sender, so the channel cannot close.
        drop(self.readiness().wait_for(|ready| *ready).await);
    }

    pub(crate) fn readiness(&self) -> watch::Receiver<bool> {
        self.ready.subscribe()
    }

    /// Asks the role to finish its work and return.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    /// Waits until [`Lifecycle::stop`] has been called.
    pub async fn stopping(&self) {
        self.stop.cancelled().await;
    }
}
