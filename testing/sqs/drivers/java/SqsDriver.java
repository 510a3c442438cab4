import java.io.IOException;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Scanner;
import java.util.TreeSet;
import java.util.concurrent.locks.LockSupport;
import java.util.function.Supplier;
import java.util.stream.IntStream;
import software.amazon.awssdk.core.SdkBytes;
import software.amazon.awssdk.core.exception.SdkException;
import software.amazon.awssdk.services.sqs.SqsClient;
import software.amazon.awssdk.services.sqs.model.ChangeMessageVisibilityBatchRequestEntry;
import software.amazon.awssdk.services.sqs.model.DeleteMessageBatchRequestEntry;
import software.amazon.awssdk.services.sqs.model.Message;
import software.amazon.awssdk.services.sqs.model.MessageAttributeValue;
import software.amazon.awssdk.services.sqs.model.MessageSystemAttributeName;
import software.amazon.awssdk.services.sqs.model.QueueAttributeName;
import software.amazon.awssdk.services.sqs.model.SendMessageBatchRequestEntry;
import software.amazon.awssdk.services.sqs.model.SqsException;

/** Drives AWS's SDK for Java, which throws if the digest of a body or of its attributes is wrong. Argument: QUEUE. */
final class SqsDriver {
    private static final long PAUSE_NANOSECONDS = 200_000_000;

    private static final Map<String, MessageAttributeValue> ATTRIBUTES = Map.of(
            "city", MessageAttributeValue.builder().dataType("String").stringValue("Z\u00fcrich").build(),
            "price", MessageAttributeValue.builder().dataType("Number.euro").stringValue("1.5").build(),
            "Logo", MessageAttributeValue.builder().dataType("Binary.gif")
                    .binaryValue(SdkBytes.fromByteArray(new byte[] {0, -1, 10})).build());

    private final SqsClient sqs = SqsClient.create();
    private final boolean isFifo;
    private final String url;

    private SqsDriver(String name) {
        isFifo = name.endsWith(".fifo");
        var attributes = new HashMap<>(Map.of(QueueAttributeName.VISIBILITY_TIMEOUT, "3"));
        if (isFifo) {
            attributes.put(QueueAttributeName.FIFO_QUEUE, "true");
        }
        url = sqs.createQueue(it -> it.queueName(name).attributes(attributes)).queueUrl();
    }

    public static void main(String[] arguments) throws IOException {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            System.exit(1);
        });
        var driver = new SqsDriver(arguments[0]);
        new Thread(driver::work).start();
        var reader = new Thread(() -> new Scanner(System.in).hasNextLine());
        reader.start();
        for (int batch = 0; reader.isAlive(); batch++) {
            driver.send(batch);
            pause();
        }
        say("stopped");
        System.in.readAllBytes();
        System.exit(0);
    }

    private static void say(String... words) {
        System.out.println(String.join(" ", words));
    }

    private static void pause() {
        LockSupport.parkNanos(PAUSE_NANOSECONDS);
    }

    /** Begins again where the library has given up on an outage. */
    private static <T> T call(Supplier<T> action) {
        while (true) {
            try {
                return action.get();
            } catch (SdkException error) {
                boolean isServers = error instanceof SqsException refusal && refusal.statusCode() >= 500;
                if (!isServers && !(error.getCause() instanceof IOException)) {
                    throw error;
                }
                say("failed", error.toString());
                pause();
            }
        }
    }

    private SendMessageBatchRequestEntry entry(int body) {
        var entry = SendMessageBatchRequestEntry.builder().id("" + body).messageBody("" + body);
        if (isFifo) {
            entry.messageGroupId("" + body % 3).messageDeduplicationId("" + body);
        }
        return entry.messageAttributes(ATTRIBUTES).build();
    }

    private void send(int batch) {
        var unconfirmed = new TreeSet<>(IntStream.range(5 * batch, 5 * batch + 5).boxed().toList());
        while (!unconfirmed.isEmpty()) {
            var entries = unconfirmed.stream().map(this::entry).toList();
            for (var sent : call(() -> sqs.sendMessageBatch(it -> it.queueUrl(url).entries(entries))).successful()) {
                say("confirmed", sent.messageId(), sent.id());
                unconfirmed.remove(Integer.valueOf(sent.id()));
            }
        }
    }

    private void work() {
        while (true) {
            var answer = call(() -> sqs.receiveMessage(it -> it.queueUrl(url).maxNumberOfMessages(10).waitTimeSeconds(20)
                    .messageAttributeNames("All").messageSystemAttributeNames(MessageSystemAttributeName.ALL)));
            if (!answer.messages().isEmpty()) {
                handle(answer.messages());
            }
        }
    }

    private static boolean hasNew(List<Message> messages, int rest) {
        return messages.stream().anyMatch(it -> Integer.parseInt(it.body()) % 250 == rest
                && it.attributes().get(MessageSystemAttributeName.APPROXIMATE_RECEIVE_COUNT).equals("1"));
    }

    private void handle(List<Message> messages) {
        boolean givesBack = hasNew(messages, 13);
        boolean skips = givesBack || hasNew(messages, 33);
        for (var message : messages) {
            message.messageAttributes().forEach((name, value) -> {
                var bytes = value.binaryValue() == null ? SdkBytes.fromUtf8String(value.stringValue()) : value.binaryValue();
                say("attribute", name, value.dataType(), HexFormat.of().formatHex(bytes.asByteArray()));
            });
            say(skips ? "skipped" : "done", message.messageId(), message.body());
        }
        if (givesBack) {
            var entries = messages.stream().map(it -> ChangeMessageVisibilityBatchRequestEntry.builder()
                    .id(it.messageId()).receiptHandle(it.receiptHandle()).visibilityTimeout(0).build()).toList();
            call(() -> sqs.changeMessageVisibilityBatch(it -> it.queueUrl(url).entries(entries)));
        } else if (!skips) {
            var entries = messages.stream().map(it -> DeleteMessageBatchRequestEntry.builder()
                    .id(it.messageId()).receiptHandle(it.receiptHandle()).build()).toList();
            var answer = call(() -> sqs.deleteMessageBatch(it -> it.queueUrl(url).entries(entries)));
            answer.successful().forEach(deleted -> say("deleted", deleted.id()));
        }
    }
}
