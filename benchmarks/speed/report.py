"""The results as Markdown tables and as a plot."""

from itertools import groupby
from statistics import geometric_mean, median

from matplotlib.figure import Figure


def speed_up(row, prefix):
    """Over the fastest side whose name starts with `prefix`, or None if none ran."""
    ours, sides = row["sides"]["ours"]["seconds"], row["sides"].items()
    theirs = [side["seconds"] for name, side in sides if name != "ours" and prefix(name)]
    return min(theirs) / ours if theirs else None


FASTEST_GEOMLOSS = {"fastest geomloss": lambda name: name.startswith("geomloss")}
OF_THE_LOSS = FASTEST_GEOMLOSS | {"POT exact": lambda name: name == "POT exact"}
RIVALS = {
    "step": OF_THE_LOSS,
    "batches": FASTEST_GEOMLOSS,
    "wide": OF_THE_LOSS,
    "large": OF_THE_LOSS,
    "divergence": {"fastest peer": lambda name: True},
    "squared": {"fastest peer": lambda name: True},
}
TITLES = {
    "step": "SmoothWassersteinLoss",
    "divergence": "sinkhorn_divergence",
    "squared": "sinkhorn_divergence, p = 2",
}


def markdown(results):
    parts = [results["machine"]]
    for section, rows in results["sections"].items():
        lines = _grid(rows, RIVALS[section]) if section in RIVALS else _plain(rows)
        parts.append(f"## {section}\n\n" + "\n".join(lines))
    return "\n\n".join(parts) + "\n"


def _table(header, rows):
    return [f"| {' | '.join(map(str, row))} |" for row in (header, ["---:"] * len(header), *rows)]


def _milliseconds(seconds):
    return f"{1e3 * seconds:,.{(seconds < 0.1) + (seconds < 1e-3)}f}"


def _ratio(value):
    return f"{value:.{1 + (value < 0.1)}f}"


def _ratios(rows, rival):
    ratios = [ratio for row in rows if (ratio := speed_up(row, rival))]
    return f"{_ratio(geometric_mean(ratios))} ({_ratio(min(ratios))})" if ratios else "not run"


def _size(row):
    problems = row.get("problems")
    return f"{problems} of {row['n'] // problems}" if problems else row["n"]


def _grid(rows, rivals):
    names = sorted({name for row in rows for name in row["sides"]} - {"ours"})

    def sides(cells, name):
        return [cell["sides"][name] for cell in cells if name in cell["sides"]]

    def line(n, d, cells):
        ours = _milliseconds(median(side["seconds"] for side in sides(cells, "ours")))
        return [n, d, len(cells), ours, *(_ratios(cells, rival) for rival in rivals.values())]

    lines = [
        line(*key, list(cells)) for key, cells in groupby(rows, lambda it: (_size(it), it["d"]))
    ]
    lines += [line(n, "all", list(cells)) for n, cells in groupby(rows, _size)]
    speeds = _table(["n", "d", "Cells", "Our ms", *rivals], [*lines, line("all", "all", rows)])

    def sizes_alike(rival):
        by_size = [[speed_up(row, rival) for row in cells] for _, cells in groupby(rows, _size)]
        means = [geometric_mean(filter(None, ratios)) for ratios in by_size if any(ratios)]
        return f"{geometric_mean(means):.1f}" if means else "not run"

    if others := [row for row in rows if row["d"] != 3]:  # in 3-D the grid may trade time for truth
        speeds.append(_table([], [line("all", "but 3", others)])[-1])
    speeds.append(f"| each n alike | all | | | {' | '.join(map(sizes_alike, rivals.values()))} |")

    def summary(name):
        ran = sides(rows, name)
        errors, peak = [abs(side["error"]) for side in ran], max(side["peak_bytes"] for side in ran)
        ratios = _ratios(rows, name.__eq__) if name != "ours" else ""
        return [
            name,
            len(ran),
            ratios,
            f"{median(errors):,.1%}",
            f"{max(errors):,.1%}",
            f"{peak / 1e6:,.0f}",
        ]

    header = ["Side", "Cells", "Our speed-up", "Median error", "Worst error", "Peak MB"]
    note = "Speed-ups are the geometric mean of the cells, and the worst one in brackets."
    return [note, "", *speeds, "", *_table(header, map(summary, ["ours", *names]))]


def _plain(rows):
    if "case" in rows[0]:
        formats = {
            "Case": ("case", str),
            "ms": ("seconds", _milliseconds),
            "Peak MB": ("peak_bytes", lambda size: f"{size / 1e6:,.0f}"),
            "Error": ("error", "{:+.1%}".format),
            "Share of the limit": ("share_of_limit", "{:.0%}".format),
        }
        shown = {title: how for title, how in formats.items() if rows[0].get(how[0]) is not None}
        return _table(
            list(shown), [[show(row[key]) for key, show in shown.values()] for row in rows]
        )

    def cell(side):
        error = "" if side["error"] is None else f" ({side['error']:+.1%})"
        return _milliseconds(side["seconds"]) + error

    names = list({name: None for row in rows for name in row["sides"]})
    lines = [
        [
            row["n"],
            row["d"],
            *(cell(row["sides"][name]) if name in row["sides"] else "" for name in names),
        ]
        for row in rows
    ]
    return _table(["n", "d", *(f"{name}, ms" for name in names)], lines)


def plot(results, path):
    sections = {name: rows for name, rows in results["sections"].items() if name in TITLES}
    figure = Figure((5 * len(sections), 3.6), layout="constrained")
    for axes, (name, rows) in zip(
        figure.subplots(1, len(sections), squeeze=False)[0], sections.items(), strict=True
    ):
        title, rival = next(iter(RIVALS[name].items()))
        for index, d in enumerate(sorted({row["d"] for row in rows})):
            cells = [row for row in rows if row["d"] == d and speed_up(row, rival)]
            sizes = [row["n"] * 1.13 ** (index - 1.5) for row in cells]
            axes.scatter(sizes, [speed_up(row, rival) for row in cells], s=12, label=f"d = {d}")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(
            xscale="log", yscale="log", xlabel="points a side", ylabel=f"speed-up over {title}"
        )
        axes.set_title(TITLES[name])
        axes.legend()
    figure.savefig(path, dpi=110)
