"""Decodes the text that users save, and encodes JSON for other programs."""

import codecs
import json
import re

from controller.types import Json


def decode_text(content: bytes) -> str:
    """Decodes UTF-8, or UTF-16 with its byte order mark, and ends each line with a line feed.

    A stray byte becomes U+FFFD, which is harmless in a comment.
    """
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    return re.sub(r"\r\n?", "\n", text)


def as_strict_json(value: Json, indent: int) -> str:
    """Returns JSON that any parser reads. That has no NaN or infinity, so they become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)
