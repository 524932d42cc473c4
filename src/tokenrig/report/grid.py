"""Right-aligned columns under grouped headings."""

from collections.abc import Sequence

from tokenrig.report.text import WIDTH, styled

Groups = Sequence[tuple[str, dict[str, list[str]]]]

_GAPS = ((2, 4), (2, 3), (1, 3), (1, 2), (1, 1))  # between columns and between groups, roomiest first


def grid(groups: Groups, width: int = WIDTH) -> list[str]:
    """Two lines of headings, then the rows, as widely spaced as `width` allows. A group is a title and its columns."""
    for inner, outer in _GAPS:
        blocks = [_block(title, columns, " " * inner) for title, columns in groups]
        lines = [(" " * outer).join(parts) for parts in zip(*blocks, strict=True)]
        if len(lines[1]) <= width:
            break
    return [styled(lines[0].rstrip(), "bold"), styled(lines[1], "bold"), *lines[2:]]


def row_numbers(count: int) -> dict[str, list[str]]:
    return {"#": [str(number) for number in range(1, count + 1)]}


def rows_of(groups: Groups) -> list[tuple[str, ...]]:
    return list(zip(*(cells for _, columns in groups for cells in columns.values()), strict=True))


def _block(title: str, columns: dict[str, list[str]], gap: str) -> list[str]:
    padded = []
    for heading, cells in columns.items():
        size = max(map(len, [heading, *cells]))
        padded.append([cell.rjust(size) for cell in [heading, *cells]])
    lines = [title, *(gap.join(row) for row in zip(*padded, strict=True))]
    size = max(map(len, lines))
    return [line.rjust(size) for line in lines]
