//! See [`tidelog_fuzz::sqs`].

#![cfg_attr(fuzzing, no_main)]

tidelog_fuzz::target!(sqs);
