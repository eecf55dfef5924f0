"""The support table. It has a column for each engine, and an engine's sweep rewrites only its own."""

import re

TITLES = {"sglang": "SGLang", "vllm": "vLLM"}
PLACE = re.compile(r"(?<=<!-- sweep -->\n).*?(?=<!-- /sweep -->)", re.DOTALL)
ABSENT = "not run"


def label(architecture, variant):
    return f"`{architecture}`{variant and ', '}{variant}"


def count_exact(column):
    return len({row.split("`")[1] for row, result in column.items() if result.startswith("exact")})


def with_column(text, engine, column):
    """A page's text, in which the engine's results are `column`, by row label."""
    if (found := PLACE.search(text)) is None:
        raise SystemExit("The page needs the lines <!-- sweep --> and <!-- /sweep -->.")
    columns = dict(sorted((_columns(found.group()) | {TITLES[engine]: column}).items()))
    counts = " and ".join(f"{count_exact(results)} on {title}" for title, results in columns.items())
    lines = [f"Architectures that are exact: {counts}.", "", _line("Architecture", *columns)]
    lines.append("|---" * (1 + len(columns)) + "|")
    for row in sorted({row for results in columns.values() for row in results}, key=str.lower):
        lines.append(_line(row, *(results.get(row, ABSENT) for results in columns.values())))
    return text[: found.start()] + "\n".join(lines) + "\n" + text[found.end() :]


def _line(*cells):
    return f"| {' | '.join(cells)} |"


def _columns(table):
    head, *rows = [line[2:-2].split(" | ") for line in table.splitlines() if line.startswith("| ")] or [[]]
    return {
        title: {row[0]: row[index] for row in rows if row[index] != ABSENT}
        for index, title in enumerate(head[1:], 1)
    }
