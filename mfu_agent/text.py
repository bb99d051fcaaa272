"""Makes untrusted text safe to show in a log or a terminal."""


def printable(text: str) -> str:
    """Escapes newlines, terminal codes and other control characters."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
