"""What is typed and clicked is taken as it was meant. It needs a fresh `tidelog dev`."""

import base64
import json
import unicodedata
from contextlib import contextmanager

from driver import main, opens_the_console
from playwright.sync_api import expect


def takes_no_comma_for_part_of_a_number(console, broker):
    def is_refused(label, text, action):
        console.writes.clear()
        console.fill(label, text)
        console.click(action, console.dialog)
        expect(console.dialog.get_by_role("alert")).to_contain_text(f"{label} must be one whole number")
        expect(console.dialog.get_by_role("alert")).to_contain_text(f'"{text}"')
        assert console.writes == []

    broker.call("PUT", "/topics/wide", {"partitions": 13})
    console.visit("topics")
    console.click("Create topic")
    console.fill("Name", "typo")
    for text in ("1,2", "1,000", "1.5", "1 2", "1e1"):
        is_refused("Partitions", text, "Create")
    console.photograph("not-a-number")

    console.visit("topics/wide/subscriptions")
    console.click("Create subscription")
    console.fill("Name", "mail")
    is_refused("Attempts", "2,5", "Create")
    console.click("Cancel")

    console.click("Publish")
    console.dialog.get_by_text("More options").click()
    is_refused("Partition", "1,2", "Publish")
    console.click("Close")


def takes_an_offset_as_the_console_writes_it(console, broker):
    broker.publish("wide", [{"partition": 0, "body": f"note {number}"} for number in range(1300)])
    console.visit("topics/wide/browse")
    console.page.get_by_label("Show", exact=True).select_option("offset")
    console.fill("Offset", "1,234")
    console.click("Fetch")
    expect(console.messages.first).to_contain_text("note 1234")
    console.fill("Offset", "1,2")
    console.click("Fetch")
    console.shows("Offset must be one whole number")


def seeks_a_list_of_partitions(console, broker):
    offsets = {number: f"/topics/wide/partitions/{number}/offsets/billing" for number in (1, 2, 12)}
    for number, offset in offsets.items():
        broker.publish("wide", {"partition": number, "body": "read"})
        broker.call("PUT", offset, {"committed": 1})
    console.visit("groups/billing")
    console.click("Seek")
    console.fill("Partition", "1,2")
    console.click("Preview")
    console.click("Move offsets")
    expect(console.dialog).to_have_count(0)
    assert [broker.get(offset)["committed"] for offset in offsets.values()] == [0, 0, 1]


@contextmanager
def holding(console, is_held):
    """Requests for which `is_held` is true reach the broker only at the end."""
    held = []
    console.page.route("**/v1/**", lambda route: held.append(route) if is_held(route.request) else route.fallback())
    yield
    assert len(held) == 1, held
    held[0].continue_()
    console.page.unroute("**/v1/**")


def does_not_offer_to_cancel_what_is_under_way(console, broker):
    broker.call("PUT", "/topics/wide/subscriptions/slow", {"from": "earliest"})
    console.visit("subscriptions/wide/slow")
    for button, action in (("Purge backlog", "Purge backlog"), ("Delete", "Delete subscription")):
        console.click(button)
        with holding(console, lambda it: it.method != "GET" and "dry_run" not in (it.post_data or "")):
            console.click(action, console.dialog)
            cancel = console.dialog.get_by_role("button", name="Cancel")
            expect(cancel).to_be_disabled()
            cancel.click(force=True)
            for _ in range(3):
                console.page.keyboard.press("Escape")
            expect(console.dialog).to_contain_text("It can no longer be cancelled")
            console.photograph("under-way")
        expect(console.dialog).to_have_count(0)
    console.has_title("wide")


def double_click(console, target, between):
    """A double click whose first half has taken effect, and whose second half finds `target` under it still."""
    box, mouse = target.bounding_box(), console.page.mouse
    mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    mouse.down()
    mouse.up()
    between()
    box = target.bounding_box()
    mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    mouse.down(click_count=2)
    mouse.up(click_count=2)


def acts_once_for_a_double_click_or_a_held_key(console, broker):
    broker.call("PUT", "/topics/once")
    console.visit("topics/once")
    console.click("Publish")
    publish = console.dialog.get_by_role("button", name="Publish")
    console.writes.clear()

    def is_stored(offset):
        console.shows(f"at offset {offset}.")
        expect(publish).to_be_enabled()

    console.fill("Body", "clicked")
    double_click(console, publish, between=lambda: is_stored(0))
    console.fill("Body", "pressed")
    console.page.get_by_label("Key", exact=True).focus()
    console.page.keyboard.down("Enter")
    is_stored(1)
    console.page.keyboard.down("Enter")
    console.page.keyboard.up("Enter")
    # On purpose, the same can be published again.
    publish.click()
    is_stored(2)
    assert len(console.writes) == 3, console.writes
    bodies = [message["body"] for message in broker.get("/topics/once/partitions/0/messages?offset=0")["messages"]]
    assert bodies == ["clicked", "pressed", "pressed"], bodies


def confirms_nothing_by_the_second_half_of_a_double_click(console, broker):
    console.visit("groups/billing")
    console.click("Seek")
    console.writes.clear()
    double_click(console, console.dialog.locator("[type=submit]"), between=lambda: console.shows("Move the offsets"))
    console.click("Cancel")
    expect(console.dialog).to_have_count(0)
    assert len(console.writes) == 1, console.writes


def finds_text_however_it_is_spelled(console, broker):
    escaped = json.dumps({"name": "Müller", "site": "a/b", "mood": "😀"}).replace("/", "\\/")
    texts = ["Müller", "MÜLLER", escaped, json.dumps({"inner": escaped}), unicodedata.normalize("NFD", "Müller")]
    binaries = [b"\xff\x07" + "Müller".encode(), "Müller".encode("latin-1")]
    messages = [{"body": text} for text in [*texts, "Muller", "Mueller"]]
    messages += [{"body_base64": base64.b64encode(binary).decode()} for binary in binaries]
    broker.publish("names", [*messages, {"body": "", "headers": {"to": escaped}}])
    console.visit("topics/names/search")
    for text, found in (("Müller", 8), ("a/b", 3), ("muller", 1), ("😀", 3)):
        console.fill("Text", text)
        console.click("Search")
        console.shows(f"Done: {found} found, 10 messages read.")


def shows_no_retention_for_a_compacted_topic(console, broker):
    console.visit("topics")
    console.click("Create topic")
    console.fill("Name", "latest")
    console.page.get_by_label("Compact:").check()
    expect(console.page.get_by_label("Retention", exact=True)).to_be_disabled()
    console.click("Create", console.dialog)
    console.shows("keeps each key's last value")
    console.visit("topics")
    row = console.page.get_by_role("row").filter(has_text="latest")
    expect(row).to_contain_text("each key's last value")
    expect(row).not_to_contain_text("7d")
    console.photograph("topics")


STEPS = [
    opens_the_console,
    takes_no_comma_for_part_of_a_number,
    takes_an_offset_as_the_console_writes_it,
    seeks_a_list_of_partitions,
    does_not_offer_to_cancel_what_is_under_way,
    acts_once_for_a_double_click_or_a_held_key,
    confirms_nothing_by_the_second_half_of_a_double_click,
    finds_text_however_it_is_spelled,
    shows_no_retention_for_a_compacted_topic,
]

if __name__ == "__main__":
    main(STEPS)
