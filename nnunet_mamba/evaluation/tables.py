"""One table, drawn for a terminal, in Markdown or in LaTeX. Whatever a cell holds stays text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

_GAP = 2
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\ they would be its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Ranked(NamedTuple):
    """A cell with its place in its column: as in the papers, the best (1) is bold and the second underlined."""

    text: str
    rank: int = 0


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str | Ranked]]
    notes: list[str] = field(default_factory=list)

    def print(self) -> None:
        """To the terminal; in several blocks if it is wider than the window."""
        console = Console(highlight=False)
        header, *rows = self._cells()
        widths = [max(cell_len(cell.text) for cell in column) + _GAP for column in zip(header, *rows, strict=True)]
        blocks = [[0, 1]]
        for column in range(2, len(header)):
            if console.is_terminal and sum(widths[each] for each in (*blocks[-1], column)) - _GAP > console.width:
                blocks.append([0])
            blocks[-1].append(column)
        console.print(Text(_printable(self.title), "bold"), soft_wrap=True)
        for block in blocks:
            table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, _GAP - 1))
            for column in block:
                table.add_column(Text(header[column].text), justify="right" if column else "left")
            for row in rows:
                table.add_row(
                    *(Text.assemble((row[each].text, ("", "bold", "underline")[row[each].rank])) for each in block)
                )
            Console(width=sum(widths)).print(table, "")  # never narrower: rich would cut figures short
        console.print(Text("".join(_printable(note) + "\n" for note in self.notes)), soft_wrap=True)

    def markdown(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", _printable(text))

        marks = "{}", "**{}**", "<u>{}</u>"
        lines = [" | ".join(marks[cell.rank].format(escape(cell.text)) for cell in row) for row in self._cells()]
        lines.insert(1, " | ".join(["---"] + ["---:"] * (len(self.header) - 1)))
        table = "\n".join(f"| {line} |" for line in lines)
        return "\n\n".join([f"**{escape(self.title)}**", table, *map(escape, self.notes)]) + "\n"

    def latex(self) -> str:
        marks = "{}", r"\textbf{{{}}}", r"\underline{{{}}}"
        header, *rows = (
            " & ".join(marks[cell.rank].format(cell.text.translate(_LATEX)) for cell in row) + r" \\"
            for row in self._cells()
        )
        caption = _printable(" ".join([self.title + ".", *self.notes])).translate(_LATEX)
        columns = "l" + "r" * (len(self.header) - 1)
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}"]
        return "\n".join([*opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", "\\end{table}\n"])

    def _cells(self) -> list[list[Ranked]]:
        rows: Iterable[Iterable[str | Ranked]] = (self.header, *self.rows)
        cells = ([Ranked(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        return [[cell._replace(text=_printable(cell.text)) for cell in row] for row in cells]


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
