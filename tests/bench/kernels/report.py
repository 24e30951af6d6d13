"""Prints times in Markdown tables."""


def duration(seconds: float) -> str:
    scale, unit = next(
        (s, u) for s, u in ((1e3, "ms"), (1e6, "µs"), (1e9, "ns")) if seconds * s >= 1
    )
    value = seconds * scale
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:#.3g} {unit}"


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row("---", *["---:"] * (len(titles) - 1))
