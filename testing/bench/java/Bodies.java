import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.Random;

/** Bodies as {@code tidelog-load} has them: a number, the microsecond at which it was due, and bytes from a pool. */
final class Bodies {
    private static final int HEADER_BYTES = 16;
    private static final int POOL_BYTES = 2_097_169;

    private final int bodyBytes;
    private final byte[] pool;

    Bodies(int bodyBytes) {
        this.bodyBytes = bodyBytes;
        pool = new byte[POOL_BYTES + bodyBytes];
        new Random(0).nextBytes(pool);
    }

    byte[] make(long number, long dueMicros) {
        return ByteBuffer.allocate(bodyBytes).putLong(number).putLong(dueMicros).put(pool, start(number), bodyBytes - HEADER_BYTES).array();
    }

    /** Returns its number, and fails unless {@link #make} has made it. */
    long check(byte[] body) {
        long number = ByteBuffer.wrap(body).getLong();
        if (!Arrays.equals(body, HEADER_BYTES, body.length, pool, start(number), start(number) + bodyBytes - HEADER_BYTES)) {
            throw new IllegalStateException("the body of message " + number + " has changed");
        }
        return number;
    }

    static long dueMicros(byte[] body) {
        return ByteBuffer.wrap(body).getLong(Long.BYTES);
    }

    private int start(long number) {
        return (int) (number * bodyBytes % POOL_BYTES);
    }
}
