"""Makes an entry's text ready for its option's type, and refuses what oslo.config would silently misread."""

import re
from string import Template

from oslo_config import cfg, types

from capacity.config import kinds
from capacity.config.syntax import Entry

_LISTS = (types.List, types.Dict)
_CODE = (kinds.Rule, kinds.JsonObject)
_COMMENT = re.compile(r"(?:^|\s)[#;]")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"?|'[^']*+'?""")
_STRING_OR_SPACE = re.compile(rf"({_STRING.pattern})|[^\S\n]")
_CURLY_QUOTES = tuple("\u2018\u2019\u201c\u201d\u201e\u00ab")


def prepare(opt: cfg.Opt, entry: Entry, variables: dict[str, str]) -> str:
    """The text to convert. A ValueError from here never quotes it."""
    text, quote = entry.text, entry.quote
    # In `"a", "b"` and `"a" == "b"`, the outer quotes belong to the first and the last word.
    if quote and isinstance(opt.type, (kinds.Rule, *_LISTS)) and re.match(f"[^{quote}]*{quote}\\s*[,=!<>]", text):
        text, quote = f"{quote}{text}{quote}", ""
    bare = text
    if isinstance(opt.type, _CODE):
        # Text pasted from a web page has no-break spaces. Inside a string they are meant.
        text = _STRING_OR_SPACE.sub(lambda found: found[1] or " ", text)
        bare = _STRING.sub("''", text)
    if re.search(f"{quote}\\s+[#;]", text) if quote else _COMMENT.search(bare):
        raise ValueError("a comment goes on a line of its own; if the # or ; is part of the value, quote the value")
    if not isinstance(opt.type, (*_CODE, *_LISTS)):
        if "\n" in text:
            raise ValueError("the indented line below would join this value; remove the indent, or join the lines")
        if not quote and text[0] in "\"'":
            raise ValueError("the value begins with a quote but doesn't end with it")
    if not quote and text.startswith(_CURLY_QUOTES):
        raise ValueError('the value is in curly quotes; use straight ones (") or none')
    try:
        return Template(text).substitute(variables)
    except (KeyError, ValueError):
        only = "; the only variable is $state_path" if variables else ""
        raise ValueError(f"write $$ for a dollar sign{only}") from None
