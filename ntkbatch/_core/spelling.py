"""Errors that lead from a misspelt name to the right one."""

import difflib
from collections.abc import Collection, Iterable


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence or two, to follow the one that refuses `name`."""
    by_lower = {option.lower(): option for option in known}
    if not by_lower:
        return "It takes none."
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    guess = f"Did you mean {by_lower[close[0]]!r}? " if close else ""
    return f"{guess}The choices are {', '.join(by_lower.values())}."


def check_keywords(who: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"{who} has no keyword {name!r}. {suggestion(name, known)}")


def check_near_misses(who: str, given: Iterable[str], known: Collection[str]) -> None:
    """For a function that passes on other keywords, to one that could not suggest its own."""
    check_keywords(who, [k for k in given if difflib.get_close_matches(k, known, 1, 0.85)], known)
