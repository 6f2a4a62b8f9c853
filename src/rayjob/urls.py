"""Finds the URLs in a text, and separates each one from its credentials.

A URL is edited as text, so that everything but its credentials is preserved byte for byte.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from urllib.parse import unquote, urlsplit

TOKEN_PLACEHOLDER = "TOKEN"
VARIABLE_REFERENCE = re.compile(r"\$\{(\w+)\}")

# A URL extends to whitespace, a closing quote or the next URL. A password may contain a quote.
_URL_AFTER_SCHEME = re.compile(
    r"""://(?:(?![a-z+]{0,20}://)(?:\\\S|[^\s"'\\]|["'](?![,:\]})\s]|$)))*"""
)
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]*\Z")
_MAX_SCHEME_LENGTH = 40
_END_OF_URL = re.compile(r"""\\?["']|[`<>]""")
_TRAILING_PUNCTUATION = "),.:;]"
# These URLs have no `@` in their paths, unlike the revision in `https://host:8080/repo@v1`.
_DATABASE_SCHEME = re.compile(r"postgres|mysql|mariadb|mssql|oracle|redis|mongodb|amqp|clickhouse")
# A shell variable or a format field. Unlike `$NAME`, `$ecret` is more likely a password.
_SUBSTITUTION = re.compile(r"\$?\{\w+\}|\$[A-Z_][A-Z0-9_]*")

_PARAMETER = re.compile(r"([?&;])([^?&;=#]*)(?:=([^&;#]*))?")
_CREDENTIAL_PARAMETER = re.compile(
    r"(?i)(pass(word|wd|phrase)|secret|token|signature|credentials?"
    r"|(api|access|account|secret|private|subscription)[_-]?key(_?id)?"
    r"|(^|[_.-])(sig|pwd|pass|jwt))$"
)
_CURSOR_PARAMETER = re.compile(r"(?i)(page|pagination|next|continuation|max)[_-]?token$")
# These are credentials only if the value has the form of a token.
_AMBIGUOUS_PARAMETERS = ("key", "code", "auth", "authorization")
_GIT_PARAMETERS = ("rev", "tag", "branch", "subdirectory")

_MIN_TOKEN_LENGTH = 16
_TOKEN_CHARACTERS = re.compile(r"[A-Za-z0-9_=~%.+-]+")
_FILE_NAME = re.compile(r".*\.(html?|whl|zip|gz|git)")
_UUID_OR_LONG_WORD = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[a-z0-9]{20}")

# Each letter, and those that commonly follow it in English words and in package names.
_FOLLOWING_LETTERS = (
    "abcdfgiklmnprstuvy baeilorsu cacehikloprstu dabdeijklorsu eabcdefglmnoprstvwx faefiloru "
    "gaehilnorsu haeiot iabcdefglmnoprstvxz ja kaeis ladeilopstuy mabceilmopsu nacdefgiklnostuvy "
    "oabcdfgiklmnoprstuvw paehiloprstuy qu racdefgiklmnoprstuvy sacdehiklmopstuy "
    "tacehilmoprstuy uabcdegilmnprstx vaei waeios xpt ynpst ze"
)
_COMMON_PAIRS = {row[0] + letter for row in _FOLLOWING_LETTERS.split() for letter in row[1:]}
_MIN_UNCOMMON_PAIRS = 4
_MIN_UNCOMMON_RATIO = 0.3


