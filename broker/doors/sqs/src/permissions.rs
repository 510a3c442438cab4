//! AddPermission and RemovePermission, which edit a queue's `Policy`. That is only read back: tokens decide who may do what.

use serde_json::{Value, json};

use crate::attributes::{Edit, POLICY};
use crate::fault::{Code, Fault, Faulty, required};
use crate::protocol::{List, parameters};
use crate::{Call, identifiers};

/// The most that one statement may have.
const ACTIONS: usize = 7;

parameters! {
    Permission {
        queue_url: Option<String>,
        label: Option<String>,
        #[serde(rename = "AWSAccountIds")]
        accounts: List<String>,
        actions: List<String>,
    }
}

pub(crate) async fn add(
    call: &Call<'_>,
    Permission { queue_url, label, accounts, actions }: Permission,
) -> Faulty<Value> {
    let label = required("Label", label)?;
    if !identifiers::is_plain(&label) {
        return Err(Fault::invalid_value(
            "Label",
            label,
            "Use up to 80 alphanumeric characters, hyphens and underscores",
        ));
    }
    if actions.0.len() > ACTIONS {
        return Err(Code::OverLimit.saying(format!("A statement can have at most {ACTIONS} actions.")));
    }
    let principals = one_or_more("AWSAccountIds", accounts, |account| format!("arn:aws:iam::{account}:root"))?;
    let actions = one_or_more("Actions", actions, |action| format!("SQS:{action}"))?;
    edit(call, queue_url, |statements, arn| {
        if statements.iter().any(|statement| statement["Sid"] == label) {
            return Err(Fault::invalid_value("Label", &label, "Already exists"));
        }
        let principal = json!({ "AWS": principals });
        statements.push(
            json!({ "Sid": label, "Effect": "Allow", "Principal": principal, "Action": actions, "Resource": arn }),
        );
        Ok(())
    })
    .await
}

pub(crate) async fn remove(call: &Call<'_>, Permission { queue_url, label, .. }: Permission) -> Faulty<Value> {
    let label = required("Label", label)?;
    edit(call, queue_url, |statements, _| {
        let removed = statements.extract_if(.., |statement| statement["Sid"] == label).count();
        if removed > 0 { Ok(()) } else { Err(Fault::invalid_value("Label", &label, "can't find label")) }
    })
    .await
}

/// A policy has a single item without a list around it.
fn one_or_more(parameter: &str, List(items): List<String>, write: fn(&String) -> String) -> Faulty<Value> {
    match &items[..] {
        [] => Err(Fault::missing(parameter)),
        [single] => Ok(write(single).into()),
        _ => Ok(items.iter().map(write).collect()),
    }
}

/// Edits the policy's statements, given the queue's ARN. A policy without any goes.
async fn edit(
    call: &Call<'_>,
    queue_url: Option<String>,
    edit: impl Fn(&mut Vec<Value>, &str) -> Faulty<()>,
) -> Faulty<Value> {
    let queue = call.latest_queue(queue_url.as_deref()).await?;
    let arn = call.addresses.arn(&queue.name);
    let revising = call.services.sqs.revise(&call.caller, &queue, |queue, record| {
        let present = record.attributes.get(POLICY).and_then(|text| serde_json::from_str(text).ok());
        let new = || json!({ "Version": "2008-10-17", "Id": format!("{arn}/SQSDefaultPolicy") });
        let mut policy = present.filter(Value::is_object).unwrap_or_else(new);
        let mut statements = match policy["Statement"].take() {
            Value::Array(statements) => statements,
            Value::Null => Vec::new(),
            single => vec![single],
        };
        edit(&mut statements, &arn)?;
        let has_any = !statements.is_empty();
        policy["Statement"] = statements.into();
        let text = if has_any { policy.to_string() } else { String::new() };
        Edit::of(call, queue, &mut record.attributes).apply(&[(POLICY.to_owned(), text)].into())
    });
    revising.await.map(|()| Value::Null)
}
