import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Semaphore;
import org.apache.kafka.common.utils.internals.Exit;

/**
 * Runs many of Kafka's tools in one JVM. Each line of input has a main class and its arguments, with tabs between them.
 * What the tool prints is followed by a line "exit CODE".
 */
public final class Batch {
    private Batch() {}

    public static void main(String[] args) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            var words = line.split("\t");
            System.out.println("\nexit " + run(words[0], Arrays.copyOfRange(words, 1, words.length)));
        }
    }

    private static int run(String tool, String[] arguments) {
        var outcome = new CompletableFuture<Integer>();
        // A tool that exits must get no further, and some catch all that is thrown. So its thread stops for ever.
        Exit.setExitProcedure((code, message) -> {
            outcome.complete(code);
            new Semaphore(0).acquireUninterruptibly();
        });
        var thread = new Thread(() -> {
            try {
                Class.forName(tool).getMethod("main", String[].class).invoke(null, (Object) arguments);
                outcome.complete(0);
            } catch (ReflectiveOperationException error) {
                error.printStackTrace();
                outcome.complete(1);
            }
        });
        thread.setDaemon(true);
        thread.start();
        return outcome.join();
    }
}
