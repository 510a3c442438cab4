"""Two of three bookies are dead. The group `billing` has unread messages in `orders`, whose owner has restarted."""

import re

from driver import main, opens_the_console
from playwright.sync_api import expect


def says_that_publishing_has_stopped(console, broker):
    console.expected_error = "status of 503"
    expect(console.page.locator(".page-header")).to_contain_text("publishing has stopped")
    console.shows("1 cannot be published to")


def does_not_take_the_space_of_dead_bookies_for_free(console, broker):
    console.expected_error = "status of 503"
    dead = console.page.locator(".nodes li").filter(has_text=re.compile("Bookie.*(down|lost)"))
    expect(dead.locator("p")).to_contain_text(["space unknown"] * 2)
    console.shows("free on the 1 of 3 up")
    console.photograph("outage")


def does_not_take_an_unknown_lag_for_none(console, broker):
    console.expected_error = "status of 503"
    console.visit("groups/billing")
    expect(console.stat("Behind")).to_have_text("–")
    console.shows("not known at the moment")
    console.photograph("outage-group")


STEPS = [
    opens_the_console,
    says_that_publishing_has_stopped,
    does_not_take_the_space_of_dead_bookies_for_free,
    does_not_take_an_unknown_lag_for_none,
]

if __name__ == "__main__":
    main(STEPS)
