//! The REST API against its own description, by schemathesis.

use std::process::Command;

use crate::harness::{in_repository, run, tool};
use crate::security::{ADMIN, Secured};

/// Most requests are about what exists, since a made-up name gets no further than a 404.
const SETTINGS: &str = r#"
[parameters]
"path.topic" = "orders"
"path.group" = "billing"
"path.subscription" = "mail"
"path.partition" = 0
"#;

#[test]
fn schemathesis_finds_no_server_error_and_no_answer_that_the_description_lacks() {
    let secured = Secured::with_orders();
    let (sandbox, url) = (&secured.0.sandbox, format!("http://{}/v1/openapi.json", secured.address()));
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance";
    for (settings, flags) in [(SETTINGS, "--exclude-method DELETE --max-examples 15"), ("", "--max-examples 5")] {
        let mut command = Command::new(tool("schemathesis"));
        command.current_dir(sandbox.path("")).args(["--config-file", &sandbox.write("settings.toml", settings)]);
        command.args(["run", &url, "--header", &format!("Authorization: Bearer {ADMIN}"), "--checks", checks]);
        command.args("--phases examples,fuzzing --seed 1 --no-color --suppress-health-check all".split(' '));
        command.env("SCHEMATHESIS_HOOKS", in_repository("cli/tests/e2e/openapi/hooks.py"));
        command.env("CLOSED_ADDRESS", sandbox.address()).env("PYTHONDONTWRITEBYTECODE", "1");
        let output = run(command.args(flags.split(' ')));
        println!("{}", output.text());
        output.success();
    }
    assert!(secured.0.broker().is_running());
}
