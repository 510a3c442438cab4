//! Metrics, logs and traces.

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{TraceService, TraceServiceServer};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::trace::v1::Span;
use serde_json::json;
use tonic::{Request, Response};

use crate::harness::{Cluster, request_with, wait_until};

#[test]
fn lag_and_dead_letters_are_told_by_one_broker_and_a_healthy_cluster_logs_only_what_it_is_told_to_do() {
    let cluster = Cluster::start(1, 3, 2);
    let (broker, mail) = (cluster.broker(), "/v1/topics/t/subscriptions/mail");
    cluster.create_topic("t", json!({"partitions": 2}));
    broker.put(mail, json!({"mode": "fifo", "on_exhausted": "block_key"})).json(201);
    broker
        .post(
            "/v1/topics/t/messages",
            json!(["a", "b", "c"].map(|key| json!({"key": key, "body": key, "partition": 0}))),
        )
        .json(201);
    broker.put("/v1/topics/t/partitions/0/offsets/g", json!({"committed": 1})).json(204);
    let receipt =
        &broker.post(&format!("{mail}/receive"), json!({"max": 1, "wait": "30s"})).json(200)["messages"][0]["receipt"];
    broker.post(&format!("{mail}/reject"), json!({"receipts": [receipt]})).json(204);
    assert_eq!(broker.get(&format!("{mail}/peek?blocked=true")).json(200)["messages"].as_array().unwrap().len(), 1);

    let told = |series: &str| -> Vec<_> {
        cluster.brokers.iter().filter_map(|it| it.get("/metrics").metric(series)).collect()
    };
    let expected: [(_, &[_]); 5] = [
        (r#"tidelog_group_lag_messages{group="g",topic="t"}"#, &[2.0]),
        (r#"tidelog_subscription_backlog_messages{topic="t",subscription="mail"}"#, &[3.0]),
        (r#"tidelog_subscription_blocked_messages{topic="t",subscription="mail"}"#, &[1.0]),
        (r#"tidelog_cluster_nodes{role="bookie",state="up"}"#, &[3.0, 3.0]),
        (concat!(r#"tidelog_build_info{version=""#, env!("CARGO_PKG_VERSION"), r#""}"#), &[1.0, 1.0]),
    ];
    expected.into_iter().for_each(|(series, values)| wait_until(series, || told(series) == values));
    assert!(told(r#"tidelog_group_retention_left_seconds{group="g",topic="t"}"#)[0] > 6.0 * 86_400.0);

    let traffic = broker.get("/v1/cluster/traffic").json(200);
    let brokers = || traffic["brokers"].as_array().unwrap().iter();
    let timed = brokers().flat_map(|it| it["latency_counts"].as_array().unwrap()).filter_map(|count| count.as_u64());
    assert_eq!((brokers().filter_map(|it| it["published_messages"].as_u64()).sum(), timed.sum()), (3_u64, 1_u64));
    let partitions = &broker.get("/v1/topics/t").json(200)["partitions"];
    assert!(partitions[0]["bookie_bytes"].as_u64() > Some(0) && partitions[1]["bookie_bytes"] == 0);

    let logs: String = cluster.brokers.iter().chain(&cluster.bookies).map(|node| node.process().stderr()).collect();
    let informed: Vec<_> = logs.lines().filter(|line| !line.contains(" WARN ")).collect();
    assert!(informed.len() == 2 && informed[0].contains(r#"action="create topic" on="t""#), "{logs}");
}

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<Response<ExportTraceServiceResponse>> {
        let scopes = request.into_inner().resource_spans.into_iter().flat_map(|resource| resource.scope_spans);
        self.0.lock().unwrap().extend(scopes.flat_map(|scope| scope.spans));
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[test]
fn a_trace_goes_from_a_request_through_its_message_to_a_worker_and_its_spans_to_the_collector() {
    let (cluster, runtime, collector) =
        (Cluster::plan_dev(), tokio::runtime::Runtime::new().unwrap(), Collector::default());
    let address = cluster.sandbox.address();
    runtime.spawn(
        tonic::transport::Server::builder().serve(address.parse().unwrap(), TraceServiceServer::new(collector.clone())),
    );
    let cluster = cluster.with_flag("dev", "--otlp-endpoint", &format!("http://{address}")).started();
    let (broker, parent) = (cluster.broker(), |trace: u8, flags| format!("00-{trace:032x}-00000000000000aa-{flags}"));
    let messages = json!([
        {"body": "inherits"},
        {"body": "has its own", "headers": {"traceparent": parent(2, "01")}},
        {"body": "is not recorded", "headers": {"traceparent": parent(3, "00")}},
    ]);
    let headers = [("traceparent", &*parent(1, "01"))];
    request_with(&broker.address, "POST", "/v1/topics/t/messages", &headers, messages.to_string().as_bytes())
        .unwrap()
        .json(201);
    broker.put("/v1/topics/t/subscriptions/s", "").json(201);
    let received = broker.post("/v1/topics/t/subscriptions/s/receive", json!({"max": 3, "wait": "30s"})).json(200);
    let carried = [0, 1, 2].map(|index| received["messages"][index]["headers"]["traceparent"].clone());
    assert_eq!(carried, [parent(1, "01"), parent(2, "01"), parent(3, "00")]);

    wait_until("the spans", || collector.0.lock().unwrap().len() >= 4);
    let spans = collector.0.lock().unwrap();
    let mut seen: Vec<_> =
        spans.iter().map(|span| (span.trace_id[15], span.parent_span_id[7], span.name.as_str())).collect();
    seen.sort_unstable();
    assert_eq!(seen, [(1, 0xaa, "deliver t"), (1, 0xaa, "publish t"), (2, 0xaa, "deliver t"), (2, 0xaa, "publish t")]);
}
