"""Pages say nothing that has stopped being true. It needs a fresh `tidelog dev`."""

import json
import time

from driver import main, opens_the_console
from playwright.sync_api import expect

PATIENT = {"wait": "10s", "max": 100}


def status(console):
    return console.page.locator(".status").first


def open_rows(console):
    return console.page.locator("details.message[open]")


def reject(broker, route, count, reason):
    while count:
        receipts = [it["receipt"] for it in broker.call("POST", f"{route}/receive", PATIENT)["messages"]]
        broker.call("POST", f"{route}/reject", {"receipts": receipts, "reason": reason})
        count -= len(receipts)


def wait_for_letters(broker, route, count):
    for _ in range(300):
        if broker.get(route)["dead_lettered"] == count:
            return
        time.sleep(0.05)
    raise AssertionError(f"there are not {count} dead letters")


def a_tail_follows_a_topic_that_grows_or_is_created_again(console, broker):
    console.expected_error = "status of 4"
    broker.call("PUT", "/topics/orders", {"partitions": 12})
    console.visit("topics/orders/tail")
    console.shows("Waiting for messages")
    broker.call("PATCH", "/topics/orders", {"partitions": 24})
    broker.publish("orders", [{"partition": number % 24, "body": "grown"} for number in range(80)])
    expect(console.messages).to_have_count(80)
    broker.call("DELETE", "/topics/orders")
    broker.call("PUT", "/topics/orders", {"partitions": 12})
    broker.publish("orders", [{"partition": 0, "body": "anew"}] * 7)
    expect(console.messages.locator(".excerpt")).to_have_text(["anew"] * 7)
    expect(status(console)).to_contain_text("deleted and created again. 7 shown")


def a_tail_counts_what_it_does_not_show(console, broker):
    console.expected_error = "status of 4"
    console.click("Clear")
    broker.publish("orders", [{"partition": number % 12, "body": "burst"} for number in range(900)])
    expect(status(console)).to_contain_text("100 shown and 800 skipped")
    expect(console.messages).to_have_count(100)
    console.photograph("tail-burst")


def a_search_that_ends_with_a_full_page_keeps_it(console, broker):
    broker.publish("notes", [{"body": "needle"}] * 100 + [{"body": "hay"}])
    console.visit("topics/notes/search?text=needle")
    console.click("Next matches")
    expect(status(console)).to_contain_text("Done: 100 in all")
    expect(console.messages).to_have_count(100)


def a_search_finds_ids_and_indented_text_and_survives_back_and_a_reload(console, broker):
    broker.publish("notes", {"id": "payment-77", "body": '{"items":[{"sku":"a b"}],"total":5}'})
    console.fill("Text", "payment-77")
    console.click("Search")
    expect(console.messages).to_have_count(1)
    console.messages.click()
    console.fill("Text", console.messages.locator("pre").inner_text().replace("\n", " ")[2:])
    console.click("Search")
    expect(open_rows(console)).to_have_count(0)
    expect(status(console)).to_contain_text("Done: 1 found")
    console.messages.click()
    console.page.get_by_role("link", name="Show it in its partition").click()
    expect(open_rows(console)).to_contain_text("Link to this message")
    console.page.reload()
    console.click("Show hex")
    expect(open_rows(console).locator("pre")).to_contain_text("000000  7b 22 69 74")
    console.page.go_back()
    expect(status(console)).to_contain_text("Done: 1 found")


def a_link_opens_its_message_or_a_notice_and_never_another(console, broker):
    console.expected_error = "status of 416"
    queue = "/topics/links/subscriptions/mail"
    broker.publish("links", {"body": "first"})
    broker.call("PUT", queue)
    broker.reject_next(queue, "bad")
    wait_for_letters(broker, queue, 1)
    broker.call("POST", f"{queue}/redrive", {})
    redriven = broker.receive(queue)["offset"]
    broker.publish("links", {"body": "later"})
    for query, notice in [
        (f"partition=0&offset={redriven}", f"No message at offset {redriven} of partition 0"),
        ("partition=0&offset=99.", "No message at offset 99"),
        ("partition=3&offset=0", "No such partition"),
        ("partition=0&offset=x", "This link is damaged"),
    ]:
        console.visit(f"topics/links/browse?{query}")
        console.shows(notice)
        expect(console.messages).to_have_count(0)
    console.photograph("link-notice")
    console.visit("topics/links/browse?partition=0&offset=0.")
    expect(open_rows(console)).to_contain_text("first")


def browsing_by_time_covers_all_partitions(console, broker):
    broker.call("PUT", "/topics/times", {"partitions": 3})
    stamps = [f"2020-01-01T10:00:{second:02}Z" for second in range(40)]
    broker.publish("times", [{"partition": n % 3, "body": str(n), "timestamp": at} for n, at in enumerate(stamps)])
    console.visit(f"topics/times/browse?time={stamps[5]}")
    expect(console.messages.locator(".excerpt")).to_have_text([str(n) for n in range(5, 30)])
    console.photograph("by-time")
    console.click("Newer")
    expect(console.messages.locator(".excerpt")).to_have_text([str(n) for n in range(30, 40)])


