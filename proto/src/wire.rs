//! The code generated from the `.proto` files, whose comments are its documentation. Each package is a module, and
//! [`v1`] is the client API.

#![allow(missing_docs, unreachable_pub, clippy::all, reason = "generated code")]

pub use self::packages::tidelog::*;

mod packages {
    tonic::include_proto!("packages");
}

/// What the reflection service shows.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("public_descriptors");
