//! What confluent-kafka's serializers have written, through `consume`, REST and the console.

use std::process::Command;

use serde_json::{Value, json};

use crate::console::browse;
use crate::harness::{Cluster, Process, in_repository, run, run_with_input, tool};
use crate::steps::cli;

const ORDER: &str = r#"{"number":9007199254740993,"items":[{"name":"tea"}],"note":"<b>für</b> dich","state":"PAID","total":"-12.30","day":"2026-01-31","at":"2026-01-31T12:00:00Z","tags":{"raw":"/wA="}}"#;
const LINE: &str = r#"{"item":{"name":"cup"},"paid_at":"2026-01-31T12:00:00Z","count":0}"#;

#[test]
fn avro_protobuf_and_json_schema_are_shown_decoded_and_anything_else_as_it_is_with_the_reason() {
    let cluster = Cluster::plan_dev();
    let (address, login) = (cluster.sandbox.address(), cluster.sandbox.write("login", "\u{feff}reader:pass:word\r\n"));
    let url = format!("http://{address}");
    let cluster = cluster
        .with_flag("dev", "--schema-registry", &url)
        .with_flag("dev", "--schema-registry-login-file", &login)
        .started();
    cluster.create_topic("orders", "{}");
    let mut python = Command::new(tool("python"));
    python.arg("-B").arg(in_repository("cli/tests/e2e/schemas/serializers.py"));
    let mut registry = Process::start(python.args([address, cluster.bootstrap(), cluster.sandbox.path("protos")]));
    let input = registry.stdin();
    registry.wait_for_stdout("published");
    let consume = |flags: &str| {
        run(&mut cli(&cluster, &format!("consume orders --until-end --schema-registry {url} {flags}"))).success()
    };
    let logged_in = |flags: &str| consume(&format!("--schema-registry-login-file {login} {flags}"));

    let output = logged_in("--count 6");
    let expected = [ORDER, LINE, r#"{"cents":5}"#, r#"{"ping":1}"#, LINE, r#"{"name":"pot"}"#];
    assert_eq!((Vec::from_iter(output.text().lines()), &*output.stderr), (expected.to_vec(), ""));
    let output = logged_in("--from 6");
    assert!(output.stdout.ends_with(b"\n\0\0\0\x03\xe7lost\nplain\n"));
    let reasons =
        ["it does not decode with schema 3", "schema 999 cannot be used: the registry has no", "it names no schema"];
    for (offset, reason) in (6..).zip(reasons) {
        assert!(
            output.stderr.contains(&format!("offset {offset} of partition 0 is shown as it is: {reason}")),
            "{}",
            output.stderr
        );
    }
    assert!(consume("--count 1").stderr.contains("the schema registry answers 401"));
    assert_eq!(logged_in("--key order-7").text(), format!("{ORDER}\n"));

    // An export stays one, whatever has been added to it.
    let exported = logged_in("--json");
    run_with_input(&mut cli(&cluster, "produce copy --format messages"), &exported.stdout).success();
    let raw = |topic| run(&mut cli(&cluster, &format!("consume {topic} --until-end"))).success().stdout;
    assert_eq!(raw("copy"), raw("orders"));
    let first: Value = serde_json::from_str(exported.text().lines().next().unwrap()).unwrap();
    let key = json!({"format": "avro", "schema_id": "2", "text": "\"order-7\""});
    assert_eq!(first["decoded"], json!({"key": key, "body": {"format": "avro", "schema_id": "3", "text": ORDER}}));
    let fetched = |query| {
        cluster.broker().get(&format!("/v1/topics/orders/partitions/0/messages{query}")).json(200)["messages"].take()
    };
    assert_eq!([&fetched("?decode=true")[0]["decoded"], &fetched("")[0]["decoded"]], [&first["decoded"], &Value::Null]);

    let file = cluster.sandbox.path("orders.parquet");
    logged_in(&format!("--parquet {file}"));
    let query = "import duckdb, sys; print(duckdb.execute(\"select max(body_decoded->>'total'), count(decode_error) from read_parquet(?)\", sys.argv[1:]).fetchall())";
    assert_eq!(run(Command::new(tool("python")).args(["-c", query, &file])).success().text(), "[('-12.30', 3)]\n");

    browse("decoded", &cluster.broker().address);
    let peek = format!(
        "subscription peek orders mail --dead-letters --schema-registry {url} --schema-registry-login-file {login}"
    );
    assert!(run(&mut cli(&cluster, &peek)).success().text().contains("9007199254740993"));
    drop(input);
    registry.wait().success();
    assert!(logged_in("--count 1").stderr.contains("the schema registry cannot be reached"));
    assert!(logged_in("--key order-7").stderr.contains("--key passes over messages whose keys are not decoded"));
    assert!(logged_in(&format!("--parquet {file}")).stderr.contains("9 messages could not be decoded"));
    assert_eq!(fetched("?decode=true")[0]["decoded"], first["decoded"]);
}

#[test]
fn a_password_in_a_registrys_address_is_refused() {
    let arguments = ["consume", "orders", "--schema-registry", "http://me:secret@127.0.0.1:1"];
    run(&mut crate::harness::tidelog(arguments)).failure(2, &["--schema-registry-login-file"]);
}
