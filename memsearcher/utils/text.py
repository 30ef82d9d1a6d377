"""Text that any tokenizer or file can take."""


def encodable(text: str) -> str:
    """Text that was cut inside an emoji keeps half a surrogate pair, which JSON can carry and UTF-8 cannot."""
    return text.encode(errors="replace").decode()
