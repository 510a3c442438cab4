//! See [`tidelog_fuzz::broker`].

#![cfg_attr(fuzzing, no_main)]

tidelog_fuzz::target!(broker);
