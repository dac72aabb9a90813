"""Changes one object for a while, and not its class."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """A method is the class's again afterwards, so the object can still be copied and pickled."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
