import java.time.Duration;
import java.util.ArrayList;
import java.util.BitSet;
import java.util.Locale;
import java.util.concurrent.ExecutorCompletionService;
import java.util.concurrent.Executors;
import java.util.concurrent.FutureTask;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import java.util.function.Consumer;
import java.util.function.LongSupplier;
import java.util.stream.LongStream;

/** The workloads of {@code tidelog-load}. Each returns JSON, and one that reads fails unless it finds every message. */
record Workloads(Broker broker, Bodies bodies, Duration duration, int window) {
    /** A broker that says nothing for this long has failed the run. */
    private static final Duration PATIENCE = Duration.ofSeconds(60);

    private static final long TICK_MICROS = 1_000;
    private static final long TRANSACTION_MICROS = 100_000;

    /** The time includes the wait for the last confirmation. */
    String publish() throws Exception {
        var sender = new Sender(broker.publisher(false), window);
        long started = micros();
        return throughput(flood(sender, started), started);
    }

    /** Publishes a backlog of an exact length. */
    String fill(long messages) throws Exception {
        var sender = new Sender(broker.publisher(false), window);
        long started = micros();
        while (sender.sent < messages) {
            sender.send(bodies.make(sender.sent, 0));
        }
        sender.close();
        return throughput(messages, started);
    }

    /** The time counts from the first message, since a Java client takes long to join a group. */
    String readBack(Broker.Reader reader, long messages) throws Exception {
        var started = new AtomicLong();
        read(reader, () -> messages, body -> {
            if (started.get() == 0) {
                started.set(micros());
            }
        });
        reader.finish();
        var figures = throughput(messages, started.get());
        reader.close();
        return figures;
    }

    /** Each member has a thread. The time counts from the first message that any of them has, until the last ack is confirmed. */
    String drainShared(long messages, String group, int memberCount) throws Exception {
        var members = new ArrayList<Broker.Reader>();
        while (members.size() < memberCount) {
            members.add(broker.member(group));
        }
        var progress = new Progress(messages);
        var threads = Executors.newFixedThreadPool(memberCount);
        var shares = new ExecutorCompletionService<BitSet>(threads);
        members.forEach(member -> shares.submit(() -> takeShare(member, progress)));
        threads.shutdown();
        var seen = new BitSet();
        var byMember = new ArrayList<Integer>();
        while (byMember.size() < memberCount) {
            var share = shares.take().get();
            seen.or(share);
            byMember.add(share.cardinality());
        }
        double perSecond = messages * 1e6 / (micros() - progress.started.get());
        for (var member : members) {
            member.close();
        }
        if (seen.nextClearBit(0) != messages || progress.received.get() != messages) {
            throw new IllegalStateException(progress.received + " deliveries had " + seen.cardinality() + " of " + messages + " messages");
        }
        return String.format(Locale.ROOT, "{\"messages\":%d,\"per_second\":%f,\"by_member\":%s}", messages, perSecond, byMember);
    }

    String together() throws Exception {
        var total = new AtomicLong(Long.MAX_VALUE);
        var reading = follow(total::get, body -> {});
        var sender = new Sender(broker.publisher(false), window);
        long started = micros();
        total.set(flood(sender, started));
        return throughput(total.get(), started, reading.get());
    }

    String oneInFlight() throws Exception {
        var sender = new Sender(broker.publisher(true), 1);
        var latencies = LongStream.builder();
        for (long started = micros(); micros() - started < duration.toNanos() / 1_000; ) {
            var body = bodies.make(sender.sent, 0);
            long sentAt = micros();
            sender.send(body);
            sender.publisher.endBurst();
            sender.awaitAll();
            latencies.add(micros() - sentAt);
        }
        sender.close();
        readBack(broker.reader(false), sender.sent);
        return latency(latencies);
    }

    /** A message's time starts when it is due, so a stall counts against all that it holds up. */
    String paced(long perSecond) throws Exception {
        long lastMicros = duration.toMillis() * 1_000;
        var latencies = LongStream.builder();
        var reading = follow(() -> lastMicros * perSecond / 1_000_000, body -> latencies.add(micros() - Bodies.dueMicros(body)));
        var sender = new Sender(broker.publisher(true), window);
        long started = micros();
        for (long due = TICK_MICROS; due <= lastMicros; due += TICK_MICROS) {
            while (micros() < started + due) {
                LockSupport.parkNanos(1_000 * (started + due - micros()));
            }
            while (sender.sent < due * perSecond / 1_000_000) {
                sender.send(bodies.make(sender.sent, started + due));
            }
            sender.publisher.endBurst();
        }
        sender.close();
        reading.get();
        return latency(latencies);
    }

    /** One transaction after another, each of one message. */
    String commitEach() throws Exception {
        var transactor = broker.transactor(true);
        var sender = new Sender(transactor, 1);
        long started = micros();
        while (micros() - started < duration.toNanos() / 1_000) {
            transactor.begin();
            sender.send(bodies.make(sender.sent, 0));
            transactor.commit();
        }
        var figures = throughput(sender.sent, started);
        sender.close();
        readBack(broker.committedReader(), sender.sent);
        return figures;
    }

