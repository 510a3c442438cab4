//! The SQS door.

pub(crate) mod wire;
