"""Goes through every page of the console, as an operator would, on a fresh `tidelog dev --admin-token-file`."""

import re

from driver import WIDE, main
from playwright.sync_api import expect

NARROW = {"width": 380, "height": 760}

HTML_KEY = "<img src=x onerror=alert(1)>"
HTML_BODY = "<script>alert(2)</script><b>bold</b> &amp; <a href='javascript:alert(3)'>link</a>"
HTML_HEADER = ("<i>name</i>", "<svg onload=alert(4)>")

MAIL = "/topics/jobs/subscriptions/mail"
LEDGER = "/topics/jobs/subscriptions/ledger"


def signs_in_with_the_right_token_only(console, broker):
    page = console.page
    console.expected_error = "status of 401"
    page.goto(broker.origin)
    console.fill("Token", "not-the-token")
    console.click("Sign in")
    expect(page.get_by_role("alert")).to_contain_text("unauthenticated")
    console.photograph("sign-in")
    console.fill("Token", broker.token)
    page.keyboard.press("Enter")
    console.has_title("Cluster")
    assert broker.token not in page.url
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]


def shows_the_cluster(console, broker):
    console.shows("healthy")
    expect(console.page.locator(".nodes").get_by_text("Bookie", exact=True)).to_be_visible()
    expect(console.page.get_by_role("img", name=re.compile(r"Published \d.* Read \d"))).to_be_visible()
    console.photograph("cluster")


def creates_a_topic_after_showing_a_refusal(console, broker):
    console.expected_error = "status of 400"
    console.visit("topics")
    console.click("Create the first topic")
    console.fill("Name", "orders")
    console.fill("Partitions", "8")
    console.fill("Retention", "a while")
    console.click("Create")
    expect(console.dialog.get_by_role("alert")).to_contain_text("invalid_argument")
    console.fill("Retention", "3d")
    console.click("Create")
    console.has_title("orders")
    console.shows("8 partitions")


def publishes_and_browses_html_as_text(console, broker):
    console.click("Publish")
    console.fill("Key", HTML_KEY)
    console.fill("Body", HTML_BODY)
    console.fill("Headers", ": ".join(HTML_HEADER))
    console.click("Publish", console.dialog)
    console.dialog.get_by_role("link", name="Show it").click()

    expect(console.messages.locator("pre")).to_have_text(HTML_BODY)
    for text in (HTML_KEY, *HTML_HEADER):
        expect(console.messages.locator(".message-details").get_by_text(text, exact=True)).to_be_visible()
    console.assert_no_markup_from_messages()
    console.photograph("browse")

    partition = console.page.get_by_label("Partition", exact=True).input_value()
    [stored] = broker.get(f"/topics/orders/partitions/{partition}/messages")["messages"]
    assert (stored["key"], stored["body"], stored["headers"]) == (HTML_KEY, HTML_BODY, dict([HTML_HEADER])), stored

    console.visit("topics/orders")
    console.shows("Hot keys")
    expect(console.stat("Messages")).to_have_text("1")
    console.assert_no_markup_from_messages()


def pages_back_through_large_binary_and_deleted_messages(console, broker):
    broker.call("PUT", "/topics/files")
    small = [{"body": f"note {number}"} for number in range(30)]
    large = [{"body": "x" * 1_500_000}] * 2
    broker.publish("files", [*small, *large, {"body_base64": "/wBB"}, {"key": "gone", "body": None}])
    console.visit("topics/files/browse")
    expect(console.messages).to_have_count(3)
    expect(console.messages.nth(1)).to_contain_text("ff 00 41")
    expect(console.messages.nth(2)).to_contain_text("tombstone")

    console.messages.first.click()
    expect(console.messages.locator("pre")).to_have_text("x" * 4096)
    console.click("Show more")
    expect(console.messages.locator("pre")).to_have_text("x" * 16384)

    console.click("Older")
    console.shows("Offsets 6 to 30.")
    console.click("Older")
    console.shows("Offsets 0 to 5.")
    console.click("Newer")
    console.shows("Offsets 6 to 30.")


