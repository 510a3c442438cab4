//! The code generated from the `.proto` files, whose comments are its documentation.

#![allow(missing_docs, clippy::all, reason = "generated code")]

/// The client API.
pub mod v1 {
    tonic::include_proto!("tidelog.v1");

    /// What the reflection service shows.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("public_descriptors");
}

/// Messages in their stored form.
pub mod batch {
    pub mod v1 {
        tonic::include_proto!("tidelog.batch.v1");
    }
}

/// The storage nodes' API.
pub mod bookie {
    pub mod v1 {
        tonic::include_proto!("tidelog.bookie.v1");
    }
}

/// The metadata service's API, and the records that it stores.
pub mod metadata {
    pub mod v1 {
        tonic::include_proto!("tidelog.metadata.v1");
    }
}

/// What brokers ask of each other's partitions.
pub mod owner {
    pub mod v1 {
        tonic::include_proto!("tidelog.owner.v1");
    }
}

/// What brokers ask of each other's queues.
pub mod queue {
    pub mod v1 {
        tonic::include_proto!("tidelog.queue.v1");
    }
}

/// The stored state of a partition.
pub mod state {
    pub mod v1 {
        tonic::include_proto!("tidelog.state.v1");
    }
}
