"""Keeps tokens, keys and passwords out of messages and files."""

import re
from typing import Any

MASK = "<secret>"

_BEFORE_THE_HOST = re.compile(r"(?<=://)([^\s/:]*:\S*|[^\s/]*)@")
_QUERY_NAME = r"[\w-]*(?:password|passwd|pwd|token|secret|signature|credential|api_?key)|key|sig"
_IN_THE_QUERY = re.compile(rf"(?i)([?&;](?:{_QUERY_NAME})=)[^&;\s]*?(?=[&;\s]|['\"]?$)")
# As their issuers write them: Hugging Face, GitHub, GitLab, OpenAI, Slack, AWS and Google.
_ISSUED = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abps]-|AIza)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16})|(?<=Bearer )[\w.~+/=-]{8,}|(?<=\bpassword=)[^\s&;'\"]+"
)
_SECRET_NAME = re.compile(
    r"(^|_)(token|secret|password|passwd|pwd|passphrase|credentials?|authorization|webhook(_url)?"
    r"|(api|access|account|auth|encryption|license|private|secret|subscription)_?key)$"
)
_OF_A_VOCABULARY = re.compile(
    r"(^|_)(blank|bos|cls|end|eos|mask|oov|pad|padding|sep|special|start|stop|unk|unknown)_token$"
)
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/=-]{16,}")
_SHORTEST_REMEMBERED = 6  # A shorter one would also be found in innocent text.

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
        return type(value)(masked(name, each, is_secret=is_secret) for each in value)
    if not isinstance(value, str) or not value:
        return value
    is_a_key = _last_word(name).endswith("key") and _LOOKS_RANDOM.fullmatch(value)
    if is_secret or is_a_key:
        if len(value) >= _SHORTEST_REMEMBERED:
            _remembered.add(value)
        return MASK
    return _without_evident(value)


def is_secret_name(name: str) -> bool:
    word = _last_word(name)
    return bool(_SECRET_NAME.search(word)) and not _OF_A_VOCABULARY.search(word)


def scrubbed(message: str) -> str:
    """Masks what is evidently a secret, and every value that `masked` has taken for one."""
    for secret in sorted(_remembered, key=len, reverse=True):
        message = message.replace(secret, MASK)
    return _without_evident(message)


def without_credentials(url: str) -> str:
    """Returns a URL that still works where the credentials come from the environment."""
    return _IN_THE_QUERY.sub(r"\1", _BEFORE_THE_HOST.sub("", url))


def _without_evident(text: str) -> str:
    text = re.sub(r"(?<=://)[^\s/:]*:(?!\d+/)\S*@|(?<=://)[\w-]{20,}@", f"{MASK}@", text)
    text = _IN_THE_QUERY.sub(lambda match: match[1] + MASK * (match[0] != match[1]), text)
    return _ISSUED.sub(MASK, text)


def _last_word(name: str) -> str:
    """Returns `api_key` for `Client.apiKey`, and for `API-KEY`."""
    word = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.rpartition(".")[2].rpartition("/")[2])
    return word.lower()