def dead_letters_are_those_that_wait_now(console, broker):
    queue = "/topics/jobs/subscriptions/mail"
    for topic in ("jobs", "failed"):
        broker.call("PUT", f"/topics/{topic}", {"partitions": 3})
    broker.call("PUT", queue, {"dead_letter_topic": "failed"})
    broker.publish("jobs", [{"key": f"key-{number}", "body": "job"} for number in range(12)])
    reject(broker, queue, 12, "old")
    wait_for_letters(broker, queue, 12)
    console.visit("subscriptions/jobs/mail/dead")
    reasons = console.messages.locator(".aside")
    expect(reasons).to_have_text(["rejected: old"] * 12)
    broker.call("POST", f"{queue}/redrive", {})
    reject(broker, queue, 12, "new")
    expect(reasons).to_have_text(["rejected: new"] * 12)

    broker.call("POST", f"{queue}/redrive", {})
    for _ in range(12):
        broker.call("POST", f"{queue}/ack", {"receipts": [broker.receive(queue)["receipt"]]})
    broker.publish("jobs", {"key": "key-3", "body": "job"})
    broker.reject_next(queue, "the only one")
    expect(reasons).to_have_text(["rejected: the only one"])
    console.shows("Showing 1 of 1.")


def a_purge_empties_the_list_under_an_open_row(console, broker):
    broker.publish("jobs", [{"partition": 0, "body": "waiting"}] * 3)
    console.visit("subscriptions/jobs/mail/next")
    console.messages.first.click()
    broker.call("POST", "/topics/jobs/subscriptions/mail/purge", {})
    console.shows("The queue is empty")


def any_message_is_cancelled_where_it_is_explained(console, broker):
    place = broker.publish("jobs", {"partition": 1, "body": "tomorrow", "delay": "1d"})
    console.visit(f"subscriptions/jobs/mail/explain?partition=1&offset={place['offset']}")
    console.click("Cancel message")
    console.click("Settle it")
    expect(console.page.locator(".verdict")).to_contain_text("settled")


def groups_are_sorted_by_lag_beyond_their_first_page(console, broker):
    for number in range(30):
        broker.call("PUT", f"/topics/notes/partitions/0/offsets/group-{number:02}", {"committed": 100 - number})
    console.visit("groups")
    console.click("Lag")
    expect(console.page.locator("tbody tr").first).to_contain_text("group-29")


def a_deletion_names_what_goes_with_it(console, broker):
    broker.call("PUT", "/topics/jobs/partitions/0/offsets/audit", {"committed": 0})
    console.visit("topics/jobs")
    console.click("Delete")
    expect(console.dialog.locator("dd")).to_contain_text(["mail", "audit"])
    console.photograph("deletion")
    console.click("Cancel")


def a_stale_page_says_so(console, broker):
    console.expected_error = "status of 502"
    console.visit("subscriptions/jobs/mail")
    expect(console.stat("Ready")).to_have_text("0")
    console.stat("Ready").select_text()
    broker.publish("jobs", {"body": "one more"})
    console.shows("The text that you have selected is out of date.")
    console.photograph("selected")
    console.page.evaluate("getSelection().empty()")
    expect(console.stat("Ready")).to_have_text("1")
    expect(console.page.locator(".held")).to_be_hidden()

    console.page.route("**/v1/**", lambda it: it.fulfill(status=502, content_type="text/html", body="Bad Gateway"))
    console.shows("The broker does not answer.")
    console.page.unroute("**/v1/**")
    expect(console.page.locator(".outage")).to_be_hidden()


def a_revoked_token_is_signed_out_of_a_page_that_was_refused(console, broker):
    console.expected_error = "status of 40"
    secret = broker.call("POST", "/tokens", {"name": "narrow", "grants": [{"right": "consume", "topics": "notes"}]})
    console.page.add_init_script(f"sessionStorage.setItem('tidelog.token', {json.dumps(secret['secret'])})")
    console.visit("topics/jobs")
    console.page.reload()
    console.shows("permission_denied")
    broker.call("DELETE", "/tokens/narrow")
    expect(console.page.get_by_role("button", name="Sign in")).to_be_visible()


STEPS = [
    opens_the_console,
    a_tail_follows_a_topic_that_grows_or_is_created_again,
    a_tail_counts_what_it_does_not_show,
    a_search_that_ends_with_a_full_page_keeps_it,
    a_search_finds_ids_and_indented_text_and_survives_back_and_a_reload,
    a_link_opens_its_message_or_a_notice_and_never_another,
    browsing_by_time_covers_all_partitions,
    dead_letters_are_those_that_wait_now,
    a_purge_empties_the_list_under_an_open_row,
    any_message_is_cancelled_where_it_is_explained,
    groups_are_sorted_by_lag_beyond_their_first_page,
    a_deletion_names_what_goes_with_it,
    a_stale_page_says_so,
    a_revoked_token_is_signed_out_of_a_page_that_was_refused,
]

if __name__ == "__main__":
    main(STEPS)
