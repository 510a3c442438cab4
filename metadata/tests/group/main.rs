//! Groups of metadata nodes and their clients, over loopback TCP.

#![cfg(test)]

mod clients;
mod harness;
mod members;
