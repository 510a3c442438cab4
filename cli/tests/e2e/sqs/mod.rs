//! The SQS API, in its JSON protocol.

mod dead_letters;
mod queues;
mod stock;
mod with_other_doors;

use serde_json::{Value, json};

use crate::harness::{Cluster, Node, Reply, request_with, wait_for};

fn request(broker: &Node, action: &str, parameters: &Value) -> Reply {
    let target = format!("AmazonSQS.{action}");
    request_with(&broker.address, "POST", "/", &[("x-amz-target", &target)], parameters.to_string().as_bytes()).unwrap()
}

/// A queue, as one broker serves it.
#[derive(Clone, Copy)]
struct Queue<'a>(&'a Node, &'a str);

impl<'a> Queue<'a> {
    #[track_caller]
    fn create(cluster: &'a Cluster, name: &'a str, mut attributes: Value) -> Self {
        if name.ends_with(".fifo") {
            attributes["FifoQueue"] = "true".into();
        }
        request(cluster.broker(), "CreateQueue", &json!({"QueueName": name, "Attributes": attributes})).json(200);
        Self(cluster.broker(), name)
    }

    fn arn(self) -> String {
        format!("arn:aws:sqs:us-east-1:000000000000:{}", self.1)
    }

    fn request(self, action: &str, mut parameters: Value) -> Reply {
        // As an application has it from AWS.
        parameters["QueueUrl"] = format!("https://sqs.us-east-1.example/123456789012/{}", self.1).into();
        request(self.0, action, &parameters)
    }

    #[track_caller]
    fn call(self, action: &str, parameters: Value) -> Value {
        self.request(action, parameters).json(200)
    }

    /// The code that SDKs show.
    #[track_caller]
    fn refusal(self, action: &str, parameters: Value) -> String {
        let reply = self.request(action, parameters);
        assert!((400..500).contains(&reply.status), "{}", reply.text);
        reply.headers["x-amzn-query-error"].to_str().unwrap().strip_suffix(";Sender").unwrap().to_owned()
    }

    /// Returns its id.
    #[track_caller]
    fn send(self, body: &str) -> Value {
        self.call("SendMessage", json!({"MessageBody": body}))["MessageId"].take()
    }

    /// Up to ten of the messages that there are now, with all their attributes.
    #[track_caller]
    fn receive(self, mut parameters: Value) -> Vec<Value> {
        let all = json!({"MaxNumberOfMessages": 10, "AttributeNames": ["All"], "MessageAttributeNames": ["All"]});
        parameters.as_object_mut().unwrap().extend(all.as_object().unwrap().clone());
        self.call("ReceiveMessage", parameters)["Messages"].as_array().cloned().unwrap_or_default()
    }

    /// Waits for some.
    fn next(self) -> Vec<Value> {
        wait_for("a message", || Some(self.receive(json!({"WaitTimeSeconds": 1}))).filter(|some| !some.is_empty()))
    }

    #[track_caller]
    fn delete(self, message: &Value) {
        self.call("DeleteMessage", json!({"ReceiptHandle": message["ReceiptHandle"]}));
    }

    #[track_caller]
    fn attribute(self, name: &str) -> Value {
        self.call("GetQueueAttributes", json!({"AttributeNames": [name]}))["Attributes"][name].take()
    }
}

fn bodies(messages: &[Value]) -> Vec<&str> {
    messages.iter().map(|message| message["Body"].as_str().unwrap()).collect()
}
