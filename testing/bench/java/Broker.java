import java.util.function.Consumer;

/** What the workloads need of one topic, with three copies. */
interface Broker {
    int COPIES = 3;

    /** The subscription or share group of a queue. */
    String WORKERS = "workers";

    void create(int partitions) throws Exception;

    void delete() throws Exception;

    /** An eager one sends each message at once, and any other may wait for a batch to fill. */
    Publisher publisher(boolean isEager) throws Exception;

    /** Reads from the first message on. A worker acks each message. */
    Reader reader(boolean isWorker) throws Exception;

    /** A publisher that sends only within transactions. */
    default Transactor transactor(boolean isEager) {
        throw new UnsupportedOperationException("only Kafka's client has transactions here");
    }

    /** Reads, from the first message on, only what has been committed. */
    default Reader committedReader() {
        throw new UnsupportedOperationException("only Kafka's client has transactions here");
    }

    /** A worker in a group that starts at the first message. Closing it fails unless the broker has confirmed each of its acks. */
    default Reader member(String group) throws Exception {
        throw new UnsupportedOperationException("only Kafka's client has share groups");
    }

    interface Publisher {
        /** Gives {@code confirmed} null once the broker has confirmed the message, or else why not. */
        void send(byte[] body, Consumer<Throwable> confirmed) throws Exception;

        /** Says that no more messages are due just now, to a client that would otherwise wait for some. */
        default void endBurst() {}

        void close() throws Exception;
    }

    interface Transactor extends Publisher {
        void begin();

        /** Waits until all that was sent is committed. */
        void commit();
    }

    interface Reader {
        /** Shows each body that comes within a short time. */
        void readSome(Consumer<byte[]> visit) throws Exception;

        /** Waits until the broker has all acks, where it can tell. */
        void finish() throws Exception;

        void close() throws Exception;
    }
}
