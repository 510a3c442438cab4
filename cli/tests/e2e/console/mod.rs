//! The console, in Chromium.

use std::process::Command;

use crate::harness::{in_repository, run, tool};
use crate::security::{ADMIN, Secured};

#[test]
fn a_browser_publishes_browses_html_as_text_and_redrives_a_dead_letter() {
    let (secured, script) = (Secured::start(), in_repository("cli/tests/e2e/console/browser.py"));
    run(Command::new(tool("python")).arg("-B").arg(script).args([secured.address(), ADMIN])).success();
    let page = secured.send("", "GET /", "");
    assert!(page.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
}
