"""How both sides put things into words."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def one_line(text: str) -> str:
    """Anybody's text, made safe for a terminal or a log."""
    return "".join(character if character.isprintable() else " " for character in text)
