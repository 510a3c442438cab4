//! The console, in Chromium.

use std::process::Command;

use crate::harness::{in_repository, run, tool};
use crate::security::{ADMIN, Secured};

/// Runs one of the scripts in this folder against the broker at `address`.
fn browse(scenario: &str, address: &str) {
    let script = in_repository(&format!("cli/tests/e2e/console/{scenario}.py"));
    run(Command::new(tool("python")).arg("-B").arg(script).args([address, ADMIN])).success();
}

#[test]
fn a_browser_publishes_browses_html_as_text_and_redrives_a_dead_letter() {
    let secured = Secured::start();
    browse("browser", secured.address());
    let page = secured.send("", "GET /", "");
    assert!(page.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
}

#[test]
fn what_is_typed_and_clicked_is_taken_as_it_was_meant() {
    browse("gestures", Secured::start().address());
}
