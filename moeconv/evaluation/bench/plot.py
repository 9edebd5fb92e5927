"""Draws time against token count, with a colour for each kernel."""

from pathlib import Path

from moeconv.evaluation.bench.timing import Timing


def draw(timings: list[Timing], token_counts: list[int], title: str, path: Path) -> None:
    """Save the plot at `path`. This raises `ImportError` without matplotlib."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    names = list(dict.fromkeys(timing.name for timing in timings))
    for timing in timings:
        style = "o-" if timing.tactic == "tuned" else "x--"
        color = f"C{names.index(timing.name)}"  # matplotlib's name for a colour of its cycle
        axes.loglog(token_counts, timing.microseconds, style, color=color, label=f"{timing.name}, {timing.tactic}")
    axes.set_xticks(token_counts, [str(count) for count in token_counts])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="Tokens", ylabel="Microseconds per call")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3, which="both")
    axes.legend(fontsize=8)
    figure.savefig(path)
