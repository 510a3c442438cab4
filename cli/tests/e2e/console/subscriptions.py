"""A subscription's page counts every message, and does no more than it has shown. It needs a fresh `tidelog dev`."""

from driver import main, opens_the_console
from playwright.sync_api import expect

MAIL = "/topics/jobs/subscriptions/mail"


def reject_new(broker, number):
    broker.publish("jobs", [{"body": "job"}] * number)
    for _ in range(number):
        broker.reject_next(MAIL, "no such mailbox")


def fact(console, label):
    return console.page.locator(".facts > div").filter(has_text=label).locator("dd")


def purges_only_the_dead_letters_that_it_has_shown(console, broker):
    broker.call("PUT", "/topics/jobs")
    broker.call("PUT", MAIL)
    reject_new(broker, 1)
    console.visit("subscriptions/jobs/mail/dead")
    expect(console.stat("Dead letters")).to_have_text("1")
    console.click("Purge")
    console.shows("Purge 1 dead letter?")
    reject_new(broker, 20)
    expect(console.stat("Dead letters")).to_have_text("21")
    console.photograph("purge")
    console.click("Purge dead letters")
    console.shows("Purged 1 dead letter.")
    expect(console.stat("Dead letters")).to_have_text("20")
    expect(console.messages).to_have_count(20)


def redrives_only_the_dead_letters_that_it_has_shown(console, broker):
    console.click("Redrive")
    console.shows("Redrive 20 dead letters?")
    reject_new(broker, 3)
    expect(console.stat("Dead letters")).to_have_text("23")
    console.click("Redrive", console.dialog)
    console.shows("Redrove 20 messages.")
    expect(console.stat("Dead letters")).to_have_text("3")
    expect(console.stat("Ready")).to_have_text("20")


def purges_only_the_backlog_that_it_has_shown_and_counts_that(console, broker):
    console.visit("subscriptions/jobs/mail")
    console.click("Purge backlog")
    console.shows("Purge 20 messages from mail?")
    broker.publish("jobs", [{"body": "late"}] * 500)
    console.click("Purge backlog", console.dialog)
    console.shows("Purged 20 messages.")
    expect(console.stat("Ready")).to_have_text("500")
    expect(fact(console, "Purged")).to_have_text("21")


def does_not_call_ready_what_waits_behind_its_key(console, broker):
    ledger = "/topics/payments/subscriptions/ledger"
    broker.call("PUT", "/topics/payments")
    broker.call("PUT", ledger, {"mode": "fifo"})
    broker.publish("payments", [{"key": key, "body": "paid"} for key in "aaaab"])
    console.visit("subscriptions/payments/ledger")
    expect(console.stat("Ready")).to_have_text("2")
    expect(console.stat("Behind")).to_have_text("3")

    acked = broker.receive(ledger)
    broker.call("POST", f"{ledger}/ack", {"receipts": [acked["receipt"]]})
    console.visit(f"subscriptions/payments/ledger/explain?partition=0&offset={acked['offset']}")
    expect(console.page.locator(".verdict")).to_contain_text("settled")
    expect(fact(console, "Attempts")).to_have_count(0)


def shows_dead_letters_that_cannot_be_moved(console, broker):
    audit = "/topics/payments/subscriptions/audit"
    broker.call("PUT", "/topics/graveyard")
    broker.call("PUT", audit, {"from": "latest", "dead_letter_topic": "graveyard"})
    broker.call("PATCH", "/topics/graveyard", {"compact": True})
    broker.publish("payments", {"body": "a compacted topic takes no message without a key"})
    broker.reject_next(audit, "unreadable")
    console.visit("subscriptions/payments/audit")
    expect(console.page.locator(".notice")).to_contain_text("1 dead letter cannot be moved.")
    expect(console.page.locator(".notice")).to_contain_text("compacted")
    expect(console.stat("Moving")).to_have_text("1")
    console.photograph("stuck")
    console.visit("subscriptions")
    expect(console.page.get_by_role("row").filter(has_text="audit")).to_contain_text("1 stuck")

    console.visit("subscriptions/payments/audit/dead")
    console.click("Purge")
    console.shows("Purge 1 dead letter?")
    console.photograph("stuck-purge")
    console.click("Purge dead letters")
    console.shows("No dead letters")
    expect(console.page.locator(".notice")).to_have_count(0)


def redrives_chosen_letters_and_lists_the_others_page_by_page(console, broker):
    queue = "/topics/parcels/subscriptions/post"
    broker.call("PUT", "/topics/parcels")
    broker.call("PUT", queue)
    for number in range(30):
        broker.publish("parcels", {"body": f"parcel {number}"})
        broker.reject_next(queue, "no such street")
    console.visit("subscriptions/parcels/post/dead")
    console.shows("Showing 25 of 30.")
    for offset in (29, 27):
        console.page.get_by_label(f"Choose offset {offset}", exact=True).check()
    console.photograph("chosen")
    console.click("Redrive 2 chosen")
    console.shows("Redrive 2 dead letters?")
    console.click("Redrive", console.dialog)
    console.shows("Showing 25 of 28.")
    console.click("Show older")
    left = [f"parcel {number}" for number in [28, *range(26, -1, -1)]]
    expect(console.messages.locator(".excerpt")).to_have_text(left)
    assert [broker.receive(queue)["body"] for _ in range(2)] == ["parcel 27", "parcel 29"]
    console.visit("subscriptions/parcels/post/workers")
    expect(console.page.get_by_role("row").filter(has_text="single requests")).to_contain_text("0 / 30–31")


STEPS = [
    opens_the_console,
    purges_only_the_dead_letters_that_it_has_shown,
    redrives_only_the_dead_letters_that_it_has_shown,
    purges_only_the_backlog_that_it_has_shown_and_counts_that,
    does_not_call_ready_what_waits_behind_its_key,
    shows_dead_letters_that_cannot_be_moved,
    redrives_chosen_letters_and_lists_the_others_page_by_page,
]

if __name__ == "__main__":
    main(STEPS)
