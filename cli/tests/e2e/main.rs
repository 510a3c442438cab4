//! Tests of the built binary, as real processes. They are one test program, so that it links once.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking, and so do its helpers")]

mod aws;
mod client;
mod commands;
mod console;
mod damage;
mod demo;
mod doctor;
mod durability;
mod everyday;
mod examples;
mod exhaustion;
mod group_client;
mod group_faults;
mod group_numbers;
mod groups;
mod grpc;
mod help;
mod kafka;
mod local;
mod monitoring;
mod openapi;
mod operations;
mod pasts;
mod plan;
mod python_client;
mod queue_faults;
mod relay;
mod rest;
mod round_trip;
mod schemas;
mod security;
mod space;
mod sqs;
mod startup;
mod steps;
mod subscriptions;
mod tiering;
mod transactions;
mod tutorials;
mod upgrade;
mod way_back;

use tidelog_harness as harness;