def searches_every_partition(console, broker):
    notes = {7: "a Needle", 1500: "another needle"}
    broker.publish("orders", [{"key": f"order-{n}", "body": notes.get(n, "hay")} for n in range(2000)])
    console.visit("topics/orders/search")
    console.fill("Text", "needle")
    console.click("Search")
    console.shows("Done: 2 found, 2,001 messages read.")
    expect(console.messages.filter(has_text="order-1500")).to_contain_text("another needle")
    console.photograph("search")

    console.fill("Text", "hay")
    console.click("Search")
    console.shows("Stopped: 100 found")
    expect(console.messages).to_have_count(100)


def tails_few_partitions_and_many(console, broker):
    for topic, partitions in (("files", 1), ("orders", 8)):
        console.visit(f"topics/{topic}/tail")
        console.has_title(topic)
        console.shows("Waiting for messages")
        broker.publish(topic, [{"partition": number, "body": HTML_BODY} for number in range(partitions)])
        expect(console.messages.locator(".excerpt")).to_have_text([HTML_BODY] * partitions)
        console.assert_no_markup_from_messages()
    console.photograph("tail")


def asks_before_a_group_seeks(console, broker):
    offset = "/topics/files/partitions/0/offsets/billing"
    broker.call("PUT", offset, {"committed": 30})
    console.visit("groups")
    expect(console.page.get_by_role("cell").last).to_have_text("5")
    console.page.get_by_role("link", name="billing").click()
    expect(console.stat("Lag")).to_have_text("5")
    console.photograph("group")

    for answer, committed in (("Cancel", 30), ("Move offsets", 0)):
        console.click("Seek")
        console.click("Preview")
        console.shows("will read 30 messages again")
        console.click(answer, console.dialog)
        expect(console.dialog).to_have_count(0)
        assert broker.get(offset)["committed"] == committed
    expect(console.stat("Lag")).to_have_text("35")


def explains_a_message_behind_a_blocked_key(console, broker):
    broker.call("PUT", "/topics/jobs")
    broker.call("PUT", LEDGER, {"mode": "fifo", "on_exhausted": "block_key"})
    broker.publish("jobs", [{"key": HTML_KEY, "body": HTML_BODY}, {"key": HTML_KEY, "body": "second"}])
    broker.reject_next(LEDGER, "no such account")

    console.visit("subscriptions/jobs/ledger/blocked")
    expect(console.messages.locator(".key")).to_have_text([HTML_KEY])
    console.page.get_by_role("link", name="Explain").click()
    console.fill("Offset", "1")
    console.click("Explain")
    console.shows("waits for offset 0, which has the same key")
    console.photograph("explain")


def redrives_a_dead_letter_once_confirmed(console, broker):
    broker.call("PUT", MAIL)
    broker.reject_next(MAIL, "<b>mailbox</b> is full")
    broker.call("POST", f"{MAIL}/ack", {"receipts": [broker.receive(MAIL)["receipt"]]})

    console.visit("subscriptions")
    console.page.get_by_role("link", name="mail").click()
    console.page.get_by_role("link", name="Dead letters").click()
    console.messages.click()
    console.shows("Given up after 1 attempt. Reason: rejected: <b>mailbox</b> is full")
    expect(console.messages.locator("pre")).to_have_text(HTML_BODY)
    console.assert_no_markup_from_messages()
    console.photograph("dead-letters")

    console.click("Redrive")
    console.shows("Redrive 1 dead letter?")
    console.writes.clear()
    console.click("Cancel", console.dialog)
    expect(console.dialog).to_have_count(0)
    assert broker.get(MAIL)["dead_lettered"] == 1
    assert console.writes == []

    console.click("Redrive")
    console.click("Redrive", console.dialog)
    console.shows("No dead letters")
    expect(console.stat("Dead letters")).to_have_text("0")
    assert broker.receive(MAIL)["body"] == HTML_BODY


