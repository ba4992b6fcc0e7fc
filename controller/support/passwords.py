"""Keeps the credentials in a URL out of messages and files."""

import re

_CREDENTIALS = re.compile(r"(?<=://)[^\s/:'\"]*:[^\s'\"]*@")


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)