@dataclass(frozen=True)
class Url:
    """The parts of a URL that follow its scheme. Their concatenation is the original text."""

    scheme: str
    userinfo: str
    """Empty, or with the trailing `@`."""
    host: str
    """With the port, if there is one."""
    path: str
    parameters: str
    """The query and the fragment, with the leading separator."""

    @classmethod
    def parse(cls, scheme: str, text: str) -> "Url":
        """Parse the URL at the start of `text`, which follows `://`."""
        userinfo = text[: _find_host_offset(scheme.lower(), text)]
        remainder = _END_OF_URL.split(text[len(userinfo) :])[0].rstrip(_TRAILING_PUNCTUATION)
        # JDBC separates its parameters with `;`.
        location = re.split(r"[?;#]", remainder)[0]
        host, slash, path = location.partition("/")
        return cls(scheme.lower(), userinfo, host, slash + path, remainder[len(location) :])

    def format_after_scheme(self) -> str:
        return self.userinfo + self.host + self.path + self.parameters

    @property
    def username(self) -> str:
        return self.userinfo.removesuffix("@").partition(":")[0]

    @property
    def password(self) -> str:
        return self.userinfo.removesuffix("@").partition(":")[2]

    @property
    def has_login(self) -> bool:
        """Whether the userinfo is a credential.

        `git@` in an SSH URL names an account; over HTTP a lone user name is often a token.
        """
        if _SUBSTITUTION.fullmatch(self.password or self.username):
            return False
        is_http = self.scheme.endswith(("http", "https"))
        return ":" in self.userinfo or (is_http and bool(self.userinfo))

    def find_path_tokens(self) -> list[str]:
        """Return the tokens in the path, given that this is the URL of an index."""
        segments = self.path.split("/")
        if "simple" in segments:
            segments = segments[: segments.index("simple")]
        # Azure Artifacts identifies projects and feeds by UUID, and takes no token in the path.
        if not self.scheme.startswith("http") or "_packaging" in segments:
            return []
        return list(filter(looks_like_token, segments))

    def find_ambiguous_login(self) -> str | None:
        """Return the text up to the last `@`, if that is either a login or a part of the path.

        For example, `u:1234/a@h` has either the password `1234/a`, or the port 1234.
        """
        if "@" not in self.path + self.parameters or ":" not in self.userinfo + self.host:
            return None
        login = self.format_after_scheme().rpartition("@")[0]
        is_scope_or_revision = login.endswith(("/", ".git")) or self.scheme.startswith("git")
        return None if is_scope_or_revision or _SUBSTITUTION.search(login) else f"{login}@"

    def find_secret_parameters(self, is_package: bool = False) -> dict[str, str]:
        """Return the parameters that are credentials. In a package's URL, any token is one."""
        secrets = {}
        for _separator, name, value in _PARAMETER.findall(self.parameters):
            if not value or _SUBSTITUTION.fullmatch(value) or _CURSOR_PARAMETER.search(name):
                continue
            may_be_token = name.lower() in _AMBIGUOUS_PARAMETERS
            may_be_token |= is_package and name not in _GIT_PARAMETERS
            if _CREDENTIAL_PARAMETER.search(unquote(name)) or (
                may_be_token and looks_like_token(value)
            ):
                secrets[name] = value
        return secrets

    def remove_login(self) -> "Url":
        return replace(self, userinfo="") if self.has_login else self

    def remove_credentials(self, tokens: Collection[str] | None, is_package: bool) -> "Url":
        """Remove the login and the secret parameters, and the known `tokens`.

        Each of `tokens` is a path token or an ambiguous login. Pass None for a message, whose
        indexes are unknown: then any URL with a `simple` segment counts as that of an index.
        """
        if tokens is None:
            tokens = self.find_path_tokens() if "simple" in self.path.split("/") else ()
        if self.find_ambiguous_login() in tokens:
            url = Url.parse(self.scheme, self.format_after_scheme().rpartition("@")[2])
            return url.remove_credentials(tokens, is_package)
        segments = [TOKEN_PLACEHOLDER if each in tokens else each for each in self.path.split("/")]
        names = self.find_secret_parameters(is_package)
        parameters = _PARAMETER.sub(
            lambda match: "" if match[2] in names else match[0], self.parameters
        )
        if self.parameters.startswith("?") and parameters.startswith("&"):
            parameters = f"?{parameters[1:]}"
        return replace(self.remove_login(), path="/".join(segments), parameters=parameters)


@dataclass(frozen=True)
class TextEdit:
    """The replacement of `text[start:end]`."""

    start: int
    end: int
    replacement: str


def iter_urls(text: str) -> Iterator[tuple[int, Url]]:
    """Yield each URL in `text`, with the offset of what follows its `://`."""
    for match in _URL_AFTER_SCHEME.finditer(text):
        scheme = _SCHEME.search(text, max(0, match.start() - _MAX_SCHEME_LENGTH), match.start())
        offset = match.start() + len("://")
        yield offset, Url.parse(scheme[0] if scheme else "", text[offset : match.end()])


