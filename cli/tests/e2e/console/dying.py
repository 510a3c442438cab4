"""A secured cluster loses a broker, and then the one that serves the page. The test kills each when it is asked to.

The topic `orders` has partitions at all three brokers, and a worker of `mail` at the doomed one holds a message.
"""

from driver import main, opens_the_console
from playwright.sync_api import expect

TRY_AGAIN = "status of 503"


def shows_a_worker_of_another_broker(console, broker):
    console.visit("subscriptions/orders/mail/workers")
    worker = console.page.get_by_role("row").filter(has_text="tidelog work, process")
    expect(worker).to_contain_text("0 / 0")
    expect(worker).not_to_contain_text(broker.origin.removeprefix("https://"))
    console.photograph("workers")


def a_tail_misses_nothing_while_an_owner_dies(console, broker):
    console.expected_error = TRY_AGAIN
    console.visit("topics/orders/tail")
    console.shows("Waiting for messages")
    print("kill another broker", flush=True)
    assert input() == "killed"
    waiting = [{"partition": number % 6, "body": "after", "id": str(number)} for number in range(60)]
    while waiting:
        waiting = [it for it, place in zip(waiting, broker.publish("orders", waiting), strict=True) if "error" in place]
    expect(console.messages).to_have_count(60)


def the_cluster_and_the_workers_show_the_loss(console, broker):
    console.expected_error = TRY_AGAIN
    console.visit("subscriptions/orders/mail/workers")
    console.shows("No workers")
    console.visit("")
    expect(console.page.locator(".nodes li").filter(has_text="Broker").filter(has_text="down")).to_have_count(1)
    console.photograph("broker-down")


def says_so_when_its_own_broker_dies(console, broker):
    console.expected_error = "net::ERR_"
    print("kill this broker", flush=True)
    console.shows("The broker does not answer.")
    console.photograph("own-broker-down")


STEPS = [
    opens_the_console,
    shows_a_worker_of_another_broker,
    a_tail_misses_nothing_while_an_owner_dies,
    the_cluster_and_the_workers_show_the_loss,
    says_so_when_its_own_broker_dies,
]

if __name__ == "__main__":
    main(STEPS)
