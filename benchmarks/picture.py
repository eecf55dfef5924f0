"""Draw the memory in use over one hand-over, as SVG."""

from pathlib import Path

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 860, 330, 52, 16, 92, 42
COLOURS = {"offload": "#dbe9f6", "offload_weights": "#dbe9f6", "reload": "#dbe9f6", "rollout": "#e3f1dc"}


def draw(samples, phases, path):
    """`samples` are (time, bytes)."""
    start, end = phases[0].start, phases[-1].start + phases[-1].seconds
    most = -(-max(nbytes for _, nbytes in samples) // 2e10) * 2e10

    def x(time):
        return round(LEFT + (time - start) / (end - start) * (WIDTH - LEFT - RIGHT), 1)

    def y(nbytes):
        return round(HEIGHT - BOTTOM - nbytes / most * (HEIGHT - TOP - BOTTOM), 1)

    def text(at, height, words, anchor="middle"):
        return f'<text x="{at}" y="{height}" text-anchor="{anchor}">{words}</text>'

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for number, phase in enumerate(phase for phase in phases if phase.name != "wait"):
        left, right = x(phase.start), x(phase.start + phase.seconds)
        middle, height = round((left + right) / 2, 1), 20 + number % 4 * 18
        parts += [
            f'<rect x="{left}" y="{TOP}" width="{right - left:.1f}" height="{y(0) - TOP}" '
            f'fill="{COLOURS.get(phase.name, "#fbe6cf")}" stroke="white" stroke-width="0.5"/>',
            f'<path d="M{middle} {height + 4}V{TOP}" stroke="#bbb"/>',
            text(
                middle + 3,
                height,
                f"{phase.name} {1000 * phase.seconds:.0f} ms",
                "end" if number < 5 else "start",
            ),
        ]
    for gigabytes in range(0, int(most / 1e9) + 1, 20):
        parts.append(f'<path d="M{LEFT} {y(gigabytes * 1e9)}H{WIDTH - RIGHT}" stroke="#0002"/>')
        parts.append(text(LEFT - 6, y(gigabytes * 1e9) + 4, f"{gigabytes} GB", "end"))
    for half in range(int(2 * (end - start)) + 1):
        parts.append(text(x(start + half / 2), y(0) + 16, f"{half / 2:g} s"))
    inside = [(time, nbytes) for time, nbytes in samples if start <= time <= end]
    points = " ".join(f"{x(time)},{y(nbytes)}" for time, nbytes in inside)
    parts.append(f'<polyline points="{points}" fill="none" stroke="#17456e" stroke-width="2"/>')
    parts.append(
        text(WIDTH / 2, HEIGHT - 6, "Memory in use on the card, by the trainer and the engine together")
    )
    Path(path).write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="12" fill="#222">\n' + "\n".join(parts) + "\n</svg>\n"
    )
