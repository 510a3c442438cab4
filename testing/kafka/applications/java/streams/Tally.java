import java.util.Map;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.Topology;

/** Counts orders by item, exactly once. Arguments: BOOTSTRAP STATE_DIR. */
public final class Tally {
    private Tally() {}

    public static void main(String[] args) {
        Runner.start(topology(), Map.of(
                "application.id", "tally",
                "bootstrap.servers", args[0],
                "state.dir", args[1],
                "processing.guarantee", "exactly_once_v2",
                // Every count is put out, and a transaction is open for long enough to be hit by a kill.
                "statestore.cache.max.bytes", 0,
                "commit.interval.ms", 1000));
    }

    private static Topology topology() {
        var builder = new StreamsBuilder();
        builder.<String, String>stream("orders")
                .map((order, item) -> KeyValue.pair(item, order))
                .groupByKey()
                .aggregate(() -> "0", (item, order, last) -> (Long.parseLong(last.split(" ")[0]) + 1) + " " + order)
                .toStream()
                .to("counts");
        return builder.build();
    }
}
