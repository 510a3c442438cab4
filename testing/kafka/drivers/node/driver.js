// Drives KafkaJS. Arguments: BOOTSTRAP TOPIC GROUP REPLICAS.
"use strict";

const { Console } = require("node:console");
const { EventEmitter, once } = require("node:events");
const process = require("node:process");
const { setTimeout: sleep } = require("node:timers/promises");
const { Kafka } = require("kafkajs");

// The library logs to the console, and standard output is the judge's.
const log = new Console(process.stderr);
globalThis.console = log;

const [bootstrap, topic, groupId, replicas] = process.argv.slice(2);
const kafka = new Kafka({ brokers: bootstrap.split(",") });
const confirmed = [];
const read = new Set();
const progress = new EventEmitter();

function say(...words) {
  process.stdout.write(`${words.join(" ")}\n`);
}

function die(cause) {
  log.error(cause);
  process.exit(1);
}

async function withAdmin(work) {
  const admin = kafka.admin();
  await admin.connect();
  await work(admin);
  await admin.disconnect();
}

async function createTopic(admin) {
  const topics = [{ topic, numPartitions: 3, replicationFactor: Number(replicas) }];
  if (!(await admin.createTopics({ topics }))) throw new Error(`${topic} exists already`);
}

async function startConsumer() {
  const consumer = kafka.consumer({ groupId });
  consumer.on(consumer.events.GROUP_JOIN, ({ payload }) => {
    if (payload.memberAssignment[topic]?.length) say("assigned");
  });
  consumer.on(consumer.events.CRASH, ({ payload }) => {
    if (!payload.restart) die(payload.error);
  });
  await consumer.connect();
  await consumer.subscribe({ topics: [topic], fromBeginning: true });
  await consumer.run({
    async eachMessage({ partition, message }) {
      say("read", partition, message.offset, message.value);
      read.add(message.value.toString());
      progress.emit("read");
    },
  });
  return consumer;
}

async function publishUntilInputEnds() {
  const producer = kafka.producer();
  await producer.connect();
  process.stdin.resume();
  for (let number = 0; !process.stdin.readableEnded; number++) {
    const value = String(number);
    try {
      const [place] = await producer.send({ topic, messages: [{ key: String(number % 7), value }] });
      confirmed.push(value);
      say("confirmed", place.partition, place.baseOffset, value);
    } catch (error) {
      log.error(`publishing ${value}: ${error}`);
      say("failed", value);
    }
    await sleep(100);
  }
  await producer.disconnect();
}

async function printOffsets(admin) {
  const { topics } = await admin.fetchTopicMetadata({ topics: [topic] });
  const [offsets] = await admin.fetchOffsets({ groupId, topics: [topic] });
  for (const { partitionId } of topics[0].partitions) {
    say("committed", partitionId, offsets.partitions.find(({ partition }) => partition === partitionId).offset);
  }
}

async function main() {
  await withAdmin(createTopic);
  const consumer = await startConsumer();
  await publishUntilInputEnds();
  while (!confirmed.every((body) => read.has(body))) await once(progress, "read");
  await consumer.disconnect();
  await withAdmin(printOffsets);
}

main().catch(die);
