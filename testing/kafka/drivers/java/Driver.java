import java.io.OutputStream;
import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.FutureTask;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Drives Kafka's Java client. Arguments: BOOTSTRAP TOPIC GROUP REPLICAS [GROUP_PROTOCOL]. */
public final class Driver {
    private final Map<String, Object> address;
    private final String topic;
    private final String group;
    private final Set<String> confirmed = ConcurrentHashMap.newKeySet();
    private final Set<String> read = ConcurrentHashMap.newKeySet();

    private Driver(String bootstrap, String topic, String group) {
        this.address = Map.of("bootstrap.servers", bootstrap);
        this.topic = topic;
        this.group = group;
    }

    public static void main(String[] args) throws Exception {
        var driver = new Driver(args[0], args[1], args[2]);
        driver.createTopic(Short.parseShort(args[3]));
        var input = inBackground(() -> System.in.transferTo(OutputStream.nullOutputStream()));
        var publishing = inBackground(() -> driver.publishUntil(input));
        driver.consume(args.length > 4 ? Map.of("group.protocol", args[4]) : Map.of(), publishing);
        driver.printOffsets();
    }

    private static <T> FutureTask<T> inBackground(Callable<T> work) {
        var task = new FutureTask<>(work);
        var thread = new Thread(task);
        thread.setDaemon(true);
        thread.start();
        return task;
    }

    private void createTopic(short replicas) throws Exception {
        try (var admin = Admin.create(address)) {
            admin.createTopics(List.of(new NewTopic(topic, 3, replicas))).all().get();
        }
    }

    private Void publishUntil(FutureTask<?> input) throws InterruptedException {
        try (var producer = new KafkaProducer<>(address, new StringSerializer(), new StringSerializer())) {
            for (int number = 0; !input.isDone(); number++) {
                var body = Integer.toString(number);
                producer.send(new ProducerRecord<>(topic, Integer.toString(number % 7), body), (place, error) -> {
                    if (error == null) {
                        confirmed.add(body);
                        System.out.println("confirmed " + place.partition() + " " + place.offset() + " " + body);
                    } else {
                        System.err.println("publishing " + body + ": " + error);
                        System.out.println("failed " + body);
                    }
                });
                Thread.sleep(100);
            }
            producer.flush();
        }
        return null;
    }

    private void consume(Map<String, String> protocol, FutureTask<?> publishing) throws Exception {
        var settings = new HashMap<>(address);
        settings.putAll(protocol);
        settings.put("group.id", group);
        settings.put("auto.offset.reset", "earliest");
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(topic), new Announcer());
            while (!hasReadAll(publishing)) {
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    read.add(record.value());
                    System.out.println("read " + record.partition() + " " + record.offset() + " " + record.value());
                }
            }
        }
    }

    /** Throws what ended the publishing, if it failed. */
    private boolean hasReadAll(FutureTask<?> publishing) throws Exception {
        if (!publishing.isDone()) {
            return false;
        }
        publishing.get();
        return read.containsAll(confirmed);
    }

    private void printOffsets() throws Exception {
        try (var admin = Admin.create(address)) {
            var description = admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic);
            var offsets = admin.listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata().get();
            for (var partition : description.partitions()) {
                var offset = offsets.get(new TopicPartition(topic, partition.partition()));
                System.out.println("committed " + partition.partition() + " " + (offset == null ? -1 : offset.offset()));
            }
        }
    }

    private static final class Announcer implements ConsumerRebalanceListener {
        @Override
        public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
            if (!partitions.isEmpty()) {
                System.out.println("assigned");
            }
        }

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> partitions) {}
    }
}
