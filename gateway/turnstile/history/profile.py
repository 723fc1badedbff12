"""What we derived about a model: what ends its turn, and what its template does with a reply."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any, Protocol

from turnstile.history.alternation import Alternation, read_alternation
from turnstile.history.boundaries import read_boundaries
from turnstile.history.checks import check_policies
from turnstile.history.layout import Layout, read_layout
from turnstile.history.rewrites import read_rewrites
from turnstile.history.scenes import Stage
from turnstile.history.template import Probe
from turnstile.stops.spec import EndOfTurn
from turnstile.vocabulary import Vocabulary

TEMPLATE, SETTINGS, CONFIG = "template", "settings", "config"

FACTS = ("closer", "keeps_eos", "trims_replies", "drops_reasoning", "prints_date")

# An instruction-tuned checkpoint often does not list its base model's end-of-text token as an EOS. That token
# still makes the model forget all that came before it, so we recognise it by its spelling.
_END_OF_TEXT = re.compile(r"end.?of.?(text|sentence|sequence)|\beos\b|^</s>$", re.IGNORECASE)

_LONGEST_RUN = 1024
"""The most characters of markers that are removed from one reply. This bounds the work."""


class Overrides(Protocol):
    """An operator's corrections: `end_of_turn`, and each of `FACTS`. None leaves a fact as derived."""

    @property
    def end_of_turn(self) -> Sequence[str] | None: ...
    @property
    def closer(self) -> str | None: ...
    @property
    def keeps_eos(self) -> bool | None: ...


@dataclass(frozen=True, slots=True)
class Marker:
    """A marker that ends the model's turn, with the `sources` that say so."""

    text: str
    id: int | None
    """None if the vocabulary lacks it, so that the model spells it out."""
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Profile:
    end_of_turn: tuple[Marker, ...] = ()
    layout: Layout = field(default_factory=Layout)
    closer: str = ""
    """What history holds after a reply: the layout's closer, unless the operator says otherwise."""
    keeps_eos: bool = False
    trims_replies: bool = False
    drops_reasoning: bool = False
    prints_date: bool = False
    leftovers: tuple[str, ...] = ()
    """The markers that are removed from the end of a resent reply, longest first."""
    overridden: frozenset[str] = frozenset()
    doubts: tuple[str, ...] = ()
    """Warnings for the operator, in whole sentences."""
    boundaries: tuple[str, ...] = ()
    """The added tokens that open or close a turn of any role, each spelled as in the vocabulary."""
    limits: tuple[str, ...] = ()
    """The `doubts` that report no fault in the checkpoint, but only a case in which we act as stock vLLM."""
    alternation: Alternation = field(default_factory=Alternation)

    @cached_property
    def end(self) -> EndOfTurn:
        return EndOfTurn(
            frozenset(marker.id for marker in self.end_of_turn if marker.id is not None),
            tuple(marker.text for marker in self.end_of_turn if marker.id is None),
        )

    def as_dict(self) -> dict[str, Any]:
        """Each fact with its source."""
        return {
            "end_of_turn": [asdict(marker) for marker in self.end_of_turn],
            **{
                fact: {
                    "value": getattr(self, fact),
                    "source": SETTINGS if fact in self.overridden else TEMPLATE,
                }
                for fact in FACTS
            },
            "boundaries": self.boundaries,
            "mends": self.alternation.mends,
            "doubts": self.doubts,
        }

    def summary(self) -> list[str]:
        """A few lines for a log."""
        ends = [
            f"{marker.text!r} ({'spelled out' if marker.id is None else f'id {marker.id}'}; "
            f"{', '.join(marker.sources)})"
            for marker in self.end_of_turn
        ]
        rewrites = [fact.replace("_", " ") for fact in FACTS[2:] if getattr(self, fact)]
        return [
            f"A turn ends at {' or '.join(ends) or 'the token budget only'}.",
            f"History closes a reply with {self.closer!r}: {'an' if self.keeps_eos else 'no'} EOS.",
            f"The template {', '.join(rewrites) or 'leaves earlier turns as they were'}.",
            *(f"It cannot render {order}, so that is mended." for order in self.alternation.mends),
        ]

    def without_leftovers(self, text: str) -> tuple[str, int]:
        """`text` without the markers that it ends in, and how many there were."""
        if not text.rstrip().endswith(self.leftovers):
            return text, 0
        # Match on the reversed text. A forward search for a run that reaches the end would start again at
        # every marker, and take quadratic time.
        run = self._reversed_run.match(text[: -_LONGEST_RUN - 1 : -1])
        kept = len(text) - (run.end() if run else 0)
        return text[:kept], len(self._leftover.findall(text, kept))

    @cached_property
    def _leftover(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.leftovers)))

    @cached_property
    def _reversed_run(self) -> re.Pattern[str]:
        return re.compile(rf"(?:\s*+(?:{'|'.join(re.escape(text[::-1]) for text in self.leftovers)}))++")


