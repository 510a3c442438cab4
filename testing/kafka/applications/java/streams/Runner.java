import java.util.HashMap;
import java.util.Map;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.Topology;

/** Runs a topology on strings. An error that Streams does not recover from ends the process. */
final class Runner {
    private Runner() {}

    static void start(Topology topology, Map<String, Object> own) {
        var settings = new HashMap<>(own);
        settings.putAll(Map.of(
                "default.key.serde", Serdes.StringSerde.class,
                "default.value.serde", Serdes.StringSerde.class,
                "enable.metrics.push", false,
                // A restarted process waits this long for its partitions.
                "consumer.session.timeout.ms", 6000));
        var streams = new KafkaStreams(topology, new StreamsConfig(settings));
        streams.setStateListener((state, before) -> {
            if (state == KafkaStreams.State.ERROR) {
                Runtime.getRuntime().halt(1);
            }
        });
        Runtime.getRuntime().addShutdownHook(new Thread(streams::close));
        streams.start();
    }
}
