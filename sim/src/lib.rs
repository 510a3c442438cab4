//! A seeded simulation of a whole Tidelog cluster.
