"""Taking a measure in several ways within one run, and printing it as a row of Markdown."""

import random
import statistics


async def sample(title, rounds, ways):
    """Measure in each of `ways`, `rounds` times.

    The ways take turns in random order, so that drift affects them alike. An extra first round warms the
    caches.
    """
    samples, dice = {name: [] for name in ways}, random.Random(title)
    for _ in range(rounds + 1):
        for name in dice.sample(list(ways), len(ways)):
            samples[name].append(await ways[name]())
    return {name: values[1:] for name, values in samples.items()}


def cell(values):
    """The median, followed by the range."""
    if not values:
        return ""
    median, least, most = (f"{float(f'{pick(values):.3g}'):g}" for pick in (statistics.median, min, max))
    return median if least == most else f"{median} ({least} to {most})"


def ratio(ours, theirs):
    """The median of each round's ratio."""
    ratios = [one / other for one, other in zip(ours or (), theirs or (), strict=False) if other]
    return f"{statistics.median(ratios):.2f}x" if ratios else ""


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def head(*titles):
    print()
    row(*titles)
    print("|---" * len(titles) + "|")
