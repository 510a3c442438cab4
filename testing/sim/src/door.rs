//! Single calls to one broker under a token, as an outsider makes them. Nothing is retried here.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::Stream;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::{
    DeleteRecordsRequest, RequestHeader, ResponseHeader, SaslAuthenticateRequest, SaslHandshakeRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use serde_json::Value;
use tidelog_env::network::Connection;
use tidelog_env::{Env, rpc};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic::{Status, Streaming};
use tonic_prost::ProstCodec;

use crate::node::{ADMIN_SECRET, Node};
use crate::sqs::wire::{self, Outcome};

/// Longer than any broker takes to give up by itself.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

/// A request or an answer of the gRPC API.
pub(crate) trait Wire: prost::Message + std::fmt::Debug + Clone + Default + 'static {}

impl<T: prost::Message + std::fmt::Debug + Clone + Default + 'static> Wire for T {}

#[derive(Clone)]
pub(crate) struct Door {
    env: Env,
    channel: Channel,
    address: String,
    kafka_address: String,
    secret: String,
}

impl Door {
    /// With the administrator's token.
    pub(crate) fn of(env: &Env, broker: &Node) -> Self {
        let (address, kafka_address) = (broker.outsiders_address(), broker.outsiders_kafka_address());
        let channel = rpc::channel(env, &address).expect("a node has an address");
        Self { env: env.clone(), channel, address, kafka_address, secret: ADMIN_SECRET.into() }
    }

    pub(crate) fn with_secret(&self, secret: &str) -> Self {
        Self { secret: secret.to_owned(), ..self.clone() }
    }

    /// Calls a method such as `Topics/GetTopic`.
    pub(crate) async fn call<Answer: Wire>(&self, method: &str, request: impl Wire) -> Result<Answer> {
        let call = async {
            let mut answers = self.stream(method, futures::stream::iter([request])).await?;
            let answer = next(&mut answers).await?;
            next(&mut answers).await?;
            answer.ok_or_else(|| Error::outcome_unknown("the call ended without an answer"))
        };
        within_time(call).await
    }

    /// The same for a method with a stream in either direction.
    pub(crate) async fn stream<Answer: Wire>(
        &self,
        method: &str,
        requests: impl Stream<Item: Wire> + Send + 'static,
    ) -> Result<Streaming<Answer>> {
        let (mut grpc, mut request) = (Grpc::new(self.channel.clone()), tonic::Request::new(requests));
        let bearer = format!("Bearer {}", self.secret).parse().expect("a secret is printable");
        request.metadata_mut().insert("authorization", bearer);
        let path = format!("/tidelog.v1.{method}").parse().expect("a method has a plain name");
        let open = async {
            grpc.ready().await.map_err(|error| Error::unavailable(error.to_string()))?;
            Ok(grpc.streaming(request, path, ProstCodec::default()).await.map_err(failure)?.into_inner())
        };
        within_time(open).await
    }

    /// A connection that speaks Kafka's protocol, and has logged in.
    pub(crate) async fn open_kafka(&self) -> Result<KafkaConnection> {
        let connecting = self.env.network.connect(&self.kafka_address).await;
        let mut connection = KafkaConnection(connecting.map_err(|error| Error::outcome_unknown(error.to_string()))?);
        connection.call(1, SaslHandshakeRequest::default().with_mechanism("PLAIN".into())).await?;
        let login = SaslAuthenticateRequest::default().with_auth_bytes(format!("\0\0{}", self.secret).into());
        match ResponseError::try_from_code(connection.call(1, login).await?.error_code) {
            None => Ok(connection),
            Some(ResponseError::SaslAuthenticationFailed) => Err(Error::new(ErrorCode::Unauthenticated, "")),
            Some(other) => Err(Error::outcome_unknown(other.to_string())),
        }
    }

    /// One request of Kafka's protocol, on a connection of its own.
    pub(crate) async fn call_kafka<R: Request>(&self, version: i16, request: R) -> Result<R::Response> {
        within_time(async { self.open_kafka().await?.call(version, request).await }).await
    }

    /// One request of the SQS API, under an access key in place of the token.
    pub(crate) async fn call_sqs(
        &self,
        key: &v1::GetAccessKeyResponse,
        action: &str,
        parameters: &Value,
    ) -> Result<Outcome> {
        let call = wire::call(&self.env, (&self.address, key), action, parameters);
        within_time(async { call.await.map_err(|error| Error::outcome_unknown(error.to_string())) }).await
    }

    /// Kafka's DeleteRecords, which the other doors lack. Returns the partition's start as it is afterwards.
    pub(crate) async fn delete_records(&self, topic: &str, partition: u32, before: u64) -> Result<u64> {
        let asked = DeleteRecordsPartition::default().with_partition_index(partition as i32).with_offset(before as i64);
        let topic = DeleteRecordsTopic::default().with_name(StrBytes::from_string(topic.to_owned()).into());
        let request = DeleteRecordsRequest::default().with_topics(vec![topic.with_partitions(vec![asked])]);
        let answer = self.call_kafka(1, request).await?;
        let outcome = &answer.topics[0].partitions[0];
        let (error_code, start) = (outcome.error_code, outcome.low_watermark);
        let Some(error) = ResponseError::try_from_code(error_code) else { return Ok(start as u64) };
        let code = match error {
            ResponseError::TopicAuthorizationFailed => ErrorCode::PermissionDenied,
            ResponseError::UnknownTopicOrPartition => ErrorCode::TopicNotFound,
            ResponseError::PolicyViolation => ErrorCode::Conflict,
            ResponseError::OffsetOutOfRange => ErrorCode::OffsetOutOfRange,
            _ => ErrorCode::OutcomeUnknown,
        };
        Err(Error::new(code, error.to_string()))
    }
}

pub(crate) struct KafkaConnection(Box<dyn Connection>);

impl KafkaConnection {
    pub(crate) async fn call<R: Request>(&mut self, version: i16, request: R) -> Result<R::Response> {
        let broken = |error: anyhow::Error| Error::outcome_unknown(error.to_string());
        within_time(async { exchange(&mut self.0, version, request).await.map_err(broken) }).await
    }
}

/// A stream's next answer, or `None` at its end.
pub(crate) async fn next<Answer>(answers: &mut Streaming<Answer>) -> Result<Option<Answer>> {
    within_time(async { answers.message().await.map_err(failure) }).await
}

fn failure(status: Status) -> Error {
    Error::from_write(&status)
}

async fn within_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(CALL_TIMEOUT, call).await.unwrap_or_else(|_| Err(Error::outcome_unknown("no answer")))
}

async fn exchange<R: Request>(
    connection: &mut Box<dyn Connection>,
    version: i16,
    request: R,
) -> anyhow::Result<R::Response> {
    let mut frame = BytesMut::new();
    let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
    header.encode(&mut frame, R::header_version(version))?;
    request.encode(&mut frame, version)?;
    connection.write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat()).await?;
    let mut answer = vec![0; connection.read_u32().await? as usize];
    connection.read_exact(&mut answer).await?;
    let mut answer = Bytes::from(answer);
    ResponseHeader::decode(&mut answer, R::Response::header_version(version))?;
    R::Response::decode(&mut answer, version)
}
