"""Text for a standard output whose encoding is not Unicode."""

import sys

_ASCII = str.maketrans("│├└─█\N{MULTIPLICATION SIGN}", "||`-#x")


def for_stdout(text: str) -> str:
    """Text that `print` can encode: if need be, drawn in ASCII and with backslash escapes."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text
