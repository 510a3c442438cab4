//! The cluster as its operators see and change it.

mod health;
mod operations;
mod reopen;
#[cfg(test)]
mod tests;
mod traffic;

use tidelog_proto::wire::v1;

use crate::routing::Router;

/// The service for nodes, their health and their traffic. Cheap to clone.
#[derive(Clone)]
pub struct Cluster {
    pub(super) router: Router,
    /// Where clients reach this broker.
    pub(super) client_address: String,
}

impl Cluster {
    /// The nodes and their problems, which anyone may see who reaches the broker.
    pub async fn describe(&self) -> v1::GetClusterResponse {
        let (catalog, status) = tokio::join!(self.router.latest_catalog(), self.router.metadata().status());
        let members = self.router.metadata().members();
        // It looks at every segment.
        self.router.env().compute(move || health::describe(&catalog, status.ok().as_ref(), &members)).await
    }
}
