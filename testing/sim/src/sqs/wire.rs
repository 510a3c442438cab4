//! Just enough of an SQS client: one signed request in the JSON protocol, on a connection of its own.

use anyhow::{Context, Result};
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tidelog_env::Env;
use tidelog_proto::wire::v1;

const REGION: &str = "us-east-1";
const ACCOUNT: &str = "000000000000";

/// A request, or one entry of a batch, that has been refused.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// As in the query protocol, which is what SDKs show.
    pub(crate) code: String,
    pub(crate) message: String,
    /// Whether an SDK tries again.
    pub(crate) is_transient: bool,
}

pub(crate) type Outcome = Result<Value, Refusal>;

/// Only the name in it counts.
pub(crate) fn url(queue: &str) -> String {
    format!("https://sqs.example/{ACCOUNT}/{queue}")
}

pub(crate) fn arn(queue: &str) -> String {
    format!("arn:aws:sqs:{REGION}:{ACCOUNT}:{queue}")
}

/// Fails if no answer comes.
pub(crate) async fn call(
    env: &Env,
    (address, key): (&str, &v1::GetAccessKeyResponse),
    action: &str,
    parameters: &Value,
) -> Result<Outcome> {
    let (body, target) = (parameters.to_string(), format!("AmazonSQS.{action}"));
    let headers = [("host", address), ("content-type", "application/x-amz-json-1.0"), ("x-amz-target", &target)];
    let identity = Credentials::new(&key.access_key_id, &key.secret_access_key, None, None, "simulation").into();
    let signing = SigningParams::builder().identity(&identity).region(REGION).name("sqs").time(env.clock.now());
    let signing = signing.settings(SigningSettings::default()).build()?.into();
    let signable = SignableBody::Bytes(body.as_bytes());
    let signable = SignableRequest::new("POST", format!("https://{address}/"), headers.into_iter(), signable)?;
    let signature = sign(signable, &signing)?.into_parts().0;
    let request = headers.into_iter().fold(http::Request::post("/"), |it, (name, value)| it.header(name, value));
    let mut request = request.body(Full::new(Bytes::from(body)))?;
    signature.apply_to_request_http1x(&mut request);

    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(env.network.connect(address).await?)).await?;
    // The connection closes once its sender is gone.
    let exchange = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        anyhow::Ok((head, body.collect().await?.to_bytes()))
    };
    let (head, body) = futures::join!(exchange, connection).0?;
    let body: Value = serde_json::from_slice(&body).expect("a broker's answer is JSON");
    if head.status == StatusCode::OK {
        return Ok(Ok(body));
    }
    let code = head.headers.get("x-amzn-query-error").and_then(|it| it.to_str().ok()?.split_once(';'));
    let code = code.expect("a refusal has a code").0.to_owned();
    let is_transient = head.status.is_server_error() || code == "RequestThrottled";
    Ok(Err(Refusal { code, message: text(&body["message"]), is_transient }))
}

/// The parameters of a batch. Each entry gets its place for an id.
fn batch(queue: &str, entries: impl IntoIterator<Item = Value>) -> Value {
    let named = |(place, mut entry): (usize, Value)| {
        entry["Id"] = place.to_string().into();
        entry
    };
    json!({ "QueueUrl": url(queue), "Entries": Value::from_iter(entries.into_iter().enumerate().map(named)) })
}

/// The action and the parameters for some entries. A single one may go without a batch.
pub(crate) fn request(action: &str, queue: &str, entries: &[Value], prefers_single: bool) -> (String, Value) {
    match entries {
        [single] if prefers_single => {
            let mut parameters = single.clone();
            parameters["QueueUrl"] = url(queue).into();
            (action.to_owned(), parameters)
        }
        _ => (format!("{action}Batch"), batch(queue, entries.iter().cloned())),
    }
}

/// What has become of each of the `count` entries of such a request.
pub(crate) fn outcomes(action: &str, result: Value, count: usize) -> Result<Vec<Outcome>> {
    if !action.ends_with("Batch") {
        return Ok(vec![Ok(result)]);
    }
    let refusal = |entry: &Value| Refusal {
        code: text(&entry["Code"]),
        message: text(&entry["Message"]),
        is_transient: entry["SenderFault"] == false,
    };
    let outcome = |place: usize| {
        let find = |list: &str| items(&result[list]).iter().find(|entry| text(&entry["Id"]) == place.to_string());
        let found = find("Successful").cloned().map(Ok).xor(find("Failed").map(refusal).map(Err));
        found.with_context(|| format!("entry {place} does not have one outcome in {result}"))
    };
    (0..count).map(outcome).collect()
}

/// An object without its members that are null.
pub(crate) fn present(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|members| members.retain(|_, value| !value.is_null()));
    object
}

/// An answer leaves an empty list out.
pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// The offset that the `SequenceNumber` among some members stands for.
pub(crate) fn sequence_of(members: &Value) -> Result<u64> {
    let number = text(&members["SequenceNumber"]).parse::<u64>().ok().and_then(|it| it.checked_sub(10_u64.pow(19)));
    number.with_context(|| format!("{members} has no sequence number"))
}
