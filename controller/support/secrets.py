"""Keeps tokens, keys and passwords out of messages and files."""

import re
from typing import Any

MASK = "<secret>"

_BEFORE_THE_HOST = re.compile(r"(?<=://)([^\s/:]*:\S*|[^\s/]*)@")
_QUERY_NAME = r"[\w-]*(?:password|passwd|pwd|token|secret|signature|credential|api_?key)|key|sig"
_IN_THE_QUERY = re.compile(rf"(?i)([?&;](?:{_QUERY_NAME})=)[^&;\s]*?(?=[&;\s]|['\"]?$)")
# Each pattern finds a secret in any text, whatever the setting's name. Its group is the secret.
_EVIDENT = [
    re.compile(pattern)
    for pattern in (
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
# Any other "token" may be one of a vocabulary, and any other "key" that of a dict, so under such a
# name the value must look like a secret too.
_LIKE_A_TOKEN = re.compile(r"[\w.~+/=:-]{8,}")
_LIKE_A_KEY = re.compile(r"(?=[A-Za-z0-9]*\d)(?=[A-Za-z0-9]*[A-Za-z])[A-Za-z0-9]{12,}")
# A secret like this is not remembered, since it would also be found in innocent messages.
_LIKE_A_WORD = re.compile(r".{,5}|[a-z]{,11}")

_remembered: set[str] = set()  # The secrets that this process has masked.


def masked(name: str, value: Any, *, is_secret: bool = False) -> Any:
    """Returns a setting's value with MASK in the place of each secret in it.

    Args:
      is_secret: Whether all of its text is secret, whatever its name.
    """
    is_secret = is_secret or is_secret_name(name)
    word = _last_word(name)
    if isinstance(value, dict):
        return {key: masked(str(key), item, is_secret=is_secret) for key, item in value.items()}
    if type(value) in (list, tuple):
        is_secret |= word == "auth"  # It holds a user and a password.
        return type(value)(masked(name, item, is_secret=is_secret) for item in value)
    is_pin = type(value) is int and _PASSWORD_NAME.search(word)
    is_text = isinstance(value, str | bytes) and len(value) > 0
    if not (is_pin or is_text):
        return value
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    if is_secret or _looks_like_token_or_key(word, text):
        _remember(text)
        return MASK
    return _without_evident(value) if isinstance(value, str) else value


def is_secret_name(name: str) -> bool:
    """Returns whether a setting's name alone shows that its value is secret."""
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


def _looks_like_token_or_key(word: str, text: str) -> bool:
    """Returns whether `word` names a token or a key, and `text` looks like a secret one."""
    if re.search(r"(^|_)token$", word):
        return bool(_LIKE_A_TOKEN.fullmatch(text))
    return word.endswith("key") and bool(_LIKE_A_KEY.search(text)) and " " not in text


def _without_evident(text: str) -> str:
    """Masks and remembers each secret that an `_EVIDENT` pattern finds."""

    def replace(match: re.Match[str]) -> str:
        _remember(match[1].rpartition(":")[2])  # Of "user:password", it keeps the password.
        before = text[match.start() : match.start(1)]
        after = text[match.end(1) : match.end()]
        return before + MASK + after

    for pattern in _EVIDENT:
        text = pattern.sub(replace, text)
    return text


def _remember(secret: str) -> None:
    if secret != MASK and not _LIKE_A_WORD.fullmatch(secret):
        _remembered.add(secret)


def _last_word(name: str) -> str:
    """Returns `api_key` for `Client.apiKey`, and for `API-KEY`."""
    unqualified = name.rpartition(".")[2].rpartition("/")[2]
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", unqualified).lower()
