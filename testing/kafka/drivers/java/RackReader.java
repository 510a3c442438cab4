import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Reads so many messages as a group of its own, with `client.rack` set. Arguments: BOOTSTRAP TOPIC RACK COUNT. */
public final class RackReader {
    private RackReader() {}

    public static void main(String[] args) {
        Map<String, Object> settings =
                Map.of("bootstrap.servers", args[0], "client.rack", args[2], "group.id", args[2], "auto.offset.reset", "earliest");
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.subscribe(List.of(args[1]));
            long read = 0;
            while (read < Long.parseLong(args[3])) {
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    System.out.write(record.value(), 0, record.value().length);
                    System.out.println();
                    read++;
                }
            }
        }
    }
}
