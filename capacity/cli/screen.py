"""Lays out text for a terminal or a pipe. All of it is escaped here, and none is read as markup or cut short.

Rich gives the terminal's size, colours and widths of characters. Its tables would cut or fold an id, and are slow.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TextIO

if TYPE_CHECKING:
    from rich.console import Console

_GAP = 2
_NARROWEST_PROSE = 20
# A command in backquotes counts as one word, so that it can be copied.
_WORD = re.compile(r" *(?:`[^`]*`|[^ ])+")


class Styled(NamedTuple):
    text: str
    style: str = ""


Cell = str | Styled


def printable(text: str) -> str:
    """The text, with control and invisible characters as Python would write them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _wrapped(text: str, columns: int) -> list[str]:
    lines = [""]
    for word in _WORD.findall(text):
        if lines[-1] and _width(lines[-1] + word) > columns:
            lines.append(word.lstrip())
        else:
            lines[-1] += word
    return lines


class Screen:
    """A pipe gets one plain line for each row or sentence. A terminal gets colour, and lines that fit it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.is_terminal = stream.isatty()

    @cached_property
    def console(self) -> "Console":
        from rich.console import Console

        return Console(file=self._stream)

    @cached_property
    def draws_blocks(self) -> bool:
        return self.is_terminal and not self.console.options.ascii_only

    @cached_property
    def _columns(self) -> int | None:
        return self.console.width if self.is_terminal else None

    def say(self, *cells: Cell, indent: int = 0) -> None:
        """A line, whose last cell wraps under its own start."""
        *lead, last = [self._safe(cell) for cell in (" " * indent, *cells)] if cells else [Styled("")]
        margin = sum(_width(cell.text) for cell in lead)
        parts = _wrapped(last.text, max(self._columns - margin, _NARROWEST_PROSE)) if self._columns else [last.text]
        for part in parts:
            self._write([*lead, Styled(part, last.style)])
            lead = [Styled(" " * margin)]

    def verbatim(self, text: str) -> None:
        """A line to be copied, so never wrapped."""
        self._write([self._safe(text)])

    def heading(self, text: str) -> None:
        self.say()
        self.say(Styled(text, "bold"))

    def some(self, lines: Sequence[str], most: int, rest: str) -> None:
        """The first lines, indented, and `rest` with the count of the others."""
        for line in lines[:most]:
            self.say(line, indent=_GAP)
        if len(lines) > most:
            self.say(rest.format(len(lines) - most), indent=_GAP)

    def fields(self, pairs: Iterable[tuple[str, Cell | list[str] | None]], indent: int = 0) -> None:
        """Labels beside their values. A list takes a line for each item, and what is empty is left out."""
        shown = [(self._safe(label).text, value) for label, value in pairs if value]
        width = max((_width(label) for label, _ in shown), default=0) + _GAP
        for label, value in shown:
            for each in value if isinstance(value, list) else [value]:
                self.say(label + " " * (width - _width(label)), each, indent=indent)
                label = ""

    def table(
        self, titles: Sequence[str], rows: Iterable[Sequence[Cell]], notes: Mapping[int, str | None] | None = None
    ) -> None:
        """A title that starts with > aligns its column to the right. `notes` go under the rows of those numbers."""
        head = [Styled(title.lstrip(">"), "bold") for title in titles]
        grid = [[self._safe(cell) for cell in row] for row in (head, *rows)]
        widths = [max(_width(cell.text) for cell in column) for column in zip(*grid, strict=True)]
        # Under the second column where there is room, so that the first marks each row.
        indent = _GAP if self._columns and widths[0] + _GAP + max(widths[1:]) > self._columns else widths[0] + _GAP
        bands = list(self._bands(widths, indent))
        for number, row in enumerate(grid, -1):
            for band in bands:
                line = [Styled(" " * indent)] if band.start else []
                for column in band:
                    spare = " " * (widths[column] - _width(row[column].text))
                    before, after = (spare, "") if titles[column].startswith(">") else ("", spare)
                    line += [Styled(before), row[column], Styled(after + " " * _GAP)]
                self._write(line[:-1])
            if note := (notes or {}).get(number):
                self.say(note, indent=2 * _GAP)

    def _bands(self, widths: Sequence[int], indent: int) -> Iterator[range]:
        """The columns of each line of a row. Those that don't fit go on to an indented line."""
        start = used = 0
        for column, width in enumerate(widths):
            if self._columns and column > start and used + width > self._columns:
                yield range(start, column)
                start, used = column, indent
            used += width + _GAP
        yield range(start, len(widths))

    def _safe(self, cell: Cell) -> Styled:
        text, style = (cell, "") if isinstance(cell, str) else cell
        encoding = self._stream.encoding
        return Styled(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)

    def _write(self, cells: Sequence[Styled]) -> None:
        texts = (self._coloured(cell) if cell.style and self.is_terminal else cell.text for cell in cells)
        self._stream.write("".join(texts).rstrip(" ") + "\n")

    def _coloured(self, cell: Styled) -> str:
        plain = self.console.no_color or not self.console.color_system
        return cell.text if plain else self.console.get_style(cell.style).render(cell.text)
