"""A group's seek does what its preview has said. It needs a fresh `tidelog dev`."""

from driver import main, opens_the_console
from playwright.sync_api import expect


def preview(console, position):
    console.click("Seek")
    console.page.get_by_label("Go on from").select_option(position)
    if position == "time":
        console.fill("Local time", "2999-01-01T00:00")
    console.click("Preview")


def skips_only_what_the_preview_has_counted(console, broker):
    broker.publish("orders", [{"body": "early"}] * 5)
    broker.call("PUT", "/topics/orders/partitions/0/offsets/billing", {"committed": 0})
    console.visit("groups/billing")
    preview(console, "latest")
    console.shows("will read 0 messages again, and skip 5.")
    broker.publish("orders", [{"body": "late"}] * 500)
    console.click("Move offsets")
    console.shows("Moved billing in 1 partition.")
    expect(console.stat("Lag")).to_have_text("500")


def counts_the_partitions_in_which_nothing_is_committed(console, broker):
    broker.call("PUT", "/topics/wide", {"partitions": 4})
    broker.publish("wide", [{"partition": number % 4, "body": "unread"} for number in range(364)])
    broker.call("PUT", "/topics/wide/partitions/0/offsets/audit", {"committed": 91})
    console.visit("groups/audit")
    expect(console.stat("Lag")).to_have_text("273")
    preview(console, "time")
    console.shows("will read 0 messages again, and skip 273.")
    console.photograph("seek")
    console.click("Move offsets")
    expect(console.stat("Lag")).to_have_text("0")


STEPS = [
    opens_the_console,
    skips_only_what_the_preview_has_counted,
    counts_the_partitions_in_which_nothing_is_committed,
]

if __name__ == "__main__":
    main(STEPS)