def works_by_keyboard_alone(console, broker):
    page, keyboard = console.page, console.page.keyboard
    console.visit("topics")
    console.shows("files")
    keyboard.press("/")
    keyboard.type("fil")
    expect(page.locator("tbody tr")).to_have_count(1)
    tab_to(page, page.get_by_role("link", name="files"))
    keyboard.press("Enter")
    expect(console.stat("Messages")).to_have_text("35")

    delete = page.get_by_role("button", name="Delete", exact=True)
    tab_to(page, delete)
    keyboard.press("Enter")
    expect(page.get_by_label("Type its name to confirm")).to_be_focused()
    console.writes.clear()
    keyboard.press("Enter")
    keyboard.press("Escape")
    expect(delete).to_be_focused()
    assert console.writes == []

    partition = page.get_by_role("link", name="0", exact=True)
    tab_to(page, partition)
    console.stat("Messages").evaluate("(element) => getSelection().selectAllChildren(element)")
    broker.publish("files", {"body": "a poll must leave the focus alone"})
    expect(page.get_by_role("cell", name="36", exact=True).first).to_be_visible()
    expect(partition).to_be_focused()
    assert page.evaluate("getSelection().toString().trim()") == "35"
    keyboard.press("Enter")
    expect(console.messages.first).to_be_visible()
    tab_to(page, console.messages.last.locator("summary"))
    keyboard.press("Enter")
    expect(console.messages.locator("pre")).to_have_text("a poll must leave the focus alone")


def tab_to(page, target):
    for _ in range(30):
        page.keyboard.press("Tab")
        if target.evaluate("(element) => element === document.activeElement"):
            return
    raise AssertionError(f"Tab does not reach {target}")


def fits_a_narrow_dark_window(console, broker):
    page, long_name = console.page, "long" * 60
    broker.call("PUT", f"/topics/{long_name}")
    page.set_viewport_size(NARROW)
    page.emulate_media(color_scheme="dark")
    last_to_appear = {
        "cluster": ".nodes",
        "topics": "tbody",
        "topics/orders": "tbody",
        "topics/jobs/browse?offset=0": "pre",
        f"topics/{long_name}/search": ".empty",
        "groups": "tbody",
        "groups/billing": "tbody",
        "subscriptions": "tbody",
        "subscriptions/jobs/ledger": ".facts",
        "subscriptions/jobs/ledger/next": "details",
        "transactions": ".empty",
    }
    for number, (route, selector) in enumerate(last_to_appear.items()):
        console.visit(route)
        expect(page.locator(selector).first).to_be_visible()
        width = page.evaluate("document.documentElement.scrollWidth")
        assert width <= NARROW["width"], f"{route} is {width} px wide"
        console.photograph(f"narrow-{number}")
    page.set_viewport_size(WIDE)


def says_while_the_broker_is_unreachable(console, broker):
    console.expected_error = "ERR_INTERNET_DISCONNECTED"
    banner = console.page.get_by_text("The broker does not answer.")
    console.page.context.set_offline(True)
    console.visit("groups/billing")
    expect(banner).to_be_visible()
    console.page.context.set_offline(False)
    expect(console.stat("Lag")).to_have_text("36")
    expect(banner).to_have_count(0)


def forgets_the_token_on_signing_out(console, broker):
    console.click("Sign out")
    console.has_title("Sign in to Tidelog")
    assert console.page.evaluate("sessionStorage.length") == 0


STEPS = [
    signs_in_with_the_right_token_only,
    shows_the_cluster,
    creates_a_topic_after_showing_a_refusal,
    publishes_and_browses_html_as_text,
    pages_back_through_large_binary_and_deleted_messages,
    searches_every_partition,
    tails_few_partitions_and_many,
    asks_before_a_group_seeks,
    explains_a_message_behind_a_blocked_key,
    redrives_a_dead_letter_once_confirmed,
    works_by_keyboard_alone,
    fits_a_narrow_dark_window,
    says_while_the_broker_is_unreachable,
    forgets_the_token_on_signing_out,
]


if __name__ == "__main__":
    main(STEPS)
