// Drives sqs-consumer, and sends with AWS's SDK for JavaScript. Argument: QUEUE.
"use strict";

const process = require("node:process");
const { setTimeout: sleep } = require("node:timers/promises");
const { SQS } = require("@aws-sdk/client-sqs");
const { Consumer } = require("sqs-consumer");

const PAUSE_MILLISECONDS = 200;

const name = process.argv[2];
const isFifo = name.endsWith(".fifo");
const sqs = new SQS();

class GiveBack extends Error {}

function say(...words) {
  process.stdout.write(`${words.join(" ")}\n`);
}

function entry(body) {
  const order = isFifo ? { MessageGroupId: `${body % 3}`, MessageDeduplicationId: `${body}` } : {};
  return { Id: `${body}`, MessageBody: `${body}`, ...order };
}

async function send(QueueUrl, batch) {
  const unconfirmed = new Set([0, 1, 2, 3, 4].map((place) => 5 * batch + place));
  while (unconfirmed.size > 0) {
    try {
      const { Successful = [] } = await sqs.sendMessageBatch({ QueueUrl, Entries: [...unconfirmed].map(entry) });
      for (const sent of Successful) {
        say("confirmed", sent.MessageId, sent.Id);
        unconfirmed.delete(Number(sent.Id));
      }
    } catch (error) {
      // Only the error of a socket has a code.
      if (!error.code && !(error.$metadata?.httpStatusCode >= 500)) throw error;
      say("failed", error);
      await sleep(PAUSE_MILLISECONDS);
    }
  }
}

// The library deletes the messages that this returns, and gives all back if it throws.
async function handleMessageBatch(messages) {
  const fresh = messages.filter((message) => message.Attributes.ApproximateReceiveCount === "1");
  const has = (rest) => fresh.some((message) => message.Body % 250 === rest);
  // Long enough for the library to extend the visibility.
  if (has(53)) await sleep(1500);
  for (const message of messages) say(has(13) || has(33) ? "skipped" : "done", message.MessageId, message.Body);
  if (has(13)) throw new GiveBack();
  return has(33) ? [] : messages;
}

async function main() {
  const Attributes = { VisibilityTimeout: "3", ...(isFifo ? { FifoQueue: "true" } : {}) };
  const { QueueUrl } = await sqs.createQueue({ QueueName: name, Attributes });
  const consumer = Consumer.create({
    queueUrl: QueueUrl,
    batchSize: 10,
    messageSystemAttributeNames: ["All"],
    visibilityTimeout: 3,
    heartbeatInterval: 1,
    terminateVisibilityTimeout: true,
    handleMessageBatch,
  });
  consumer.on("error", (error) => error.cause instanceof GiveBack || say("failed", error));
  consumer.start();

  let isSending = true;
  process.stdin.on("data", () => (isSending = false)).on("end", () => process.exit());
  for (let batch = 0; isSending; batch++) {
    await send(QueueUrl, batch);
    await sleep(PAUSE_MILLISECONDS);
  }
  say("stopped");
}

main();
