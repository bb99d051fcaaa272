"""Makes other people's text safe to show in a log or a terminal."""


def printable(text: str) -> str:
    """`text` with newlines, escape codes and other control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