    /** Each transaction is filled for 100 ms. Nothing is sent during its commit, whose time counts too. */
    String publishCommitting() throws Exception {
        var transactor = broker.transactor(false);
        var sender = new Sender(transactor, window);
        long started = micros();
        while (micros() - started < duration.toNanos() / 1_000) {
            transactor.begin();
            sendUntil(sender, micros() + TRANSACTION_MICROS);
            transactor.commit();
        }
        sender.close();
        return throughput(sender.sent, started);
    }

    private long flood(Sender sender, long started) throws Exception {
        sendUntil(sender, started + duration.toNanos() / 1_000);
        sender.close();
        return sender.sent;
    }

    private void sendUntil(Sender sender, long endMicros) throws Exception {
        while (sender.sent % 64 != 0 || micros() < endMicros) {
            sender.send(bodies.make(sender.sent, 0));
        }
    }

    /** Works until the group has had all messages, and returns the numbers of those that came to this member. */
    private BitSet takeShare(Broker.Reader member, Progress progress) throws Exception {
        var seen = new BitSet();
        long[] count = {0};
        Consumer<byte[]> visit = body -> {
            if (count[0]++ == 0) {
                progress.started.compareAndSet(0, micros());
            }
            seen.set(Math.toIntExact(bodies.check(body)));
        };
        while (progress.received.get() < progress.total) {
            count[0] = 0;
            member.readSome(visit);
            progress.add(count[0]);
        }
        member.finish();
        return seen;
    }

    /** Reads on another thread, which tells when it has had the last message. */
    private FutureTask<Long> follow(LongSupplier total, Consumer<byte[]> each) throws Exception {
        var reader = broker.reader(false);
        reader.readSome(each);
        var reading = new FutureTask<>(() -> {
            long ended = read(reader, total, each);
            reader.close();
            return ended;
        });
        new Thread(reading).start();
        return reading;
    }

    /** Reads each message below {@code total} once, and returns when the last came. */
    private long read(Broker.Reader reader, LongSupplier total, Consumer<byte[]> each) throws Exception {
        var seen = new BitSet();
        long[] count = {0};
        Consumer<byte[]> visit = body -> {
            int number = Math.toIntExact(bodies.check(body));
            if (seen.get(number)) {
                throw new IllegalStateException("message " + number + " came twice");
            }
            seen.set(number);
            count[0]++;
            each.accept(body);
        };
        long heardAt = micros();
        while (count[0] < total.getAsLong()) {
            long before = count[0];
            reader.readSome(visit);
            if (count[0] > before) {
                heardAt = micros();
            } else if (micros() - heardAt > PATIENCE.toNanos() / 1_000) {
                throw new TimeoutException("message " + seen.nextClearBit(0) + " was confirmed, and is not stored");
            }
        }
        return heardAt;
    }

    private static String throughput(long messages, long started) {
        return throughput(messages, started, micros());
    }

    private static String throughput(long messages, long started, long ended) {
        return String.format(Locale.ROOT, "{\"messages\":%d,\"per_second\":%f}", messages, messages * 1e6 / (ended - started));
    }

    private static String latency(LongStream.Builder micros) {
        long[] sorted = micros.build().sorted().toArray();
        double p50 = sorted[sorted.length / 2] / 1e3;
        double p99 = sorted[(int) (sorted.length * 0.99)] / 1e3;
        return String.format(Locale.ROOT, "{\"messages\":%d,\"p50_ms\":%f,\"p99_ms\":%f}", sorted.length, p50, p99);
    }

    private static long micros() {
        return System.nanoTime() / 1_000;
    }

    /** How far the members of a group have come together. */
    private static final class Progress {
        final long total;
        final AtomicLong received = new AtomicLong();
        final AtomicLong started = new AtomicLong();
        private volatile long heardAt = micros();

        Progress(long total) {
            this.total = total;
        }

        void add(long messages) throws TimeoutException {
            if (messages > 0) {
                received.addAndGet(messages);
                heardAt = micros();
            } else if (micros() - heardAt > PATIENCE.toNanos() / 1_000) {
                throw new TimeoutException("only " + received + " of " + total + " confirmed messages were delivered");
            }
        }
    }

    /** Keeps at most {@code window} messages unconfirmed. */
    private static final class Sender {
        final Broker.Publisher publisher;
        long sent;
        private final int window;
        private final Semaphore room;
        private volatile Throwable failure;

        Sender(Broker.Publisher publisher, int window) {
            this.publisher = publisher;
            this.window = window;
            room = new Semaphore(window);
        }

        void send(byte[] body) throws Exception {
            acquire(1);
            publisher.send(body, this::confirm);
            sent++;
        }

        void awaitAll() throws Exception {
            acquire(window);
            room.release(window);
        }

        void close() throws Exception {
            awaitAll();
            publisher.close();
        }

        private void confirm(Throwable why) {
            if (why != null) {
                failure = why;
            }
            room.release();
        }

        private void acquire(int count) throws Exception {
            if (!room.tryAcquire(count, PATIENCE.toSeconds(), TimeUnit.SECONDS) || failure != null) {
                throw new IllegalStateException("a message was not confirmed", failure);
            }
        }
    }
}
