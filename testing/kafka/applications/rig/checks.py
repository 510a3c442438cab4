"""How a check fails."""


class Failure(Exception):
    """An application has not done what it should."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Failure(f"{what}: expected {wanted!r}, found {found!r}")
