"""A summary's content, and its four formats: text, HTML, Markdown and LaTeX."""

import html
import math
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from hurdlemix.errors import Problem

_LINE_WIDTH = 100
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"$\sim$", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}"}
)
_STYLE = (
    "<style>.hurdlemix-summary table{border-collapse:collapse;margin:0 0 1em;font-variant-numeric:tabular-nums}"
    ".hurdlemix-summary :is(th,td){padding:.15em .7em;text-align:left}"
    ".hurdlemix-summary .number{text-align:right;white-space:nowrap}"
    ".hurdlemix-summary thead{border-bottom:1px solid}"
    ".hurdlemix-summary :is(p,ul){max-width:50em}</style>"
)


@dataclass(frozen=True)
class Section:
    """A titled table of text cells, whose first `label_column_count` columns are names and the others numbers."""

    title: str
    table: pd.DataFrame
    label_column_count: int = 1

    @property
    def rows(self) -> list[list[str]]:
        """The header, then each row."""
        return [list(self.table.columns), *self.table.to_numpy().tolist()]


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """What `fit.summary()` returns. It prints as text and shows as HTML in a notebook."""

    title: str
    facts: Mapping[str, str]
    sections: tuple[Section, ...]
    notes: tuple[str, ...]
    problems: tuple[Problem, ...]

    def __repr__(self) -> str:
        indent = max(map(len, self.facts)) + 2
        lines = [self.title, ""]
        lines += [_wrap_text(text, label.ljust(indent), " " * indent) for label, text in self.facts.items()]
        for section in self.sections:
            lines += ["", _remove_control_characters(section.title), *_align_rows(section)]
        lines += ["", *map(_wrap_text, self.notes), "", self._problems_heading]
        lines += [_wrap_text(text, "  - ", "    ") for text in self._problem_lines]
        return "\n".join(lines)

    def __contains__(self, text: str) -> bool:
        return text in str(self)

    def to_html(self) -> str:
        """A fragment of HTML."""
        facts = "".join(
            f"<tr>{_format_element('th', label)}{_format_element('td', text)}</tr>"
            for label, text in self.facts.items()
        )
        elements = [_STYLE, _format_element("h3", self.title), f"<table>{facts}</table>"]
        for section in self.sections:
            header, *rows = section.rows
            head = _format_html_row("th", header, section.label_column_count)
            body = (_format_html_row("td", row, section.label_column_count) for row in rows)
            elements += [
                _format_element("h4", section.title),
                f"<table><thead>{head}</thead><tbody>",
                *body,
                "</tbody></table>",
            ]
        elements += [
            *(_format_element("p", note) for note in self.notes),
            _format_element("h4", self._problems_heading),
        ]
        elements += ["<ul>", *(_format_element("li", text) for text in self._problem_lines), "</ul>"]
        # Jupyter would otherwise typeset whatever lies between two dollar signs in a label.
        return '<div class="hurdlemix-summary tex2jax_ignore mathjax_ignore">' + "\n".join(elements) + "</div>"

    _repr_html_ = to_html

    def to_markdown(self) -> str:
        """Markdown, with pipe tables."""
        facts = "\n".join(f"- {_escape_markdown(f'{label}: {text}')}" for label, text in self.facts.items())
        blocks = [f"### {_escape_markdown(self.title)}", facts]
        for section in self.sections:
            alignments = ["left"] * section.label_column_count + ["right"] * (
                section.table.shape[1] - section.label_column_count
            )
            table = section.table.map(_escape_markdown).to_markdown(
                index=False, disable_numparse=True, colalign=alignments
            )
            blocks += [f"#### {_escape_markdown(section.title)}", table]
        problems = "\n".join(f"- {_escape_markdown(text)}" for text in self._problem_lines)
        blocks += [*map(_escape_markdown, self.notes), f"#### {self._problems_heading}", problems]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def to_latex(self) -> str:
        """LaTeX for a document's body. The tables need the booktabs package."""
        facts = "\\\\\n".join(_escape_latex(f"{label}: {text}") for label, text in self.facts.items())
        blocks = [rf"\subsection*{{{_escape_latex(self.title)}}}", facts]
        for section in self.sections:
            alignments = "l" * section.label_column_count + "r" * (section.table.shape[1] - section.label_column_count)
            table = (
                section.table.map(_escape_latex)
                .rename(columns=_escape_latex)
                .to_latex(index=False, column_format=alignments)
            )
            blocks += [rf"\subsubsection*{{{_escape_latex(section.title)}}}", table.strip()]
        blocks += [rf"\medskip\noindent {_escape_latex(note)}" for note in self.notes]
        blocks += [rf"\subsubsection*{{{self._problems_heading}}}", *map(_escape_latex, self._problem_lines)]
        return "\n\n".join(blocks) + "\n"

    @property
    def _problems_heading(self) -> str:
        return "Problems" if self.problems else "Problems: none"

    @property
    def _problem_lines(self) -> list[str]:
        return [f"{problem.kind}: {problem.message}" for problem in self.problems]


def format_p_value(p_value: float) -> str:
    """Return `p_value` to three decimals, or "" if it is NaN."""
    return "" if math.isnan(p_value) else "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _remove_control_characters(text: str) -> str:
    """Replace newlines and terminal escape codes, which a label from the data may contain."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def _wrap_text(text: str, initial_indent: str = "", subsequent_indent: str = "") -> str:
    return textwrap.fill(
        _remove_control_characters(text),
        _LINE_WIDTH,
        initial_indent=initial_indent,
        subsequent_indent=subsequent_indent,
        break_on_hyphens=False,
    )


def _align_rows(section: Section) -> list[str]:
    columns = []
    for index, cells in enumerate(zip(*section.rows, strict=True)):
        pad, width = str.ljust if index < section.label_column_count else str.rjust, max(map(len, cells))
        columns.append([pad(_remove_control_characters(cell), width) for cell in cells])
    return [("  " + "  ".join(row)).rstrip() for row in zip(*columns, strict=True)]


def _format_element(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{html.escape(text)}</{name}>"


def _format_html_row(name: str, cells: list[str], label_column_count: int) -> str:
    tags = (
        _format_element(name, cell, "" if index < label_column_count else ' class="number"')
        for index, cell in enumerate(cells)
    )
    return f"<tr>{''.join(tags)}</tr>"


def _escape_markdown(text: str) -> str:
    escaped = html.escape(re.sub(r"[\\`*_\[\]]", r"\\\g<0>", _remove_control_characters(text)), quote=False)
    # Some Markdown dialects have no backslash escape for these characters.
    return re.sub(r"[|$]|~(?! )", lambda match: f"&#{ord(match[0])};", escaped)


def _escape_latex(text: str) -> str:
    return _remove_control_characters(text).translate(_LATEX_ESCAPES)
