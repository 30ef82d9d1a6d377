"""Text that any tokenizer, file or terminal can take."""

_HARMLESS = "\n\u00a0\u2002\u2003\u2009\u202f\u3000\u200c\u200d"  # Spaces and joiners of ordinary text.


def encodable(text: str) -> str:
    """Text that was cut inside an emoji keeps half a surrogate pair, which JSON can carry and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """A name or a message may quote a file or a server. Its control characters must not reach the terminal."""
    return "".join(sign if sign.isprintable() or sign in _HARMLESS else repr(sign)[1:-1] for sign in text)
