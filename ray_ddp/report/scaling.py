"""The table and chart of `python -m ray_ddp.bench`."""

import io
from collections.abc import Sequence

from ray_ddp.events import Summary

PARTS = {"data": "#e9a23b", "compute": "#2166ac", "sync": "#c83228"}
HEADER = (
    f"{'workers':>7}  {'sync':<15}{'step ms':>9}{'data':>8}{'compute':>9}{'sync':>8}"
    f"{'MB sent':>9}{'samples/s':>11}{'efficiency':>12}"
)


def table_row(summary: Summary, baseline: Summary) -> str:
    """Efficiency is samples/s a worker, against the baseline's."""
    data, compute, sync = (summary[f"{part}_ms"] for part in PARTS)
    own, base = (each["samples_per_second"] / each["workers"] for each in (summary, baseline))
    return (
        f"{summary['workers']:>7}  {summary['sync']:<15}{data + compute + sync:>9.2f}{data:>8.2f}"
        f"{compute:>9.2f}{sync:>8.2f}{summary['bytes_per_step'] / 1e6:>9.3f}"
        f"{summary['samples_per_second']:>11,.0f}{own / base:>12.0%}"
    )


def chart(summaries: Sequence[Summary], title: str) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.5 + 0.3 * len(summaries)), layout="constrained")
    split, speed = figure.subplots(1, 2, sharey=True)
    places, left = range(len(summaries)), [0.0] * len(summaries)
    for part, colour in PARTS.items():
        widths = [summary[f"{part}_ms"] for summary in summaries]
        split.barh(places, widths, left=left, color=colour, label=part)
        left = [a + b for a, b in zip(left, widths, strict=True)]
    split.set_yticks(places, [f"{each['workers']} x {each['sync']}" for each in summaries])
    split.set(xlabel="milliseconds a step", ylabel="workers x strategy")
    split.invert_yaxis()
    split.legend()
    bars = speed.barh(places, [each["samples_per_second"] for each in summaries], color="#777777")
    speed.bar_label(bars, fmt="{:,.0f}", padding=3)
    speed.set(xlabel="samples a second", xmargin=0.15)
    figure.suptitle(title, parse_math=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
