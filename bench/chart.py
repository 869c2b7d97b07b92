"""Draws `docs/performance.png` from the table of single images in `docs/performance.md`."""

from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"

if __name__ == "__main__":
    section = PAGE.read_text(encoding="utf-8").split("## One image\n")[1].split("\n## ")[0]
    _, _, *rows, _ = (
        line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("|")
    )
    rows.sort(key=lambda row: -float(row[-1]))
    figure, axes = plt.subplots(figsize=(7, 6.5), layout="constrained")
    axes.scatter([float(row[-1]) for row in rows], [row[0] for row in rows], zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlim=(0, 2), xlabel="jaxnn's time ÷ ncnn's (lower is faster)", title="One image")
    axes.grid(axis="y", color="0.9")
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)
