//! Stock clients that have been given only an endpoint, through the death of brokers and with signatures.
//!
//! The drivers are in `testing/sqs`. They only report what their libraries tell them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::process::{ChildStdin, Command};

use serde_json::{Value, json};

use crate::harness::{Balancer, Cluster, Process, in_repository, run, wait_until};
use crate::security::Secured;
use crate::steps::retried;

/// A driver has the name of its queue, without `.fifo`.
const QUEUES: [&str; 7] = ["boto3", "boto3.fifo", "sqs-consumer", "sqs-consumer.fifo", "java", "java.fifo", "celery"];

/// In a FIFO queue, a message's group is its body modulo this.
const GROUPS: u32 = 3;

fn client(name: &str, address: &str) -> Command {
    let mut command = Command::new(in_repository("testing/sqs/client"));
    command.args([name, &format!("http://{address}")]);
    command
}

/// The id and the body in each line that begins with `word`.
fn messages<'a>(output: &'a str, word: &'a str) -> impl DoubleEndedIterator<Item = (&'a str, u32)> {
    let lines = output.split_inclusive('\n').filter_map(move |line| line.strip_suffix('\n')?.strip_prefix(word));
    lines.map(|line| line.trim().split_once(' ').unwrap()).map(|(id, body)| (id, body.parse().unwrap()))
}

struct Driver {
    queue: &'static str,
    process: Process,
    input: ChildStdin,
}

impl Driver {
    fn start(queue: &'static str, address: &str, variables: &[(&str, &str)]) -> Self {
        let mut command = client(queue.trim_end_matches(".fifo"), address);
        let mut process = Process::start(command.arg(queue).envs(variables.iter().copied()));
        Self { queue, input: process.stdin(), process }
    }

    fn output(&mut self) -> String {
        assert!(self.process.is_running(), "{} has ended", self.queue);
        self.process.stdout()
    }

    fn latest(&mut self, word: &str) -> u32 {
        messages(&self.output(), word).next_back().map_or(0, |(_, body)| body)
    }

    fn stop_sending(&mut self) {
        writeln!(self.input).unwrap();
        self.process.wait_for_stdout("stopped\n");
    }

    fn wait_until_all_is_done(&mut self) {
        wait_until(&format!("{} to do all that was confirmed", self.queue), || {
            let output = self.output();
            let done = BTreeSet::from_iter(messages(&output, "done"));
            messages(&output, "confirmed").all(|message| done.contains(&message))
        });
    }

    /// Ends it, and returns all that it has printed.
    fn end(self) -> String {
        let Self { mut process, input, .. } = self;
        drop(input);
        process.wait().success().text().to_owned()
    }
}

/// Waits until each driver has done a message that was sent after this call.
fn work_on(drivers: &mut [Driver]) {
    let before = Vec::from_iter(drivers.iter_mut().map(|driver| driver.latest("confirmed")));
    for (driver, before) in drivers.iter_mut().zip(before) {
        wait_until(&format!("{} to work on", driver.queue), || driver.latest("done") > before + 5);
    }
}

fn backlog(cluster: &Cluster, queue: &str) -> Value {
    retried(|| cluster.broker().get(&format!("/v1/topics/{queue}/subscriptions/sqs"))).json(200)["backlog"].take()
}

/// Sending a batch again has stored nothing twice, and no message was done before an earlier one of its group.
fn check_order(queue: &str, output: &str) {
    let (mut ids, mut next) = (BTreeMap::new(), Vec::from_iter(0..GROUPS));
    for (id, body) in messages(output, "done") {
        match ids.insert(body, id) {
            Some(earlier) => assert_eq!(earlier, id, "{queue} has {body} twice"),
            None => {
                let expected = &mut next[(body % GROUPS) as usize];
                assert_eq!(body, *expected, "{queue} is out of order");
                *expected += GROUPS;
            }
        }
    }
}

fn check_that_nothing_deleted_comes_again(queue: &str, output: &str) {
    let mut deleted = BTreeSet::new();
    for line in output.lines() {
        match Vec::from_iter(line.split(' '))[..] {
            ["deleted", id] => drop(deleted.insert(id)),
            ["done" | "skipped", id, _] => assert!(!deleted.contains(id), "{queue} got {id} after its deletion"),
            _ => {}
        }
    }
    // The other libraries delete by themselves, and do not tell.
    assert_eq!(deleted.is_empty(), !queue.starts_with("boto3") && !queue.starts_with("java"), "{queue}");
}

/// Each message has come with the three attributes that Java's driver sends.
fn check_attributes(output: &str) {
    let count = |start: &str| output.lines().filter(|line| line.starts_with(start)).count();
    let received = count("done ") + count("skipped ");
    for attribute in ["city String 5ac3bc72696368", "price Number.euro 312e35", "Logo Binary.gif 00ff0a"] {
        assert_eq!(count(&format!("attribute {attribute}")), received, "{attribute}");
    }
}

