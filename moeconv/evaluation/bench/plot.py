"""Draws time against token count, a colour per kernel."""

from pathlib import Path

from moeconv.evaluation.bench.timing import Timing


def draw(timings: list[Timing], counts: list[int], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    kernels = list(dict.fromkeys(each.kernel for each in timings))
    for each in timings:
        style = "o-" if each.tactic == "tuned" else "x--"
        label = f"{each.kernel}, {each.tactic}"
        axes.loglog(counts, each.microseconds, style, color=f"C{kernels.index(each.kernel)}", label=label)
    axes.set_xticks(counts, [str(count) for count in counts])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="Tokens", ylabel="Microseconds per call")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3, which="both")
    axes.legend(fontsize=8)
    figure.savefig(path)