async def derive(
    probe: Probe, vocabulary: Vocabulary, eos: Mapping[str, Sequence[int]], overrides: Overrides, today: date
) -> Profile:
    """Derive a model's profile from what its template renders, and apply the operator's `overrides`.

    `eos` holds the ids that each file of the checkpoint names as its EOS.
    """
    named, doubts = _named_eos(vocabulary, eos)
    stage = await Stage.of(probe)
    read = await read_layout(stage, vocabulary, named)
    layout, limits = read or Layout(), []
    if overrides.end_of_turn is None:
        limits = _false_stop_warnings(layout, named)
        if not (layout.stops or layout.false_stops):
            doubts.append(
                f"The chat template {'marks no end of a reply' if read else 'could not be read'}, so only "
                "the checkpoint's EOS ends a turn; set profile.end_of_turn if the model runs on."
            )

    sources = _ends(layout, named, overrides)
    leftovers = {*sources, *layout.markers, *filter(_END_OF_TEXT.search, vocabulary.special.values())}
    given = {fact: value for fact in FACTS if (value := getattr(overrides, fact)) is not None}
    closer = _closer(layout, list(named), overrides)
    facts: dict[str, Any] = {"closer": closer, "keeps_eos": any(text in closer for text in named)}
    facts |= await read_rewrites(stage, vocabulary, today) | given
    profile = Profile(
        end_of_turn=tuple(Marker(text, vocabulary.id_of(text), tuple(by)) for text, by in sources.items()),
        layout=layout,
        leftovers=tuple(sorted({text.rstrip() for text in leftovers} - {""}, key=len, reverse=True)),
        overridden=frozenset(given) | ({"closer"} if closer != layout.closer else set()),
        boundaries=await read_boundaries(stage, vocabulary, layout, list(sources)),
        **facts,
    )
    if read:
        profile = replace(profile, alternation=await read_alternation(stage, layout))
        limits += await check_policies(stage, profile)
    return replace(profile, doubts=(*doubts, *limits), limits=tuple(limits))


def _ends(layout: Layout, eos: Mapping[str, Sequence[str]], overrides: Overrides) -> dict[str, list[str]]:
    """What ends a turn, each with its sources."""
    if overrides.end_of_turn is None:
        sources = {text: [TEMPLATE] for text in layout.stops}
    else:
        sources = {text: [SETTINGS] for text in overrides.end_of_turn}
    for text, files in eos.items():
        # vLLM always stops on an EOS that the other files name, so we can ignore only the config's.
        trusts_config = overrides.end_of_turn is None and text not in layout.false_stops
        if applied := [file for file in files if file != CONFIG or trusts_config]:
            sources.setdefault(text, []).extend(applied)
    return sources


def _false_stop_warnings(layout: Layout, eos: Mapping[str, Sequence[str]]) -> list[str]:
    """A warning for each false stop, unless vLLM stops on it anyway because a file names it as an EOS."""
    return [
        f"The chat template ends a reply with {text!r}, but a reply can also go on after it. So it ends no "
        "turn, and the checkpoint's EOS must, as in stock vLLM."
        for text in layout.false_stops
        if set(eos.get(text, ())) <= {CONFIG}
    ]


def _named_eos(
    vocabulary: Vocabulary, eos: Mapping[str, Sequence[int]]
) -> tuple[dict[str, list[str]], list[str]]:
    """The files that name each EOS, by its spelling; and a warning for each id that is no control token."""
    named: dict[str, list[str]] = {}
    doubts = []
    for file, tokens in eos.items():
        for token in tokens:
            if token in vocabulary.added and token < vocabulary.size:
                named.setdefault(vocabulary.added[token], []).append(file)
            else:
                # A config that names no EOS inherits the default id of its class, which can be an ordinary
                # word in this vocabulary.
                fate = "it is ignored" if file == CONFIG else "vLLM stops on it all the same"
                doubts.append(f"The {file} names id {token} as EOS, which is no control token; {fate}.")
    return named, doubts


def _closer(layout: Layout, eos: Sequence[str], overrides: Overrides) -> str:
    if overrides.closer is not None:
        return overrides.closer
    closer = layout.closer
    if overrides.keeps_eos is False:
        for text in eos:
            closer = closer.replace(text, "")
    elif overrides.keeps_eos and eos and not any(text in closer for text in eos):
        closer = eos[0] + closer
    return closer
