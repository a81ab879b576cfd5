"""Users' text as cells of a text table, where a spreadsheet must not run it."""

import re

# Arrow and Python read these patterns alike.
FORMULA = "^[\\s\xa0]*[-=+@＝＋－＠]|^[\t\r]"
NUMBER = r"^ *[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)? *$"
SPECIAL = '[",;\\t\\r\\n]'  # a spreadsheet may split at any of these, whatever the file's own separator is


def is_formula(text: str) -> bool:
    return bool(re.search(FORMULA, text) and not re.fullmatch(NUMBER, text, re.ASCII))


def quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(SPECIAL, text) else text
