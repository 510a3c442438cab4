"""After `cluster recover`, the offsets of `orders` have jumped.

It has 1,200 messages from before, "order 0" to "order 1199", and the group `billing` has read all but ten of them.
"""

from driver import main, opens_the_console
from playwright.sync_api import expect


def counts_messages_and_not_offsets(console, broker):
    assert broker.get("/topics/orders")["partitions"][0]["end"] > 10**12
    console.visit("topics")
    expect(console.page.get_by_role("cell", name="1,200", exact=True)).to_be_visible()
    console.visit("topics/orders")
    expect(console.stat("Messages")).to_have_text("1,200")
    expect(console.page.get_by_role("cell", name="1,200", exact=True)).to_be_visible()
    console.photograph("recovered")


def pages_across_the_jump(console, broker):
    console.visit("topics/orders/browse")
    console.shows("Offsets 1,175 to 1,199.")
    expect(console.messages.last).to_contain_text("order 1199")

    broker.publish("orders", [{"body": "new order"}] * 2)
    console.click("Fetch")
    expect(console.messages.locator(".excerpt")).to_have_text(["new order"] * 2)
    console.click("Older")
    console.shows("Offsets 1,175 to 1,199.")
    console.click("Newer")
    expect(console.messages.locator(".excerpt")).to_have_text(["new order"] * 2)


def searches_the_newest_across_the_jump(console, broker):
    console.visit("topics/orders/search")
    console.fill("Text", "order 1199")
    console.page.get_by_label("Depth").select_option("1000")
    console.click("Search")
    console.shows("Done: 1 found, 1,000 messages read.")


def previews_a_seek_across_the_jump(console, broker):
    console.visit("groups/billing")
    expect(console.stat("Lag")).to_have_text("12")
    console.click("Seek")
    console.page.get_by_label("Go on from").select_option("latest")
    console.click("Preview")
    console.shows("will read 0 messages again, and skip 12.")
    console.photograph("recovered-seek")


STEPS = [
    opens_the_console,
    counts_messages_and_not_offsets,
    pages_across_the_jump,
    searches_the_newest_across_the_jump,
    previews_a_seek_across_the_jump,
]

if __name__ == "__main__":
    main(STEPS)
