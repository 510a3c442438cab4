"""What is deleted is listed, restored and erased. It needs a fresh `tidelog dev`."""

from driver import main, opens_the_console
from playwright.sync_api import expect


def deleted_rows(console):
    return console.page.get_by_role("region", name="Deleted").locator("tbody tr")


def restores_a_topic_whose_name_has_been_taken(console, broker):
    broker.call("PUT", "/topics/orders")
    broker.call("PUT", "/topics/orders/subscriptions/mail")
    broker.publish("orders", {"body": "precious"})
    broker.call("DELETE", "/topics/orders")
    broker.call("PUT", "/topics/orders")
    console.visit("topics")
    expect(deleted_rows(console)).to_have_count(1)
    console.photograph("deleted")
    console.expected_error = "status of 409"
    console.click("Restore")
    console.click("Restore topic")
    console.shows("restore the deleted one under another name")
    console.fill("Name", "old-orders")
    console.click("Restore topic")
    console.has_title("old-orders")
    assert broker.get("/topics/old-orders/subscriptions/mail")["ready"] == 1


def erases_a_subscription_once_its_name_is_typed(console, broker):
    broker.call("DELETE", "/topics/old-orders/subscriptions/mail")
    console.visit("topics")
    expect(deleted_rows(console)).to_contain_text(["mail of old-orders"])
    console.click("Erase")
    console.page.get_by_role("dialog").get_by_role("textbox").fill("mail")
    console.click("Erase subscription")
    expect(console.page.get_by_role("region", name="Deleted")).to_be_hidden()
    assert broker.get("/deleted")["deleted"] == []


STEPS = [opens_the_console, restores_a_topic_whose_name_has_been_taken, erases_a_subscription_once_its_name_is_typed]

if __name__ == "__main__":
    main(STEPS)
