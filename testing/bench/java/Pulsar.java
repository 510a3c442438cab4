import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import org.apache.pulsar.client.api.Message;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.PulsarClientException;
import org.apache.pulsar.client.api.SubscriptionInitialPosition;
import org.apache.pulsar.client.api.SubscriptionMode;
import org.apache.pulsar.client.api.SubscriptionType;

/** Pulsar's Java client. A queue is a shared subscription, which also keeps the messages for other readers. */
record Pulsar(String server, String topic) implements Broker {
    private static final int PREFETCH = 10_000;
    private static final HttpClient HTTP = HttpClient.newHttpClient();

    @Override
    public void create(int partitions) throws Exception {
        administer("PUT", "/partitions", String.valueOf(partitions));
        administer("PUT", "/subscription/" + WORKERS, "");
    }

    @Override
    public void delete() throws Exception {
        administer("DELETE", "/partitions?force=true", "");
    }

    @Override
    public Publisher publisher(boolean isEager) throws Exception {
        var client = connect();
        var producer = client.newProducer().topic(topic).sendTimeout(0, TimeUnit.SECONDS).blockIfQueueFull(true)
            .batchingMaxBytes(256 << 10).batchingMaxMessages(PREFETCH).create();
        return new Publisher() {
            @Override
            public void send(byte[] body, Consumer<Throwable> confirmed) {
                producer.sendAsync(body).whenComplete((stored, failure) -> confirmed.accept(failure));
            }

            @Override
            public void endBurst() {
                if (isEager) {
                    producer.flushAsync();
                }
            }

            @Override
            public void close() throws Exception {
                client.close();
            }
        };
    }

    @Override
    public Reader reader(boolean isWorker) throws Exception {
        var client = connect();
        var consumer = client.newConsumer().topic(topic).receiverQueueSize(PREFETCH)
            .subscriptionName(isWorker ? WORKERS : "reader-" + System.nanoTime())
            .subscriptionType(isWorker ? SubscriptionType.Shared : SubscriptionType.Exclusive)
            .subscriptionMode(isWorker ? SubscriptionMode.Durable : SubscriptionMode.NonDurable)
            .subscriptionInitialPosition(SubscriptionInitialPosition.Earliest).subscribe();
        return new Reader() {
            @Override
            public void readSome(Consumer<byte[]> visit) throws Exception {
                Message<byte[]> message = consumer.receive(100, TimeUnit.MILLISECONDS);
                if (message != null) {
                    visit.accept(message.getData());
                    if (isWorker) {
                        consumer.acknowledgeAsync(message);
                    }
                }
            }

            /** Closing sends the acks that are left. The broker stores them later. */
            @Override
            public void finish() throws Exception {
                consumer.close();
            }

            @Override
            public void close() throws Exception {
                client.close();
            }
        };
    }

    private PulsarClient connect() throws PulsarClientException {
        return PulsarClient.builder().serviceUrl("pulsar://" + server).build();
    }

    /** The broker's HTTP port is the one after its own. */
    private void administer(String method, String path, String body) throws Exception {
        var own = URI.create("pulsar://" + server);
        var url = "http://%s:%d/admin/v2/persistent/public/default/%s%s".formatted(own.getHost(), own.getPort() + 1, topic, path);
        var request = HttpRequest.newBuilder(URI.create(url)).header("Content-Type", "application/json");
        request.method(method, HttpRequest.BodyPublishers.ofString(body));
        var answer = HTTP.send(request.build(), HttpResponse.BodyHandlers.ofString());
        if (answer.statusCode() >= 300) {
            throw new IOException(method + " " + url + ": " + answer.statusCode() + " " + answer.body());
        }
    }
}
