"""Plain words for messages. It imports nothing, so that `record` can speak before its script has
imported NumPy."""


def plain(text: str) -> str:
    """One line of the user's text, with control characters spelled out so that they do nothing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def count(amount: int, noun: str, plural: str = "") -> str:
    """`1 step`, `1,200 steps`."""
    return f"{amount:,} {noun if amount == 1 else plural or noun + 's'}"