def find_redactions(
    text: str, tokens: Collection[str] | None = (), is_package: bool = False
) -> list[TextEdit]:
    """Return the edits that apply `Url.remove_credentials` to every URL in `text`."""
    hints = ("@", "?", ";", *(["/simple"] if tokens is None else tokens))
    edits = []
    line_offset = 0
    for line in text.split("\n"):
        # Most lines of a lock are plain file URLs, which are slow to parse.
        if "://" in line and any(map(line.__contains__, hints)):
            for offset, url in iter_urls(line):
                redacted = url.remove_credentials(tokens, is_package)
                if redacted != url:
                    edits.append(_create_edit(line_offset + offset, url, redacted))
        line_offset += len(line) + 1
    return edits


def apply_edits(text: str, edits: Collection[TextEdit]) -> str:
    """Apply `edits`, which are in ascending order and do not overlap."""
    parts = []
    offset = 0
    for edit in edits:
        parts += [text[offset : edit.start], edit.replacement]
        offset = edit.end
    return "".join(parts) + text[offset:]


def remove_logins(text: str) -> str:
    """Remove only the userinfo from the URLs in `text`, so that they locate the same resources."""
    edits = [_create_edit(offset, url, url.remove_login()) for offset, url in iter_urls(text)]
    return apply_edits(text, edits)


def looks_like_token(text: str) -> bool:
    """Return whether `text` is long, and is not a sequence of separate words and versions."""
    if len(text) < _MIN_TOKEN_LENGTH or not _TOKEN_CHARACTERS.fullmatch(text):
        return False
    if _FILE_NAME.fullmatch(text):
        return False
    return _UUID_OR_LONG_WORD.search(text) is not None or looks_random(unquote(text))


def looks_random(text: str) -> bool:
    """Return whether many of the pairs of adjacent characters in `text` are uncommon in words."""
    # Digits at the end of a word are a version or a date.
    words = [word.rstrip("0123456789") for word in re.findall(r"[A-Za-z0-9]+", text)]
    pairs = [word[index : index + 2] for word in words for index in range(len(word) - 1)]
    pairs = [pair for pair in pairs if not pair.isdigit()]
    uncommon_count = sum(
        pair.lower() not in _COMMON_PAIRS or (pair[0].islower() and pair[1].isupper())
        for pair in pairs
    )
    return uncommon_count >= max(_MIN_UNCOMMON_PAIRS, _MIN_UNCOMMON_RATIO * len(pairs))


def _create_edit(offset: int, old: Url, new: Url) -> TextEdit:
    return TextEdit(offset, offset + len(old.format_after_scheme()), new.format_after_scheme())


def _find_host_offset(scheme: str, text: str) -> int:
    """Return the offset of the host in `text`, which follows `://`.

    By RFC 3986 the authority ends at the first `/`, `?` or `#`, but many clients accept these in a
    password. Such a password leaves an authority that has no valid host and port.
    """
    if "@" not in text:
        return 0
    authority = re.split(r"[/?#]", text)[0]
    if ":" not in authority and re.search(r"[\"']", authority):
        return 0  # A quote ends the URL, and the `@` belongs to the text after it.
    if ":" in authority and _DATABASE_SCHEME.match(scheme):
        location = re.split(r"\?\w+=", text)[0]
        if "@" in location:
            return location.rindex("@") + 1
    userinfo, separator, host = authority.rpartition("@")
    if separator or ":" not in host or _is_valid_host(host):
        return len(userinfo + separator)
    first_separator = text.index("@")
    return first_separator + re.split(r"[/?#]", text[first_separator:])[0].rindex("@") + 1


def _is_valid_host(text: str) -> bool:
    """Return whether `text` is a host with a port, or a list or template of those."""
    host = _SUBSTITUTION.sub("1", re.split(r"[,;\"'`)]", text)[0])
    try:
        parts = urlsplit(f"//{host}")
        return bool(parts.hostname) and (parts.port is not None or host.endswith("]"))
    except ValueError:
        return False
