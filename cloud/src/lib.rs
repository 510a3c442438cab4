//! Object stores, and the cache in front of them.
