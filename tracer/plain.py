"""Keeps the user's text from acting on a terminal. It imports nothing, so that `record` can speak
before its script has imported NumPy."""


def plain(text: str) -> str:
    """One line of the user's text, with control characters spelled out so that they do nothing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
