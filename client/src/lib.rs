//! The Rust client for Tidelog.
