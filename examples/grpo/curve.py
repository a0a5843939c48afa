"""Draws the reward curve."""

from pathlib import Path

LEFT, TOP, WIDTH, HEIGHT = 50, 34, 560, 220


def write_curve(rewards: list[float], path: Path) -> None:
    """`rewards` has a mean from 0 to 1 for each version."""

    def x(version: int) -> float:
        return round(LEFT + WIDTH * version / max(len(rewards) - 1, 1), 1)

    def y(reward: float) -> float:
        return round(TOP + HEIGHT * (1 - reward), 1)

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 300" width="640" font-family="sans-serif" '
        'font-size="12" text-anchor="middle">',
        '<rect width="640" height="300" fill="white"/>',
        f'<text x="{LEFT + WIDTH / 2}" y="20" font-size="14">Mean reward of a wave</text>',
        f'<text x="{LEFT + WIDTH / 2}" y="292">version of the weights</text>',
    ]
    for level in (0, 0.25, 0.5, 0.75, 1):
        parts.append(f'<path d="M{LEFT} {y(level)}h{WIDTH}" stroke="#ddd"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y(level) + 4}" text-anchor="end">{level:.2f}</text>')
    for version in range(0, len(rewards), len(rewards) // 12 + 1):
        parts.append(f'<text x="{x(version)}" y="{y(0) + 18}">{version}</text>')
    points = " ".join(f"{x(version)},{y(reward)}" for version, reward in enumerate(rewards))
    parts.append(f'<polyline points="{points}" fill="none" stroke="#1f6feb" stroke-width="2"/>')
    path.write_text("\n".join([*parts, "</svg>\n"]))