#[test]
fn every_library_does_all_its_work_while_each_broker_is_killed() {
    let cluster = Cluster::start(1, 3, 3);
    let balancer = Balancer::start(&cluster);
    let mut drivers = QUEUES.map(|queue| Driver::start(queue, &balancer.address, &[]));
    work_on(&mut drivers);

    // Each broker in turn, which breaks every connection. Then the owner of any queue that has always moved away in time.
    let (mut brokers, mut spared) = (cluster.brokers.iter(), Vec::from(QUEUES));
    while let Some(victim) = brokers.next().or_else(|| Some(cluster.owner(spared.first()?, 0))) {
        spared.retain(|queue| cluster.owner(queue, 0).address != victim.address);
        victim.kill();
        work_on(&mut drivers);
        victim.restart();
    }

    drivers.iter_mut().for_each(Driver::stop_sending);
    for mut driver in drivers {
        let queue = driver.queue;
        wait_until(&format!("{queue} to be empty"), || backlog(&cluster, queue) == 0);
        driver.wait_until_all_is_done();
        let output = driver.end();
        assert!(output.contains("skipped "), "{queue} has never had to take a message again");
        if queue.ends_with(".fifo") {
            check_order(queue, &output);
        }
        check_that_nothing_deleted_comes_again(queue, &output);
        if queue.starts_with("java") {
            check_attributes(&output);
        }
    }
}

#[test]
fn the_command_line_deletes_with_a_receipt_from_a_killed_owner() {
    let cluster = Cluster::start(1, 3, 3);
    let balancer = Balancer::start(&cluster);
    let aws = |arguments: &str| run(client("aws", &balancer.address).arg("sqs").args(arguments.split(' ')));
    let answer = |arguments: &str| serde_json::from_str::<Value>(aws(arguments).success().text()).unwrap();

    let created = answer("create-queue --queue-name jobs.fifo --attributes FifoQueue=true,VisibilityTimeout=600");
    let url = format!("http://{}/000000000000/jobs.fifo", balancer.address);
    assert_eq!(created, json!({"QueueUrl": url}));
    let send = |body: &str| {
        let ids = format!("--message-group-id order-7 --message-deduplication-id {body}");
        answer(&format!("send-message --queue-url {url} --message-body {body} {ids}"))["MessageId"].take()
    };
    let receive = || answer(&format!("receive-message --queue-url {url} --wait-time-seconds 20"))["Messages"][0].take();
    let (placed, paid, first) = (send("placed"), send("paid"), receive());
    assert_eq!((&first["MessageId"], &first["Body"]), (&placed, &json!("placed")));

    cluster.owner("jobs.fifo", 0).kill();
    assert_eq!(send("paid"), paid);
    let receipt = first["ReceiptHandle"].as_str().unwrap();
    aws(&format!("delete-message --queue-url {url} --receipt-handle {receipt}")).success();
    assert_eq!((receive()["MessageId"].take(), backlog(&cluster, "jobs.fifo")), (paid, json!(1)));

    aws(&format!("delete-queue --queue-url {url}")).success();
    aws("get-queue-url --queue-name jobs.fifo").failure(255, &["AWS.SimpleQueueService.NonExistentQueue"]);
}

#[test]
fn every_library_signs_with_a_tokens_access_key_and_is_refused_with_a_wrong_secret() {
    let secured = Secured::start();
    let printed = run(&mut secured.cli(&secured.token("shop --admin *"), "token access-key --json")).success();
    let key: Value = serde_json::from_str(printed.text()).unwrap();
    let start = |queue, secret| {
        let variables = [("ACCESS_KEY_ID", key["access_key_id"].as_str().unwrap()), ("SECRET_ACCESS_KEY", secret)];
        Driver::start(queue, secured.address(), &variables)
    };

    for (queue, exception) in [
        ("boto3", "ClientError: An error occurred (SignatureDoesNotMatch)"),
        ("celery", "ClientError: An error occurred (SignatureDoesNotMatch)"),
        ("sqs-consumer", "SignatureDoesNotMatch: The request's signature"),
        ("java", "SqsException: The request's signature"),
    ] {
        let mut driver = start(queue, key["secret_access_key"].as_str().unwrap());
        driver.process.wait_for_stdout("done ");
        driver.stop_sending();
        driver.wait_until_all_is_done();
        let refused = start(queue, "wrong").process.wait();
        assert!(refused.stderr.contains(exception) && !refused.text().contains("confirmed"), "{}", refused.stderr);
    }
}
