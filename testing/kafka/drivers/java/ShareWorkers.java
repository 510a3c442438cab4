import java.io.OutputStream;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Runs share consumers until standard input ends. Each prints "read WORKER KEY BODY" before it accepts a
 * message. Arguments: BOOTSTRAP TOPIC GROUP WORKERS.
 */
public final class ShareWorkers {
    private static volatile boolean isOver;

    private ShareWorkers() {}

    public static void main(String[] args) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        });
        // Small answers leave something for every worker.
        Map<String, Object> settings = Map.of("bootstrap.servers", args[0], "group.id", args[2], "max.poll.records", 3);
        var threads = new ArrayList<Thread>();
        for (int number = 0; number < Integer.parseInt(args[3]); number++) {
            int worker = number;
            threads.add(new Thread(() -> work(settings, args[1], worker)));
        }
        threads.forEach(Thread::start);
        System.in.transferTo(OutputStream.nullOutputStream());
        isOver = true;
        for (var thread : threads) {
            thread.join();
        }
    }

    private static void work(Map<String, Object> settings, String topic, int worker) {
        try (var consumer = new KafkaShareConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(topic));
            while (!isOver) {
                for (var record : consumer.poll(Duration.ofMillis(500))) {
                    System.out.println("read " + worker + " " + record.key() + " " + record.value());
                }
            }
        }
    }
}
