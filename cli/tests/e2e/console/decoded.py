"""Messages are shown and found decoded. It needs what `schemas/serializers.py` has published, and its registry."""

from driver import main, opens_the_console
from playwright.sync_api import expect


def shows_messages_decoded_and_their_bytes_on_request(console, broker):
    console.visit("topics/orders/browse?partition=0&offset=0")
    order = console.messages.filter(has_text="order-7")
    expect(order.locator("pre")).to_contain_text('"number": 9007199254740993')
    expect(order).to_contain_text("Avro, schema 3")
    console.assert_no_markup_from_messages()
    console.photograph("decoded")
    console.click("Show hex", order)
    expect(order.locator("pre")).to_contain_text("000000  00 00 00 00 03")


def says_why_one_is_not_decoded(console, broker):
    expect(console.messages.filter(has_text="not decoded")).to_have_count(2)
    console.visit("topics/orders/browse?partition=0&offset=7")
    console.shows("Shown as it is: schema 999 cannot be used")
    console.photograph("not-decoded")


def finds_what_only_the_decoded_form_holds(console, broker):
    console.visit("topics/orders/search?text=paid_at")
    expect(console.messages.locator(".excerpt")).to_contain_text(['"name":"cup"'] * 2)


def shows_a_queues_messages_and_letters_decoded(console, broker):
    broker.call("PUT", "/topics/orders/subscriptions/mail")
    broker.reject_next("/topics/orders/subscriptions/mail", "no")
    console.visit("subscriptions/orders/mail/next")
    expect(console.messages.first).to_contain_text('"name":"cup"')
    console.visit("subscriptions/orders/mail/dead")
    expect(console.messages).to_contain_text('"total":"-12.30"')


STEPS = [
    opens_the_console,
    shows_messages_decoded_and_their_bytes_on_request,
    says_why_one_is_not_decoded,
    finds_what_only_the_decoded_form_holds,
    shows_a_queues_messages_and_letters_decoded,
]

if __name__ == "__main__":
    main(STEPS)
