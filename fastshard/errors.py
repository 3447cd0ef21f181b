"""The exceptions that fastshard raises, and what their messages must leave out."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Mapping
from typing import Any, NamedTuple

_WHOLE_URL = re.compile(r"\w[\w+.-]*://(?:[^?\n]*\?\w[^\n]*|\S*)")  # a typed URL may hold spaces
_URL = re.compile(r"""(?<![\w+.-])\w[\w+.-]*://[^\s'"]*""")
_HOST_AND_PORT = re.compile(r"(?:localhost|\[[^]]*\]|[\w-]+\.[\w.-]+)(?::\d*)?$")
_COMMAND = re.compile(r"(?<![\w/.-])pipe:")
_SECRET_NAME = r"(?i:[\w-]*(?:pass|pwd|token|secret|key|auth|credential|bearer|cookie|signature|sas\b)[\w-]*)"
_SHELL_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"|;&\\])+"""
_HEADER = rf"""(?<=['"])({_SECRET_NAME}: *)[^'"]+"""
# In a command, what follows one of these is a secret.
_BEFORE_SECRET = (
    r"(?<![\w-])-[A-Za-z]*?[HuUE] *(?=['\"]|[^\s/]*:(?!//))",  # curl's header, user:password and certificate:password
    r"\bcurl\b[^|;]*? -[A-Za-z]*b +|\bsshpass +-p *",
    r"(?<![\w-])--(?:[\w-]*(?:user|header|connection-string)|cert)[= ] *",
    rf"(?<![\w-])(?=--){_SECRET_NAME} +(?!-|['\"]?\w+://)",
    rf"(?<![\w-])(?:[A-Z][A-Z0-9_]*|{_SECRET_NAME})=",
)


def redacted(url: object) -> str:
    """A URL, a `pipe:` command or a text that quotes them, without passwords, query strings and tokens.

    >>> redacted("pipe:curl -u me:secret 'https://example.org/a.tar?signature=abc'")
    "pipe:curl -u ... 'https://example.org/a.tar?...'"
    """
    text = str(url)
    if ":" not in text:
        return text
    if command := _COMMAND.search(text):
        text = text[: command.end()] + _redacted_command(text[command.end() :])
    text = (_WHOLE_URL if _WHOLE_URL.fullmatch(text) else _URL).sub(_redacted_url, text)
    return re.sub(r"""(?i)(authorization: *)[^'"]*""", r"\1...", text)


def without_secrets(message: str, url: object) -> str:
    """Another library's `message` about `url`, which may quote the query string without the rest."""
    whole = str(url)
    if (shown := redacted(whole)) != whole:
        message = message.replace(whole, shown)
        if query := whole.partition("?")[2]:
            message = message.replace(f"?{query}", "?...")
    return redacted(message)


def _redacted_url(match: re.Match[str]) -> str:
    scheme, _, rest = match[0].partition("://")
    if scheme == "file":
        return match[0]
    address, mark, query = rest.partition("?")
    authority = address.partition("/")[0]
    # A password that was not escaped may hold any of / @ ?, so a colon that is not a port's hides all up to the last @.
    if ":" in authority and not _HOST_AND_PORT.match(authority):
        if "@" in query and ("@" not in address or "/" not in address.rpartition("@")[2]):
            return f"{scheme}://..."
        address = address.rpartition("@")[2]
    else:
        address = address[authority.rfind("@") + 1 :]
    return f"{scheme}://{address}{mark and '?...'}"


def _redacted_command(command: str) -> str:
    command = re.sub(_HEADER, r"\1...", _URL.sub(_redacted_url, command))
    for before in _BEFORE_SECRET:
        command = re.sub(rf"({before})(?!\.\.\.){_SHELL_WORD}", r"\1...", command)
    # curl and others take addresses without a scheme.
    command = re.sub(r"""(?<=[\s'"])[\w.-]+:(?!//)[^\s'"]*@""", "", command)
    return re.sub(r"""\?[\w-]+=[^\s'"]*""", "?...", command)


class Remedy(NamedTuple):
    """One way out of an error. `{}` in `advice` stands for `option`, an argument as Python spells it."""

    advice: str
    option: str | None = None


def skipping(what: str) -> Remedy:
    return Remedy("pass {} " + what, "handler=fastshard.warn_and_continue")


class DataError(ValueError):
    """An error whose `remedies` are data, so that the command line can offer its own options."""

    remedies: tuple[Remedy, ...] = ()

    def _problem(self) -> str:
        raise NotImplementedError

    def describe(self, spellings: Mapping[str, str] | None = None) -> str:
        """The message. Given `spellings` of the options, it leaves out the remedies whose option has none."""
        offered = ", or ".join(
            advice.format(option if spellings is None else spellings.get(option or ""))
            for advice, option in self.remedies
            if option is None or spellings is None or option in spellings
        )
        return self._problem() + (offered and f" {offered[0].upper()}{offered[1:]}.")

    def __str__(self) -> str:
        return self.describe()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class ShardError(DataError, tarfile.ReadError):
    """A shard is damaged or cannot be read. It is also a `ValueError` and a `tarfile.ReadError`.

    Args:
        url: The shard. Only this attribute holds the URL whole, with any secret in it.
        offset: The byte at which the trouble is, if known. It and the rest are attributes too.
        cause: What is wrong.
        *remedies: What the user can do about it.
    """

    def __init__(self, url: str, offset: int | None = None, cause: str = "", *remedies: Remedy) -> None:
        if offset is None:  # torch's loader raises a worker's error again from its text alone
            url, cause = "", url
        cause = without_secrets(cause, url)
        super().__init__(redacted(url), offset, cause)
        self.url = url
        self.offset = offset
        self.cause = cause
        self.remedies = remedies

    def _problem(self) -> str:
        return self.cause if self.offset is None else f"{redacted(self.url)}, at byte {self.offset:,}: {self.cause}"


class DecodingError(DataError):
    """A field cannot be decoded. `__cause__` is the codec's own error.

    Args:
        url: The shard. This and the next three are also attributes.
        key: The sample's key.
        k: The field's name.
        sample: The sample.
        cause: What is wrong, for the message.
    """

    def __init__(
        self, url: str | None = None, key: str | None = None, k: str | None = None, sample: Any = None, cause: str = ""
    ) -> None:
        super().__init__(url and redacted(url), key, k)
        self.url = url
        self.key = key
        self.k = k
        self.sample = sample
        self.cause = cause
        if k is not None or cause:
            self.remedies = Remedy("repair the sample"), skipping("to decode() to skip it")

    def _problem(self) -> str:
        if not self.remedies:  # torch's loader raises a worker's error again from its text alone
            return str(self.url)
        return f"cannot decode field {self.k!r} of sample {self.key!r} in {redacted(self.url)}: {self.cause}."


class WorkerError(RuntimeError):
    """A worker process died or did not answer in time."""


class IndexWarning(RuntimeWarning):
    """A sidecar index is stale, damaged or unreadable, and its shard is read without it."""


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python has, and shows in tracebacks, from 3.11."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def stray_stop() -> RuntimeError:
    return RuntimeError("the dataset or its collate_fn raised StopIteration, which would end the epoch silently")


def nothing_gets_through(cause: Exception | None = None) -> RuntimeError:
    reason = "" if cause is None else f" The last error was {type(cause).__name__}: {cause}"
    return RuntimeError(f"every sample was skipped or filtered out, so this endless dataset yields nothing.{reason}")
