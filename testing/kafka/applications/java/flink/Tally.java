import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.serialization.SerializationSchema;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.sink.TransactionNamingStrategy;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.connector.kafka.source.reader.deserializer.KafkaRecordDeserializationSchema;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.consumer.ConsumerRecord;

/**
 * Counts orders by item, exactly once, on a cluster within this process. Arguments: BOOTSTRAP HOST DIR TOPIC START. START is
 * "earliest" or Unix milliseconds, and counts only while DIR has no checkpoint.
 *
 * <p>It has a sink for each way of naming transactions, since they recover by different requests: TOPIC-incrementing tries
 * one id after another, and TOPIC-pooling asks the brokers for those that are open.
 */
public final class Tally {
    private Tally() {}

    public static void main(String[] args) throws Exception {
        String bootstrap = args[0];
        String topic = args[3];
        var flink = StreamExecutionEnvironment.createLocalEnvironment(2, configuration(args[1], Path.of(args[2])));
        var counts = flink.fromSource(source(bootstrap, topic, args[4]), WatermarkStrategy.noWatermarks(), topic)
                .keyBy(Count::item)
                .reduce((last, next) -> new Count(next.item(), next.order(), last.number() + 1));
        for (var naming : TransactionNamingStrategy.values()) {
            counts.sinkTo(sink(bootstrap, topic + "-" + naming.name().toLowerCase(Locale.ROOT), naming));
        }
        flink.execute();
    }

    private static Configuration configuration(String host, Path folder) throws IOException {
        var checkpoints = Files.createDirectories(folder.resolve("checkpoints"));
        var settings = new HashMap<String, String>();
        for (var name : List.of("jobmanager.bind-host", "jobmanager.rpc.address", "rest.address", "rest.bind-address",
                "taskmanager.bind-host", "taskmanager.host")) {
            settings.put(name, host);
        }
        settings.put("io.tmp.dirs", folder.toString());
        settings.put("web.tmpdir", folder.toString());
        settings.put("execution.checkpointing.interval", "1s");
        settings.put("execution.checkpointing.dir", checkpoints.toUri().toString());
        settings.put("execution.checkpointing.externalized-checkpoint-retention", "RETAIN_ON_CANCELLATION");
        lastCheckpoint(checkpoints).ifPresent(last -> settings.put("execution.state-recovery.path", last.toUri().toString()));
        return Configuration.fromMap(settings);
    }

    /** A complete one is JOB/chk-NUMBER/_metadata, and the numbers go on from one job to the next. */
    private static Optional<Path> lastCheckpoint(Path checkpoints) throws IOException {
        try (var files = Files.walk(checkpoints)) {
            return files.filter(file -> file.endsWith("_metadata"))
                    .map(Path::getParent)
                    .max(Comparator.comparingLong(it -> Long.parseLong(it.getFileName().toString().replace("chk-", ""))));
        }
    }

    private static KafkaSource<Count> source(String bootstrap, String topic, String start) {
        return KafkaSource.<Count>builder()
                .setBootstrapServers(bootstrap)
                .setTopics(topic)
                .setGroupId(topic)
                .setStartingOffsets(start.equals("earliest")
                        ? OffsetsInitializer.earliest()
                        : OffsetsInitializer.timestamp(Long.parseLong(start)))
                .setDeserializer(new Orders())
                .setProperty("isolation.level", "read_committed")
                .setProperty("enable.metrics.push", "false")
                .build();
    }

    private static KafkaSink<Count> sink(String bootstrap, String topic, TransactionNamingStrategy naming) {
        var results = KafkaRecordSerializationSchema.<Count>builder()
                .setTopic(topic)
                .setKeySerializationSchema(new Keys())
                .setValueSerializationSchema(new Values())
                .build();
        return KafkaSink.<Count>builder()
                .setBootstrapServers(bootstrap)
                .setRecordSerializer(results)
                .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
                .setTransactionalIdPrefix(topic)
                .setTransactionNamingStrategy(naming)
                // Flink's hour is more than a broker allows. No check waits this long, so one that is left open fails it.
                .setProperty("transaction.timeout.ms", "600000")
                .setProperty("enable.metrics.push", "false")
                .build();
    }

    /** An item's count as of an order. */
    public record Count(String item, String order, long number) {}

    private record Keys() implements SerializationSchema<Count> {
        @Override
        public byte[] serialize(Count count) {
            return count.item().getBytes(StandardCharsets.UTF_8);
        }
    }

    private record Values() implements SerializationSchema<Count> {
        @Override
        public byte[] serialize(Count count) {
            return (count.number() + " " + count.order()).getBytes(StandardCharsets.UTF_8);
        }
    }

    private record Orders() implements KafkaRecordDeserializationSchema<Count> {
        @Override
        public void deserialize(ConsumerRecord<byte[], byte[]> order, Collector<Count> counts) {
            counts.collect(new Count(text(order.value()), text(order.key()), 1));
        }

        @Override
        public TypeInformation<Count> getProducedType() {
            return TypeInformation.of(Count.class);
        }

        private static String text(byte[] bytes) {
            return new String(bytes, StandardCharsets.UTF_8);
        }
    }
}
