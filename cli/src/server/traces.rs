//! Sends a broker's spans to an OpenTelemetry collector.

use std::time::Duration;

use anyhow::Context;
use clap::Args;
use opentelemetry::KeyValue;
use opentelemetry_otlp::{SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tidelog_client::Trust;
use tidelog_env::{Env, rpc};

use super::parse_address;

const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Endpoint {
    address: String,
    has_tls: bool,
}

#[derive(Args)]
pub(super) struct TracesArg {
    /// Send spans to this collector, by OTLP over gRPC, such as http://127.0.0.1:4317
    #[arg(long, value_name = "URL", value_parser = parse_endpoint)]
    otlp_endpoint: Option<Endpoint>,
}

impl TracesArg {
    /// Exports for as long as `serve` runs. Spans wait in a bounded queue, so a collector that is down costs only them.
    pub(super) async fn export_during(&self, serve: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let Some(Endpoint { address, has_tls }) = &self.otlp_endpoint else { return serve.await };
        let env = if *has_tls { Env::real().with_client_tls(&Trust::system()) } else { Env::real() };
        let exporter = SpanExporter::builder().with_tonic().with_channel(rpc::channel(&env, address)?).build();
        let name = std::env::var("OTEL_SERVICE_NAME").unwrap_or_else(|_| "tidelog".to_owned());
        let version = KeyValue::new("service.version", env!("CARGO_PKG_VERSION"));
        let provider = SdkTracerProvider::builder()
            .with_resource(Resource::builder().with_service_name(name).with_attribute(version).build())
            .with_batch_exporter(exporter.context("cannot export spans")?)
            .build();
        opentelemetry::global::set_tracer_provider(provider.clone());
        let served = serve.await;
        drop(env.compute(move || provider.shutdown_with_timeout(FLUSH_PATIENCE)).await);
        served
    }
}

fn parse_endpoint(url: &str) -> Result<Endpoint, &'static str> {
    let parts = url.trim_end_matches('/').split_once("://").filter(|(scheme, _)| ["http", "https"].contains(scheme));
    let endpoint = parts
        .and_then(|(scheme, rest)| Some(Endpoint { address: parse_address(rest).ok()?, has_tls: scheme == "https" }));
    endpoint.ok_or("expected http://HOST:PORT or https://HOST:PORT")
}
