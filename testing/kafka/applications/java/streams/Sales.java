import java.time.Duration;
import java.util.Map;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.KTable;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Repartitioned;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.state.Stores;

/** A Streams application with each kind of store. Arguments: BOOTSTRAP STATE_DIR. */
public final class Sales {
    private static final Duration HOUR = Duration.ofHours(1);

    private Sales() {}

    public static void main(String[] args) {
        Runner.start(topology(), Map.of(
                "application.id", "sales",
                "bootstrap.servers", args[0],
                "state.dir", args[1],
                "processing.guarantee", "at_least_once",
                // These two only shorten the run.
                "commit.interval.ms", 200,
                "repartition.purge.interval.ms", 200));
    }

    private static Topology topology() {
        var builder = new StreamsBuilder();
        KStream<String, String> orders = builder.stream("orders");
        KStream<String, String> payments = builder.stream("payments");
        KTable<String, String> prices =
                builder.table("prices", Materialized.as(Stores.persistentVersionedKeyValueStore("prices", HOUR)));
        KStream<String, String> byItem =
                orders.map((order, item) -> KeyValue.pair(item, order)).repartition(Repartitioned.as("by-item"));

        byItem.groupByKey()
                .windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofMinutes(1), HOUR))
                .count(Materialized.as("counts"))
                .toStream()
                .map((item, count) -> KeyValue.pair(item.key() + "@" + item.window().start(), count.toString()))
                .to("counts");
        byItem.join(prices, (order, price) -> order + " costs " + price).to("priced");
        orders.join(payments, (item, means) -> item + " by " + means, JoinWindows.ofTimeDifferenceAndGrace(HOUR, HOUR))
                .to("paid");
        return builder.build();
    }
}
