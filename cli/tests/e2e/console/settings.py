"""Settings are given and changed, and tokens are managed. It needs a fresh `tidelog dev`."""

import urllib.error

from driver import Broker, main, opens_the_console
from playwright.sync_api import expect


def fill_all(console, texts, flags=()):
    for label, text in texts.items():
        console.dialog.get_by_label(label, exact=True).fill(text)
    for label in flags:
        console.dialog.get_by_label(label).click()


def assert_offers_every_field(console, broker, schema, aside):
    fields = broker.get("/openapi.json")["components"]["schemas"][schema]["properties"]
    expect(console.dialog.locator("input:enabled, select")).to_have_count(len(fields) + aside)


def creates_and_edits_a_topic(console, broker):
    console.visit("topics")
    console.click("Create topic")
    console.dialog.get_by_text("More settings").click()
    assert_offers_every_field(console, broker, "TopicChange", aside=1)
    fill_all(console, {"Name": "orders", "Largest message": "1MiB", "Segment age": "5m"}, ["Date messages"])
    console.photograph("create-topic")
    console.click("Create")
    console.shows("1 partition")
    console.click("Edit")
    broker.call("PATCH", "/topics/orders", {"segment_age": "9m"})
    fill_all(console, {"Partitions": "4", "Retention": ""})
    console.click("Save")
    console.shows("Retention must not be empty")
    fill_all(console, {"Retention": "30d"})
    console.click("Save")
    console.shows("4 partitions · 1 replica · retention 30d")
    topic = broker.get("/topics/orders")
    assert [topic[it] for it in ("max_message_bytes", "segment_age", "append_time")] == [1 << 20, "9m", True], topic


def creates_and_edits_a_subscription(console, broker):
    console.visit("topics/orders/subscriptions")
    console.page.get_by_role("button", name="Create").first.click()
    console.dialog.get_by_text("More settings").click()
    assert_offers_every_field(console, broker, "SubscriptionChange", aside=1)
    fill_all(console, {"Name": "mail", "Filter": "{key"}, ["Have retention spare", "Have keys take turns"])
    console.click("Create", console.dialog)
    console.shows("Filter must be JSON")
    fill_all(console, {"Filter": '{"key": {"prefix": "eu-"}}'})
    console.click("Create", console.dialog)
    console.shows("keys take turns")
    console.click("Edit")
    expect(console.dialog.get_by_label("Filter", exact=True)).to_have_value('{"key":{"prefix":["eu-"]}}')
    fill_all(console, {"Length limit": "500", "Filter": '{"key": {"prefix": "us-"}}'})
    console.dialog.get_by_label("At the limit", exact=True).select_option("reject")
    console.photograph("edit-subscription")
    console.click("Save")
    console.shows("500, then reject")
    queue = broker.get("/topics/orders/subscriptions/mail")
    assert (queue["holds_retention"], "us-" in str(queue["filter"])) == (False, True), queue


def is_accepted(broker, secret):
    try:
        return bool(Broker(broker.origin.removeprefix("http://"), secret).publish("orders", {"body": "a"}))
    except urllib.error.HTTPError as refusal:
        assert refusal.status == 401, refusal
        return False


def saved_secret(console):
    secret = console.dialog.get_by_label("Secret", exact=True).input_value()
    console.click("I have saved it")
    return secret


def creates_rotates_and_revokes_a_token(console, broker):
    console.page.get_by_role("link", name="Tokens").click()
    console.click("Create token")
    fill_all(console, {"Name": "shop", "Rights": "produce on orders\nconsume: payments.*\n"})
    console.click("Create")
    first = saved_secret(console)
    console.shows("produce on orders, consume on payments.*")
    console.photograph("tokens")
    console.click("Rotate")
    fill_all(console, {"Overlap": "1h"})
    console.click("Rotate", console.dialog)
    second = saved_secret(console)
    assert first != second and is_accepted(broker, first) and is_accepted(broker, second)
    console.click("Revoke")
    console.click("Revoke token")
    console.shows("No tokens yet")
    assert not is_accepted(broker, second)


STEPS = [
    opens_the_console,
    creates_and_edits_a_topic,
    creates_and_edits_a_subscription,
    creates_rotates_and_revokes_a_token,
]

if __name__ == "__main__":
    main(STEPS)
