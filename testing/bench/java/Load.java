import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.Scanner;

/**
 * {@code tidelog-load} for the Java clients. It takes that program's arguments, a run on each line of standard input, and
 * answers each with a line of JSON. So one JVM does all runs, and stays warm. Any failure ends it.
 */
final class Load {
    private static final int WINDOW_BYTES = 16 << 20;

    private Load() {}

    public static void main(String[] arguments) {
        try (var lines = new Scanner(System.in)) {
            while (lines.hasNextLine()) {
                System.out.println(run(lines.nextLine()));
            }
        } catch (Exception failure) {
            failure.printStackTrace();
        }
        System.exit(1);
    }

    private static String run(String line) throws Exception {
        var flags = new HashMap<String, String>();
        var words = new ArrayList<String>();
        for (var word : line.split(" ")) {
            var parts = word.split("=", 2);
            if (parts.length == 2) {
                flags.put(parts[0], parts[1]);
            } else {
                words.add(word);
            }
        }
        var servers = flags.get("--servers");
        var broker = words.get(0).equals("pulsar") ? new Pulsar(servers, flags.get("--name")) : new Kafka(servers, flags.get("--name"));
        int bodyBytes = Integer.parseInt(flags.get("--body-bytes"));
        var duration = Duration.ofMillis(Long.parseLong(flags.get("--duration").replace("ms", "")));
        var workloads = new Workloads(broker, new Bodies(bodyBytes), duration, WINDOW_BYTES / bodyBytes);
        return switch (words.get(1)) {
            case "create" -> {
                broker.create(Integer.parseInt(flags.get("--partitions")));
                yield "{}";
            }
            case "delete" -> {
                broker.delete();
                yield "{}";
            }
            case "publish" -> workloads.publish();
            case "fill" -> workloads.fill(Long.parseLong(words.get(2)));
            case "read" -> workloads.readBack(broker.reader(false), Long.parseLong(words.get(2)));
            case "drain" -> workloads.readBack(broker.reader(true), Long.parseLong(words.get(2)));
            case "drain-shared" -> workloads.drainShared(Long.parseLong(words.get(2)), words.get(3), Integer.parseInt(words.get(4)));
            case "together" -> workloads.together();
            case "one-in-flight" -> workloads.oneInFlight();
            case "paced" -> workloads.paced(Long.parseLong(words.get(2)));
            case "commit-each" -> workloads.commitEach();
            case "publish-committing" -> workloads.publishCommitting();
            case "read-committed" -> workloads.readBack(broker.committedReader(), Long.parseLong(words.get(2)));
            default -> throw new IllegalArgumentException("there is no workload " + words.get(1));
        };
    }
}
