"""Lets one page read well both in MkDocs and on a code host."""

import re


def on_page_markdown(markdown: str, **_: object) -> str:
    """A code host needs a bar in a table's code span escaped, and MkDocs would show the backslash."""
    return re.sub(r"`[^`\n]+`", lambda span: span[0].replace("\\|", "|"), markdown)
