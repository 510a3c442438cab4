import asyncio
import os
import signal
import time
import unittest
from datetime import UTC, datetime

import tidelog
import tidelog.aio
from common import Case, wait_until


class Workers(Case):
    def worker(self, bodies, options=None, key=None, **settings):
        self.publish(bodies, key=key)
        self.client.create_subscription(self.name, "mail", **settings)
        return self.client.worker(self.name, "mail", **(options or {}))

    def counts(self):
        return self.client.subscription(self.name, "mail").counts

    def work(self, worker, handler, deliveries):
        """Returns the text and the attempt of so many deliveries."""
        seen = []

        def handle(job):
            seen.append((job.text, job.attempt))
            if len(seen) == deliveries:
                worker.stop()
            handler(job)

        worker.run(handle)
        return seen

    def test_jobs_that_outlast_their_visibility_timeout_are_done_once(self):
        worker = self.worker("abc", {"prefetch": 3}, visibility_timeout=2, max_attempts=1)
        seen = self.work(worker, lambda job: time.sleep(2.2), 3)
        self.assertEqual(seen, [("a", 1), ("b", 1), ("c", 1)])
        self.assertEqual((self.counts().acked, self.counts().dead_lettered), (3, 0))

    def test_an_exception_nacks_with_its_reason_and_a_rejection_is_final(self):
        worker = self.worker(["raise", "reject", "fine"], max_attempts=2, backoff=0)

        def handle(job):
            if job.text == "raise":
                raise ValueError("bad \udcff")
            if job.text == "reject":
                job.reject("never")

        with self.assertLogs("tidelog"):
            seen = self.work(worker, handle, 4)
        self.assertEqual(sorted(seen), [("fine", 1), ("raise", 1), ("raise", 2), ("reject", 1)])
        wait_until(lambda: self.counts().dead_lettered == 2)
        reasons = {it.text: dict(it.headers)["tidelog-dead-reason"] for it in self.stored(f"{self.name}.mail.dlq")}
        self.assertIn(b"ValueError: bad ?", reasons["raise"])
        self.assertIn(b"never", reasons["reject"])
        self.assertEqual(self.client.redrive(self.name, "mail", until=datetime(2020, 1, 1, tzinfo=UTC)), 0)
        self.assertEqual(self.client.redrive(self.name, "mail", reason="ValueError"), 1)
        self.assertEqual(self.client.redrive(self.name, "mail"), 1)

    def test_a_signal_lets_the_job_finish_and_costs_the_others_no_attempt(self):
        before = signal.getsignal(signal.SIGTERM)
        self.worker(range(10), {"prefetch": 10}).run(lambda job: os.kill(os.getpid(), signal.SIGTERM))
        self.assertEqual((self.counts().acked, self.counts().ready, signal.getsignal(signal.SIGTERM)), (1, 9, before))
        seen = self.work(self.client.worker(self.name, "mail"), lambda job: None, 9)
        self.assertEqual(sorted(seen), [(str(number), 1) for number in range(1, 10)])

    def test_a_key_keeps_its_order_among_threads_and_through_a_failure(self):
        worker = self.worker(range(30), {"concurrency": 4}, "key", mode="key_shared", backoff=0)
        seen = self.work(worker, lambda job: (job.text, job.attempt) == ("7", 1) and job.nack(), 31)
        self.assertEqual(seen, sorted([(str(n), 1) for n in range(30)] + [("7", 2)], key=lambda it: int(it[0])))

    def test_a_worker_that_stops_drops_nothing_that_is_settled_already(self):
        worker = self.worker(range(50), {"prefetch": 10}, at_most_once=True)
        seen = self.work(worker, lambda job: None, 1)
        self.assertEqual(len(seen) + self.counts().backlog, 50)

    def test_a_transaction_acks_and_publishes_as_one(self):
        worker, out = self.worker(range(5), backoff=0), f"{self.name}.out"

        def handle(job):
            try:
                with self.client.transaction() as transaction:
                    transaction.ack(job)
                    transaction.publish(out, job.body)
                    if (job.text, job.attempt) == ("2", 1):
                        raise KeyError
            except KeyError:
                pass

        with self.assertNoLogs("tidelog", "WARNING"):
            self.work(worker, handle, 6)
        wait_until(lambda: self.counts().acked == 5 and len(self.texts(out)) == 5)
        self.assertEqual(sorted(self.texts(out)), list("01234"))

    def test_an_async_handler_is_not_taken_for_done(self):
        async def handle(job):
            pass

        self.assertRaisesRegex(TypeError, "tidelog.aio", self.worker("a").run, handle)
        self.assertEqual(self.counts().ready, 1)
        self.assertRaises(tidelog.NotFound, self.client.worker, self.name, "other")

    async def test_asyncio_runs_handlers_side_by_side(self):
        self.worker(range(20)).close()
        all_started = asyncio.Barrier(20)
        async with await tidelog.aio.connect() as client:
            worker = await client.worker(self.name, "mail", concurrency=20)

            async def handle(job):
                await all_started.wait()
                worker.stop()

            await worker.run(handle)
        self.assertEqual(self.counts().acked, 20)


if __name__ == "__main__":
    unittest.main()
