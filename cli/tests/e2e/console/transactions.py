"""Open transactions are shown and aborted, and their gaps mislead no page. It needs a fresh `tidelog dev`."""

import sys
from pathlib import Path

import grpc
from driver import PATIENCE_MS, main, opens_the_console
from playwright.sync_api import expect

# gRPC looks for .proto files where Python looks for modules.
sys.path.append(str(Path(__file__).resolve().parents[4] / "proto"))
wire, services = grpc.protos_and_services("tidelog/v1/transactions.proto")

MARKUP = "<img src=x onerror=alert(1)><b>checkout</b>"


class Transaction:
    """One that stays open, which REST has no way to do."""

    def __init__(self, broker, name):
        channel = grpc.insecure_channel(broker.origin.removeprefix("http://"), [("grpc.enable_http_proxy", 0)])
        self.stub = services.TransactionsStub(channel)
        self.options = {"metadata": [("authorization", f"Bearer {broker.token}")], "timeout": PATIENCE_MS / 1000}
        request = wire.BeginRequest(name=name, timeout={"seconds": 600})
        self.handle = self.stub.Begin(request, **self.options).transaction

    def step(self, **actions):
        self.stub.Step(wire.StepRequest(transaction=self.handle, actions=actions), **self.options)
        return self

    def publish(self, topic, bodies):
        return self.step(publish=[{"topic": topic, "messages": [{"body": body.encode()} for body in bodies]}])

    def commit(self):
        self.stub.CommitTransaction(wire.CommitTransactionRequest(transaction=self.handle), **self.options)

    def abort(self):
        self.stub.AbortTransaction(wire.AbortTransactionRequest(transaction=self.handle), **self.options)


def only_transaction(broker):
    [listed] = broker.get("/transactions")["transactions"]
    return listed["id"]


def explain(console, offset, state):
    console.visit(f"subscriptions/ledger/audit/explain?partition=0&offset={offset}")
    expect(console.page.locator(".verdict .badge")).to_have_text(state)


def has_bodies(console, bodies):
    expect(console.messages.locator(".excerpt")).to_have_text(bodies)


def names_the_transaction_that_holds_a_partition_back(console, broker):
    console.visit("transactions")
    console.shows("No open transactions")
    broker.call("PUT", "/topics/ledger")
    broker.call("PUT", "/topics/ledger/subscriptions/audit")
    broker.publish("ledger", {"body": "before"})
    Transaction(broker, MARKUP).publish("ledger", ["doomed"] * 2)
    broker.publish("ledger", {"body": "behind"})

    console.visit("topics/ledger")
    console.shows("in transaction")
    console.shows(f"by transaction {only_transaction(broker)}, with 3 messages waiting.")
    expect(console.stat("Messages")).to_have_text("1")
    console.photograph("holdup")


def reads_up_to_the_open_transaction_and_says_what_waits(console, broker):
    console.visit("topics/ledger/browse")
    has_bodies(console, ["before"])
    console.shows("An open transaction holds back 3 messages.")
    console.visit("topics/ledger/search")
    console.fill("Text", "be")
    console.click("Search")
    console.shows("Done: 1 found, 1 message read. An open transaction holds back 3 messages.")
    console.visit("topics/ledger/tail")
    console.shows("An open transaction holds back 3 messages.")
    console.visit("topics/ledger/browse?partition=0&offset=3")
    console.shows("Held back")


def asks_before_it_aborts(console, broker):
    transaction = only_transaction(broker)
    explain(console, 3, "waits for transaction")
    console.page.get_by_role("link", name=transaction).click()
    expect(console.page.get_by_role("cell", name=MARKUP, exact=True)).to_be_visible()
    console.assert_no_markup_from_messages()
    console.photograph("transactions")

    console.writes.clear()
    console.click("Abort")
    expect(console.dialog).to_contain_text(MARKUP)
    console.photograph("abort")
    console.click("Cancel")
    assert console.writes == []
    console.click("Abort")
    console.click("Abort transaction")
    console.shows("No open transactions")
    explain(console, 1, "aborted")
    explain(console, 4, "marker")


def shows_no_aborted_message(console, broker):
    console.visit("topics/ledger/browse")
    has_bodies(console, ["before", "behind"])
    console.visit("topics/ledger")
    expect(console.stat("Messages")).to_have_text("2")
    expect(console.page.get_by_text("held back")).to_have_count(0)


def names_the_transaction_that_has_acked_a_message(console, broker):
    received = broker.receive("/topics/ledger/subscriptions/audit")
    ack = {"topic": "ledger", "subscription": "audit", "receipts": [received["receipt"]]}
    transaction = Transaction(broker, "auditor").step(ack=[ack])
    explain(console, received["offset"], "in flight")
    console.page.get_by_role("link", name=only_transaction(broker)).click()
    console.shows("acks ledger/0 of audit")
    transaction.commit()
    console.shows("No open transactions")


def tails_past_aborted_messages_and_skips_nothing(console, broker):
    broker.call("PUT", "/topics/gaps", {"partitions": 3})
    console.visit("topics/gaps/tail")
    console.shows("Waiting for messages")
    doomed = Transaction(broker, "tailed")
    doomed.step(publish=[{"topic": "gaps", "messages": [{"body": b"doomed", "partition": 0}] * 300}])
    broker.publish("gaps", {"body": "kept", "partition": 0})
    doomed.abort()
    has_bodies(console, ["kept"])
    expect(console.page.get_by_text("skipped to keep up")).to_have_count(0)


def pages_across_markers_and_aborted_messages(console, broker):
    broker.call("PUT", "/topics/pages")
    first, second = ([f"{name} {number}" for number in range(25)] for name in ("first", "second"))
    Transaction(broker, "pager").publish("pages", first).commit()
    Transaction(broker, "pager").publish("pages", ["doomed"] * 500).abort()
    Transaction(broker, "pager").publish("pages", second).commit()
    Transaction(broker, "pager").publish("pages", ["doomed"] * 500).abort()

    console.visit("topics/pages/browse")
    has_bodies(console, second)
    console.click("Older")
    expect(console.messages.last).to_contain_text(first[-1])
    console.click("Newer")
    has_bodies(console, second)
    newer = console.page.get_by_role("button", name="Newer")
    newer.dispatch_event("click")
    expect(newer).to_be_disabled()
    has_bodies(console, second)

    console.visit("topics/pages/search")
    console.fill("Text", "doomed")
    console.click("Search")
    console.shows("Done: 0 found, 50 messages read.")


STEPS = [
    opens_the_console,
    names_the_transaction_that_holds_a_partition_back,
    reads_up_to_the_open_transaction_and_says_what_waits,
    asks_before_it_aborts,
    shows_no_aborted_message,
    names_the_transaction_that_has_acked_a_message,
    tails_past_aborted_messages_and_skips_nothing,
    pages_across_markers_and_aborted_messages,
]

if __name__ == "__main__":
    main(STEPS)
