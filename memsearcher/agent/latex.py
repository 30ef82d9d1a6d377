"""The LaTeX that models dress a boxed answer in, taken off. Text with none stays as it is."""

import re
import unicodedata

_STYLE = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|sc|up|normal)?|math(?:bf|it|rm|sf|tt)|emph|mbox|underline|operatorname|boldsymbol|"
    r"bm|bf|it|rm|displaystyle|left|right)(?![A-Za-z])(?:\s*(?=\{))?"
)
_ACCENTS = dict(
    zip("`'^~=.\"uHvck", "\u0300\u0301\u0302\u0303\u0304\u0307\u0308\u0306\u030b\u030c\u0327\u0328", strict=True)
)
_ACCENT = re.compile(r"\\([`'^~=.\"]|[uHvck](?=\{))(?:\{(\w)\}|(\w))")
_REWRITES = [
    (r"^\$(.*[^\\])\$$|^\\\((.*)\\\)$", r"\1\2"),
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2"),
    (r"\^\\circ|\^\{\\circ\}|\\textdegree\b", "°"),
    (r"(?<=\d)\^\{(st|nd|rd|th|\{(?:st|nd|rd|th)\})\}", r"\1"),
    (r"(?<=\d)\\,(?=\d)|\\!", ""),
    (r"\\[ ,;:\\]|\\q?quad\b|(?<=\S)~", " "),
    (r"(?<!\\)[{}]", ""),
    (r"\\([%&$#_{}])", r"\1"),
]


def plain_text(boxed: str) -> str:
    text = boxed.strip()
    if not re.search(r"\\|\{,\}|\^\{|^\$.*\$$", text):
        return text
    if re.search(r'\\"(?![\w{])', text):  # Quotation marks, escaped as in JSON, and no umlauts.
        text = text.replace('\\"', '"')
    text = _ACCENT.sub(lambda m: unicodedata.normalize("NFC", (m[2] or m[3]) + _ACCENTS[m[1]]), _STYLE.sub("", text))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split())
