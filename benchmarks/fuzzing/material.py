"""Seeds and dictionary words, taken from the project's tests, docs and source."""

import ast
import re
from contextlib import suppress

from fuzzing import ROOT


def literals(files):
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Constant | ast.Dict):
                with suppress(ValueError, TypeError):
                    yield ast.literal_eval(node)


def in_tests(*patterns):
    return literals(file for pattern in patterns for file in sorted((ROOT / "tests").glob(pattern)))


def in_docs():
    """Each code block and code span."""
    for page in sorted(ROOT.glob("docs/*.md")):
        for block, span in re.findall(r"```\w*\n(.*?)```|`([^`\n]+)`", page.read_text(), re.DOTALL):
            yield block or span


def texts(pattern, *tests):
    """The texts in these tests and in the docs in which the pattern is found."""
    found = (text for text in (*in_tests(*tests), *in_docs()) if isinstance(text, str) and re.search(pattern, text))
    return sorted({text.encode(errors="replace") for text in found})


def words_in(files):
    """Short literals, and the names of fields."""
    words = {word.decode("latin-1") if isinstance(word, bytes) else word for word in literals(files) if _short(word)}
    for file in files:
        words.update(re.findall(r"^    ([a-z]\w{0,29}): ", file.read_text(), re.MULTILINE))
    return {word for word in words if word.isascii()}


def _short(value):
    return isinstance(value, str | bytes) and 0 < len(value) <= 30
