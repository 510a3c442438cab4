//! Compiles the `.proto` files with protox, so that building needs no protoc.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use prost_build::{Method, Service, ServiceGenerator};

/// The messages that REST shows as they are, and their names in its OpenAPI description.
const JSON: [(&str, &str); 13] = [
    ("Holdup", "Holdup"),
    ("Counts", "Counts"),
    ("GetTrafficResponse", "Traffic"),
    ("GroupMember", "Member"),
    ("HeldRun", "HeldRun"),
    ("Loss", "Loss"),
    ("Move", "Move"),
    ("Partition", "Partition"),
    ("PartitionOffset", "PartitionOffset"),
    ("ReopenTopicResponse", "Reopening"),
    ("Store", "Store"),
    ("SubscriptionWorker", "Worker"),
    ("Traffic", "BrokerTraffic"),
];

/// Their fields that REST shows in another form.
const JSON_FIELDS: [(&str, &str); 16] = [
    ("Counts.oldest_age", SECONDS),
    ("Counts.oldest_age", r#"#[serde(rename = "oldest_age_seconds")]"#),
    ("Holdup.age", SECONDS),
    ("Holdup.age", r#"#[serde(rename = "age_seconds")]"#),
    ("Partition.holdup", r#"#[serde(skip_serializing_if = "Option::is_none")]"#),
    ("GroupMember.coordinator", NULL_IF_EMPTY),
    ("GroupMember.instance", NULL_IF_EMPTY),
    ("GroupMember.label", NULL_IF_EMPTY),
    ("Partition.held_by", r#"#[serde(skip_serializing_if = "Vec::is_empty")]"#),
    ("Partition.owner", NULL_IF_EMPTY),
    ("Partition.reader", "#[serde(skip)]"),
    ("Partition.zone", r#"#[serde(skip_serializing_if = "String::is_empty")] #[schema(required = false)]"#),
    ("Store.problem", "#[serde(skip)]"),
    ("SubscriptionWorker.broker", NULL_IF_EMPTY),
    ("SubscriptionWorker.id", NULL_IF_EMPTY),
    ("SubscriptionWorker.label", NULL_IF_EMPTY),
];
const NULL_IF_EMPTY: &str = r#"#[serde(serialize_with = "crate::json::null_if_empty")] #[schema(nullable)]"#;
const SECONDS: &str = r#"#[serde(serialize_with = "crate::json::seconds")] #[schema(value_type = Option<f64>)]"#;

/// The methods that carry batches. Each gets a constant in place of a generated server: see `src/bulk`.
const BULK: [&str; 8] = [
    "/tidelog.batch.v1.Batches/Fetch",
    "/tidelog.batch.v1.Batches/FetchAhead",
    "/tidelog.batch.v1.Batches/Publish",
    "/tidelog.batch.v1.Batches/PublishStream",
    "/tidelog.bookie.v1.Bookie/Append",
    "/tidelog.bookie.v1.Bookie/Read",
    "/tidelog.queue.v1.Queues/Take",
    "/tidelog.v1.Subscriptions/Work",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=tidelog");
    // Reflection shows clients the client API only.
    let public = PathBuf::from(env::var("OUT_DIR")?).join("public_descriptors.bin");
    fs::write(public, compile("tidelog/v1")?.encode_file_descriptor_set())?;

    let services = || tonic_prost_build::configure().build_transport(false);
    let clients = services().build_server(false).codec_path("crate::codec::ClientCodec").service_generator();
    let servers = services().build_client(false).codec_path("crate::codec::ServerCodec").service_generator();
    let mut config = prost_build::Config::new();
    for (message, name) in JSON {
        let derive = format!("#[derive(serde::Serialize, utoipa::ToSchema)] #[schema(as = {name})]");
        config.message_attribute(format!(".tidelog.v1.{message}"), derive);
    }
    for message in [".tidelog.v1.Move", ".tidelog.v1.PartitionOffset"] {
        config.message_attribute(message, "#[derive(serde::Deserialize)]");
    }
    for (field, attribute) in JSON_FIELDS {
        config.field_attribute(format!(".tidelog.v1.{field}"), attribute);
    }
    config
        .include_file("packages.rs")
        .bytes(["."])
        .btree_map(["."])
        .service_generator(Box::new(Both([clients, servers])))
        .compile_fds(compile("tidelog")?.file_descriptor_set())?;
    Ok(())
}

/// Clients and servers are generated apart, because they use different codecs.
struct Both([Box<dyn ServiceGenerator>; 2]);

impl ServiceGenerator for Both {
    fn generate(&mut self, mut service: Service, code: &mut String) {
        let [clients, servers] = &mut self.0;
        clients.generate(service.clone(), code);
        service.methods.retain(|Method { name, proto_name, input_type, output_type, .. }| {
            let (constant, path) =
                (name.to_uppercase(), format!("/{}.{}/{proto_name}", service.package, service.proto_name));
            let is_bulk = BULK.contains(&path.as_str());
            if is_bulk {
                let method = format!("crate::bulk::Method<{input_type}, {output_type}>");
                code.push_str(&format!("pub const {constant}: {method} = crate::bulk::Method::new({path:?});\n"));
            }
            !is_bulk
        });
        servers.generate(service, code);
    }

    fn finalize(&mut self, code: &mut String) {
        self.0.iter_mut().for_each(|generator| generator.finalize(code));
    }
}

fn compile(dir: &str) -> Result<protox::Compiler, Box<dyn Error>> {
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_imports(true).include_source_info(true).open_files(files_under(Path::new(dir))?)?;
    Ok(compiler)
}

fn files_under(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(files_under(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "proto") {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
