"""Decodes text files as editors save them."""

import codecs
import re


def decode_text(content: bytes) -> str:
    """Decodes UTF-8, or UTF-16 with its byte order mark, and ends each line with a line feed.

    A stray byte becomes U+FFFD, which is harmless in a comment.
    """
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    return re.sub(r"\r\n?", "\n", text)
