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
        var settings = settings(Map.of("batch.size", 256 << 10, "linger.ms", isEager ? 0 : 5));
        var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
        producer.partitionsFor(topic);
        return new Publisher() {
            @Override
            public void send(byte[] body, Consumer<Throwable> confirmed) {
                producer.send(new ProducerRecord<>(topic, body), (stored, failure) -> confirmed.accept(failure));
            }

            @Override
            public void close() {
                producer.close();
            }
        };
    }

    @Override
    public Reader reader(boolean isWorker) throws Exception {
        var settings = settings(Map.of("max.poll.records", 10_000, "max.partition.fetch.bytes", 4 << 20));
        return isWorker ? worker(settings) : consumer(settings);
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

    /** Each poll acks all that the one before has brought. */
    private Reader worker(Map<String, Object> settings) throws Exception {
        var group = WORKERS + "-" + topic;
        try (var admin = Admin.create(settings(Map.of()))) {
            var earliest = new AlterConfigOp(new ConfigEntry("share.auto.offset.reset", "earliest"), AlterConfigOp.OpType.SET);
            admin.incrementalAlterConfigs(Map.of(new ConfigResource(ConfigResource.Type.GROUP, group), List.of(earliest))).all().get();
        }
        settings.put("group.id", group);
        var consumer = new KafkaShareConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        consumer.subscribe(List.of(topic));
        return new Reader() {
            @Override
            public void readSome(Consumer<byte[]> visit) {
                consumer.poll(POLL).forEach(message -> visit.accept(message.value()));
            }

            @Override
            public void finish() {
                consumer.commitSync().values().forEach(failure -> failure.ifPresent(Kafka::fail));
            }

            @Override
            public void close() {
                consumer.close();
            }
        };
    }

    private static void fail(KafkaException failure) {
        throw failure;
    }

    /** The kernel sizes the sockets' buffers. */
    private Map<String, Object> settings(Map<String, Object> own) {
        var all = new HashMap<>(own);
        all.putAll(Map.of("bootstrap.servers", servers, "send.buffer.bytes", -1, "receive.buffer.bytes", -1));
        all.put("enable.metrics.push", false);
        return all;
    }
}
