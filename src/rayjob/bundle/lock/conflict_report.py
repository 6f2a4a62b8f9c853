"""Reads the explanation that uv prints when it finds no resolution. uv has no structured form."""

import re

from rayjob.config.project import canonicalize_name

_NAME = r"[A-Za-z0-9][\w.-]*"
_UNAVAILABLE_PACKAGE = re.compile(
    rf"\bno versions? of ({_NAME})|\bonly (?:the following versions of )?({_NAME})"
    rf"|({_NAME})(?:\[[^\]]*\])? was not found in"
)
_MARKER = re.compile(r"\{[^{}]*\}")
# A premise follows "Because" or "and", and a conclusion follows "we can conclude that".
_SENTENCE_PREMISES = re.compile(r"\b[Bb]ecause (.*?), we can conclude")
_DEPENDENCY = re.compile(
    r"(?:all versions of )?(?P<dependent>\S+) depends? on (?:one of: )?(?P<requirements>.+)"
)


def is_conflict(output: str) -> bool:
    """Return whether uv failed because no versions satisfy the requirements."""
    return "No solution found" in output


def find_unavailable_packages(output: str) -> set[str]:
    """Return the packages of which uv says that the indexes lack some or all versions."""
    matches = _UNAVAILABLE_PACKAGE.findall(_normalize_text(output))
    return {canonicalize_name("".join(groups)) for groups in matches}


def find_mentioned_names(output: str) -> set[str]:
    """Return the words of uv's premises, which include the name of each package in the conflict."""
    premises = _SENTENCE_PREMISES.findall(_normalize_text(output))
    return set(re.findall(_NAME, " ".join(premises)))


def has_conditional_bound(output: str) -> bool:
    """Return whether the conflict involves a requirement with a marker, other than an exact one.

    Such a conflict may exist only on some of the Pythons or platforms that were resolved.
    """
    return re.search(r"\}(?!==)", output) is not None


def list_dependencies(output: str) -> list[tuple[str, str]]:
    """Return each dependent and its requirement that the conflict follows from, in uv's order.

    The project's own requirements are omitted.
    """
    dependencies = []
    for premises in _SENTENCE_PREMISES.findall(_normalize_text(output)):
        for match in filter(None, map(_DEPENDENCY.fullmatch, premises.split(" and "))):
            # uv may print a requirement such as `click!=8.3.*` as a list of ranges.
            requirement = " or ".join(match["requirements"].split())
            dependencies.append((match["dependent"], requirement))
    return list(dict.fromkeys(dependencies))


def _normalize_text(output: str) -> str:
    """Return `output` on one line, without markers and hints."""
    derivation = output.partition("hint:")[0]
    return _MARKER.sub("", " ".join(derivation.replace("│", " ").split()))
