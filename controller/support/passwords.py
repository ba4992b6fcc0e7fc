"""Keeps the credentials in a URL out of messages and files."""

import re

_BEFORE_THE_HOST = re.compile(r"(?<=://)([^\s/:]*:\S*|[^\s/]*)@")
_IN_THE_QUERY = re.compile(r"(?i)([?&;](?:password|passwd|pwd|token)=)[^&;\s]*?(?=[&;\s]|['\"]?$)")


def without_credentials(text: str) -> str:
    return _IN_THE_QUERY.sub(r"\1", _BEFORE_THE_HOST.sub("", text))
