"""Keeps tokens, keys and passwords out of messages and files."""

import re
from typing import Any

MASK = "<secret>"

_BEFORE_THE_HOST = re.compile(r"(?<=://)([^\s/:]*:\S*|[^\s/]*)@")
_QUERY_NAME = r"[\w-]*(?:password|passwd|pwd|token|secret|signature|credential|api_?key)|key|sig"
_IN_THE_QUERY = re.compile(rf"(?i)([?&;](?:{_QUERY_NAME})=)[^&;\s]*?(?=[&;\s]|['\"]?$)")
# Each finds a secret in any text, as its group.
_EVIDENT = [
    re.compile(each)
    for each in (
        r"://([^\s/:]*:(?!\d+/)\S*)@(?!sha256:)",
        r"https?://([\w-]{20,})@",
        r"\b\w+:([^\s:@]+)@tcp\(",
        rf"(?i)[?&;](?:{_QUERY_NAME})=([^&;\s'\"]+)",
        r"(?i)\b(?:password|pwd|AccountKey|SharedAccessKey)=([^\s&;'\"]+)",
        r"Bearer ([\w.~+/=-]{8,})",
        r"hooks\.slack\.com/services/([\w/]+)",
        # As their issuers write them: Hugging Face, GitHub, GitLab, Slack, Google, OpenAI and AWS.
        r"\b(hf_[A-Za-z0-9]{30,}|(?:gh[pousr]_|github_pat_|glpat-|xox[abps]-|AIza)[\w-]{20,})",
        r"\b(sk-(?=[\w-]*[A-Za-z0-9]{20})[\w-]+|A[KS]IA[A-Z0-9]{16})",
    )
]
_PASSWORD_NAME = re.compile(r"(password|passwd|passphrase|(^|_)pwd|(db|smtp|user)_pass)s?$")
_SECRET_NAME = re.compile(
    r"(^|_)(secret|credential|authorization|webhook(_url)?"
    r"|(api|access|auth|bearer|bot|github|hf|hub|refresh|session|slack)_?token"
    r"|(api|access|account|auth|encryption|license|private|secret|subscription)_?key)s?$"
)
# Any other token may be one of a vocabulary, and any other key that of a dict.
_LIKE_A_TOKEN = re.compile(r"[\w.~+/=:-]{8,}")
_LIKE_A_KEY = re.compile(r"(?=[A-Za-z0-9]*\d)(?=[A-Za-z0-9]*[A-Za-z])[A-Za-z0-9]{12,}")
_LIKE_A_WORD = re.compile(r".{,5}|[a-z]{,11}")  # It would also be found in innocent messages.

_remembered: set[str] = set()  # The secrets that this process has masked.


def masked(name: str, value: Any, *, is_secret: bool = False) -> Any:
    """Returns a setting's value with MASK in the place of each secret in it.

    Args:
      is_secret: Whether all of its text is secret, whatever its name.
    """
    is_secret = is_secret or is_secret_name(name)
    if isinstance(value, dict):
        return {key: masked(str(key), each, is_secret=is_secret) for key, each in value.items()}
    if type(value) in (list, tuple):
        is_secret |= _last_word(name) == "auth"  # A user and a password.
        return type(value)(masked(name, each, is_secret=is_secret) for each in value)
    is_pin = type(value) is int and _PASSWORD_NAME.search(_last_word(name))
    if not (is_pin or (isinstance(value, str | bytes) and value)):
        return value
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    if is_secret or _suits_its_name(_last_word(name), text):
        _remember(text)
        return MASK
    return _without_evident(value) if isinstance(value, str) else value


def is_secret_name(name: str) -> bool:
    word = _last_word(name)
    return bool(_SECRET_NAME.search(word) or _PASSWORD_NAME.search(word))


def scrubbed(message: str) -> str:
    """Masks what is evidently a secret, and every value that `masked` has taken for one."""
    message = _without_evident(message)
    for secret in sorted(_remembered, key=len, reverse=True):
        message = message.replace(secret, MASK)
    return message


def without_credentials(url: str) -> str:
    """Returns a URL that still works where the credentials come from the environment."""
    return _IN_THE_QUERY.sub(r"\1", _BEFORE_THE_HOST.sub("", url))


def _suits_its_name(word: str, text: str) -> bool:
    if re.search(r"(^|_)token$", word):
        return bool(_LIKE_A_TOKEN.fullmatch(text))
    return word.endswith("key") and bool(_LIKE_A_KEY.search(text)) and " " not in text


def _without_evident(text: str) -> str:
    def replace(match: re.Match[str]) -> str:
        _remember(match[1].rpartition(":")[2])
        before, after = text[match.start() : match.start(1)], text[match.end(1) : match.end()]
        return before + MASK + after

    for pattern in _EVIDENT:
        text = pattern.sub(replace, text)
    return text


def _remember(secret: str) -> None:
    if secret != MASK and not _LIKE_A_WORD.fullmatch(secret):
        _remembered.add(secret)


def _last_word(name: str) -> str:
    """Returns `api_key` for `Client.apiKey`, and for `API-KEY`."""
    word = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.rpartition(".")[2].rpartition("/")[2])
    return word.lower()
