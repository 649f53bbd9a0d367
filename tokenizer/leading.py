"""Remembers which characters come from the very start of the input.

Metaspace's "first" scheme marks a piece only if it begins there, whatever earlier stages have removed or added. That
is all that a runner needs of the reference's offset tracking, and only such pipelines pay for it.
"""

from collections.abc import Callable


class Leading(str):
    """Text whose first `lead` characters stem from the input's first character."""

    lead: int


def with_lead(text: str, lead: int) -> str:
    if lead <= 0:
        return text
    marked = Leading(text)
    marked.lead = lead
    return marked


def lead_of(text: str) -> int:
    return text.lead if isinstance(text, Leading) else 0


def cut(text: str, start: int, end: int) -> str:
    if isinstance(text, Leading):
        return with_lead(text[start:end], min(text.lead, end) - start)
    return text[start:end]


def keeping_lead(rewrite: Callable[[str], str]) -> Callable[[str], str]:
    """Wrap a function that rewrites characters one by one, or only adds in front."""

    def wrapped(text: str) -> str:
        if isinstance(text, Leading):
            return with_lead(rewrite(text[:]), len(rewrite(text[: text.lead])))
        return rewrite(text)

    return wrapped
