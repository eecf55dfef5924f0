"""Draw a run of benchmarks.sync as bars, in SVG."""

from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 250, 130, 44, 30
FLOOR, OURS, THEIRS = "#9aa5b1", "#17456e", "#d99a4e"
LABELS = {"direct": "changeover, verify=False", "direct, verified": "changeover, verified (the default)"}


def bars(results):
    """(label, ms, colour): the floor, our direct route, and each peer at its best setting."""
    floor = next(result.floor_ms for result in results if result.method == "direct")
    rows, peers = [("A plain device copy", floor, FLOOR)], set()
    for result in sorted(results, key=lambda result: result.median_ms):
        family = result.method.split(",")[0]
        if result.method in LABELS:
            rows.append((LABELS[result.method], result.median_ms, OURS))
        elif family != "staged" and family not in peers:
            peers.add(family)
            rows.append((result.method, result.median_ms, THEIRS))
    return rows


def draw(results, model, path):
    rows = bars(results)
    height, scale = TOP + ROW * len(rows) + 8, (WIDTH - LEFT - RIGHT) / max(ms for _, ms, _ in rows)
    title = f"One sync of {model}'s shapes, {results[0].bytes / 1e9:.1f} GB, on one {results[0].device}"
    parts = [
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="{WIDTH // 2}" y="24" text-anchor="middle" font-weight="bold">{escape(title)}</text>',
    ]
    for number, (label, ms, colour) in enumerate(rows):
        y, figure = TOP + ROW * number, f"{ms:.1f}" if ms < 100 else f"{ms:,.0f}"
        ratio = f" ({ms / rows[0][1]:.1f}x)" if number else ""
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{ms * scale:.1f}" height="20" fill="{colour}"/>',
            f'<text x="{LEFT + ms * scale + 8:.1f}" y="{y + 15}">{figure} ms{ratio}</text>',
        ]
    Path(path).write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13" fill="#222">\n' + "\n".join(parts) + "\n</svg>\n"
    )
