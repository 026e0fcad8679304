"""Reads a file into sections and entries with oslo.config's parser, keeping their line numbers.

No message here quotes a line, since any line may hold a password.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from oslo_config import iniparser

from capacity.config.options import PREFIXES
from capacity.config.problems import Problems
from capacity.errors import ConfigError

MAX_FILE_BYTES = 4 << 20
MAX_VALUE_CHARS = 256 << 10
MAX_SECTION_OPTIONS = 1000

_OPTION = re.compile(r"\w[\w.-]{0,99}")
# An indented comment, section or option. The parser would join it to the value above.
_STRAY_INDENT = re.compile(r"\s++(?=[#;]|\[[^\W\d][^\]\[]*\]\s*$|[\w-]+\s*=(?!=))")
_PREFIX = re.compile(rf"^({'|'.join(each.rstrip(':') for each in PREFIXES)})\s*:\s*", re.IGNORECASE)
_SECTION_WITH_TAIL = re.compile(r"\[([\w:.-]{1,255})(?:\]\s*[#;]|$)")
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u2028\u2029\ufeff]")


class Entry(NamedTuple):
    section: str
    #: In lower case.
    option: str
    line: int
    #: Without the quotes around it, if it had any.
    text: str
    quote: str


@dataclass
class Section:
    #: As it was typed.
    name: str
    #: None if the file lacks it.
    line: int | None = None
    entries: list[Entry] = field(default_factory=list)
    #: The options that were left out for having no value.
    empty: list[Entry] = field(default_factory=list)

    def get(self, option: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.option == option), None)


def read(path: Path, problems: Problems) -> dict[str, Section]:
    """The file's sections, by their names in lower case. An option without a value, or with a problem, is left out."""
    parser = _Parser(path, _lines(path), problems)
    rest = iter(parser.lines)
    # A bad line ends a parse, and the next one goes on below it.
    for _ in parser.lines:
        with problems.noting():
            parser.parse(rest)
            break
    return parser.sections


def _lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: can't be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: is over {MAX_FILE_BYTES >> 20} MB, too large for a configuration file")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: is not UTF-8 text; save the file as UTF-8") from None
    lines = [line.rstrip() for line in re.split(r"\r\n?|\n", text)]
    # With a blank line at the end, the parser hands over every value on the line after its last.
    return [*(line.lstrip() if _STRAY_INDENT.match(line) else line for line in lines), ""]


class _Parser(iniparser.BaseParser):
    def __init__(self, path: Path, lines: list[str], problems: Problems) -> None:
        self.path = path
        self.problems = problems
        self.lines = lines
        self.sections: dict[str, Section] = {}
        self.current: Section | None = None

    def fail(self, message: str, line: int | None = None) -> NoReturn:
        line = line or self.lineno
        if found := _INVISIBLE.search(self.lines[line - 1]):
            message = f"holds the invisible character U+{ord(found[0]):04X}; retype it, and save the file as UTF-8"
        raise ConfigError(f"{self.path}, line {line}: {message}")

    def new_section(self, section: str) -> None:
        name = _PREFIX.sub(r"\1:", section.strip())
        if not name or len(name) > 255 or "[" in name or "]" in name or _INVISIBLE.search(name):
            self.error_no_section_end_bracket(section)
        if earlier := self.sections.get(name.lower()):
            self.current = earlier
            if earlier.line is None:
                return
            self.fail(f"[{name}] is given twice, here and on line {earlier.line}; merge the two")
        self.current = self.sections[name.lower()] = Section(name, self.lineno)

    def assignment(self, key: str, value: list[str]) -> None:
        # The parser has taken the next line already, so it must go on.
        with self.problems.noting():
            self._assign(key, value)

    def _assign(self, key: str, value: list[str]) -> None:
        line = self.lineno - len(value)
        if self.current is None:
            self.current = self.sections["default"] = Section("DEFAULT")
            with self.problems.noting():
                self.fail("an option stands before the first section; put [DEFAULT] above it", line)
        if not _OPTION.fullmatch(key):
            self.fail(f"in [{self.current.name}]: expected `option = value`", line)
        for number in range(line, self.lineno):
            if _INVISIBLE.search(self.lines[number - 1]):
                self.fail("", number)
        text, quote = _unquoted(self.lines[line - 1], value)
        if len(text) > MAX_VALUE_CHARS:
            self.fail(f"[{self.current.name}] {key}: a value can have at most {MAX_VALUE_CHARS} characters", line)
        if len(self.current.entries) == MAX_SECTION_OPTIONS:
            self.fail(f"[{self.current.name}] can have at most {MAX_SECTION_OPTIONS} options", line)
        entry = Entry(self.current.name, key.lower().replace("-", "_"), line, text, quote)
        (self.current.entries if text.strip() else self.current.empty).append(entry)

    def error_invalid_assignment(self, line: str) -> NoReturn:
        where = f"in [{self.current.name}]: " if self.current else ""
        self.fail(f"{where}expected `option = value`, a [section], or a comment that begins with #")

    def error_empty_key(self, line: str) -> NoReturn:
        self.error_invalid_assignment(line)

    def error_unexpected_continuation(self, line: str) -> NoReturn:
        self.fail("is indented, but there is no value just above it to continue; remove the indent")

    def error_no_section_end_bracket(self, line: str) -> NoReturn:
        if named := _SECTION_WITH_TAIL.match(self.lines[self.lineno - 1]):
            self.current = self.sections.setdefault(named[1].lower(), Section(named[1], self.lineno))
        else:
            self.current, self.problems.structure_is_lost = Section("?"), True
        self.fail("a section's line holds only [name]; a comment goes on a line of its own")

    def error_no_section_name(self, line: str) -> NoReturn:
        self.error_no_section_end_bracket(line)


def _unquoted(first_line: str, value: list[str]) -> tuple[str, str]:
    """The value, and the quote around it. The parser strips quotes from the first line alone, and doesn't tell."""
    quote = first_line[-1]
    quoted = f"{quote}{value[0]}{quote}"
    first = quoted if quote in "\"'" and first_line.endswith(quoted) else value[0]
    text = "\n".join([first, *value[1:]]).strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1], text[0]
    return text, ""
