import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Kafka's Java client: idempotent, and with acks=all. A queue is a share group. */
record Kafka(String servers, String topic) implements Broker {
    private static final Duration POLL = Duration.ofMillis(100);

    /** The members that find the backlog gone hold up the end of a run by about this much. */
    private static final Duration MEMBER_WAIT = Duration.ofMillis(50);

    @Override
    public void create(int partitions) throws Exception {
        try (var admin = Admin.create(settings(Map.of()))) {
            admin.createTopics(List.of(new NewTopic(topic, partitions, (short) COPIES))).all().get();
        }
    }

    @Override
    public void delete() throws Exception {
        try (var admin = Admin.create(settings(Map.of()))) {
            admin.deleteTopics(List.of(topic)).all().get();
        }
    }

    @Override
    public Publisher publisher(boolean isEager) {
        return new Producer(topic, producerSettings(isEager));
    }

    @Override
    public Transactor transactor(boolean isEager) {
        var settings = producerSettings(isEager);
        settings.put("transactional.id", topic);
        return new TransactionalProducer(topic, settings);
    }

    @Override
    public Reader reader(boolean isWorker) throws Exception {
        return isWorker ? new Worker(shareConsumer(WORKERS + "-" + topic, consumerSettings()), POLL) : consumer(consumerSettings());
    }

    @Override
    public Reader committedReader() {
        var settings = consumerSettings();
        settings.put("isolation.level", "read_committed");
        return consumer(settings);
    }

    @Override
    public Reader member(String group) throws Exception {
        var settings = consumerSettings();
        settings.put("fetch.max.wait.ms", (int) MEMBER_WAIT.toMillis());
        return new Member(shareConsumer(group, settings));
    }

    private Reader consumer(Map<String, Object> settings) {
        var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        var partitions = consumer.partitionsFor(topic).stream().map(it -> new TopicPartition(topic, it.partition())).toList();
        consumer.assign(partitions);
        partitions.forEach(partition -> consumer.seek(partition, 0));
        return new Reader() {
            @Override
            public void readSome(Consumer<byte[]> visit) {
                consumer.poll(POLL).forEach(message -> visit.accept(message.value()));
            }

            @Override
            public void finish() {}

            @Override
            public void close() {
                consumer.close();
            }
        };
    }

    private KafkaShareConsumer<byte[], byte[]> shareConsumer(String group, Map<String, Object> settings) throws Exception {
        try (var admin = Admin.create(settings(Map.of()))) {
            var earliest = new AlterConfigOp(new ConfigEntry("share.auto.offset.reset", "earliest"), AlterConfigOp.OpType.SET);
            admin.incrementalAlterConfigs(Map.of(new ConfigResource(ConfigResource.Type.GROUP, group), List.of(earliest))).all().get();
        }
        settings.put("group.id", group);
        var consumer = new KafkaShareConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        consumer.subscribe(List.of(topic));
        return consumer;
    }

    private static void fail(KafkaException failure) {
        throw failure;
    }

    private Map<String, Object> producerSettings(boolean isEager) {
        return settings(Map.of("batch.size", 256 << 10, "linger.ms", isEager ? 0 : 5));
    }

    private Map<String, Object> consumerSettings() {
        return settings(Map.of("max.poll.records", 10_000, "max.partition.fetch.bytes", 4 << 20));
    }

    /** The kernel sizes the sockets' buffers. */
    private Map<String, Object> settings(Map<String, Object> own) {
        var all = new HashMap<>(own);
        all.putAll(Map.of("bootstrap.servers", servers, "send.buffer.bytes", -1, "receive.buffer.bytes", -1));
        all.put("enable.metrics.push", false);
        return all;
    }

    /** Each poll acks all that the one before has brought. */
    private static class Worker implements Reader {
        long received;
        private final KafkaShareConsumer<byte[], byte[]> client;
        private final Duration wait;

        Worker(KafkaShareConsumer<byte[], byte[]> client, Duration wait) {
            this.client = client;
            this.wait = wait;
        }

        @Override
        public void readSome(Consumer<byte[]> visit) {
            var messages = client.poll(wait);
            received += messages.count();
            messages.forEach(message -> visit.accept(message.value()));
        }

        @Override
        public void finish() {
            client.commitSync().values().forEach(failure -> failure.ifPresent(Kafka::fail));
        }

        @Override
        public void close() {
            client.close();
        }
    }

    /** The client tells of confirmed acks on the thread that calls it. */
    private static final class Member extends Worker {
        private long confirmed;
        private Exception failure;

        Member(KafkaShareConsumer<byte[], byte[]> client) {
            super(client, MEMBER_WAIT);
            client.setAcknowledgementCommitCallback((offsets, why) -> {
                if (why == null) {
                    offsets.values().forEach(ofPartition -> confirmed += ofPartition.size());
                } else {
                    failure = why;
                }
            });
        }

        @Override
        public void close() {
            super.close();
            if (failure != null || confirmed != received) {
                throw new IllegalStateException(confirmed + " acks were confirmed, of " + received, failure);
            }
        }
    }

    private static class Producer implements Publisher {
        final KafkaProducer<byte[], byte[]> client;
        private final String topic;

        Producer(String topic, Map<String, Object> settings) {
            this.topic = topic;
            client = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
            client.partitionsFor(topic);
        }

        @Override
        public void send(byte[] body, Consumer<Throwable> confirmed) {
            client.send(new ProducerRecord<>(topic, body), (stored, failure) -> confirmed.accept(failure));
        }

        @Override
        public void close() {
            client.close();
        }
    }

    private static final class TransactionalProducer extends Producer implements Transactor {
        TransactionalProducer(String topic, Map<String, Object> settings) {
            super(topic, settings);
            client.initTransactions();
        }

        @Override
        public void begin() {
            client.beginTransaction();
        }

        @Override
        public void commit() {
            client.commitTransaction();
        }
    }
}
