//! The front doors: thin translations from gRPC and REST onto the core.

use tidelog_env::server::Server;

use crate::core::Core;

/// Adds every door's routes.
pub(crate) fn add(server: Server, _core: &Core) -> Server {
    server
}
