"""Two-turn conversations with made-up replies, run through the server's own matcher and history code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from turnstile.cli.inspect.checkpoint import Checkpoint
from turnstile.cli.inspect.replies import NEXT_QUESTION, QUESTION, Script, scripts
from turnstile.cli.inspect.template import LocalTemplate
from turnstile.cli.prefixes import shared_end, shared_start
from turnstile.history.messages import Message, text_of
from turnstile.history.notes import Note, note_of
from turnstile.history.policy import Fallback, Policy, StopWords, Tokens
from turnstile.history.profile import Profile
from turnstile.history.prompt import Memory, build, repair
from turnstile.history.sampled import encode_continuation
from turnstile.history.scenes import Stage, chat
from turnstile.history.transcript import reply_keys
from turnstile.stops.matcher import Plan
from turnstile.stops.reply import Reply
from turnstile.stops.spec import Stops

# The reply splits a word where the tokenizer would not, as a model may, so that the policies `sampled`
# and `canonical` give different ids.
_REPLY = ("Try Par", "is.")

_POLICIES = [
    Policy(stop_words, tokens)
    for tokens in Tokens
    for stop_words in StopWords
    if (stop_words, tokens) != (StopWords.DROP, Tokens.SAMPLED)
]


@dataclass(frozen=True, slots=True)
class NextPrompt:
    """The second turn's prompt under one policy."""

    stop_words: StopWords
    tokens: Tokens
    ids: list[int]
    reusable: int
    """How many of its leading ids the first turn has already computed, so that the prefix cache has them."""
    fallback: Fallback | None


@dataclass(frozen=True, slots=True)
class Take:
    """One way for the first reply to end, and the second turn's prompt under each policy."""

    ended_by: str
    by_caller: bool
    sampled: list[int]
    shown: str
    next_prompts: list[NextPrompt]


@dataclass(frozen=True, slots=True)
class _Scene:
    """A reply that holds more than text, and the next prompt under each policy."""

    holds: str
    """`reasoning` or `a tool call`."""
    prompt: list[int]
    sampled: list[int]
    next_prompts: list[NextPrompt]


@dataclass(frozen=True, slots=True)
class Rehearsal:
    prompt: list[int]
    takes: list[Take]
    next_turn: list[int]
    """The ids with which every next prompt ends: the second question, and what opens its reply."""
    scenes: list[_Scene] = field(default_factory=list)


async def rehearse(checkpoint: Checkpoint, profile: Profile, stop: str) -> Rehearsal | None:
    """None if the template refuses the conversation."""
    template, reply = checkpoint.template, "".join(_REPLY)
    stage = await Stage.of(template.probe)
    first = await stage.ongoing(*chat(QUESTION))
    second = await stage.ongoing(*chat(QUESTION, reply, NEXT_QUESTION))
    if not first or not second:
        return None
    prompt = await template.encode(first)

    async def ids_of(*texts: str) -> list[int]:
        return [token for text in texts for token in await encode_continuation(template, text)]

    async def take(ids: list[int], stops: Stops, end: str) -> Take:
        sampled = _sample(checkpoint, profile, ids, stops)
        shown = sampled.release(final=True)
        resent = [{**stage.reply_fields, "role": "assistant", "content": shown}, *chat(NEXT_QUESTION)]
        next_prompts = await _next_prompts(template, profile, prompt, sampled, resent)
        return Take(end, bool(stops), sampled.tokens, shown, next_prompts)

    words, takes = await ids_of(*_REPLY), []
    for marker in profile.end_of_turn:
        end = await ids_of(marker.text) if marker.id is None else [marker.id]
        takes.append(await take([*words, *end], Stops(), marker.text))
    takes.append(await take([*words, *await ids_of(f" {stop}")], Stops((stop,)), stop))

    opening = await ids_of(second.rpartition(reply)[2].removeprefix(profile.layout.closer))
    shared = shared_end(opening, *(after.ids for take in takes for after in take.next_prompts))
    written = await scripts(stage, checkpoint.vocabulary, profile)
    scenes = [await _scene(checkpoint, profile, script) for script in written]
    return Rehearsal(prompt, takes, opening[len(opening) - shared :], scenes)


async def _scene(checkpoint: Checkpoint, profile: Profile, script: Script) -> _Scene:
    template = checkpoint.template.offering(script.tools)
    prompt = await template.encode(script.prompt)
    reply = _sample(checkpoint, profile, await encode_continuation(template, script.written), Stops())
    next_prompts = await _next_prompts(template, profile, prompt, reply, script.resent)
    # The caller gave no stop, so `keep` builds the same prompt as `template`.
    distinct = [after for after in next_prompts if after.stop_words is not StopWords.KEEP]
    return _Scene(script.holds, prompt, reply.tokens, distinct)


def _sample(checkpoint: Checkpoint, profile: Profile, ids: list[int], stops: Stops) -> Reply:
    reply = Reply(Plan(stops, profile.end, checkpoint.vocabulary), decoder(checkpoint.tokenizer, hide=True))
    reply.advance(ids, engine_stopped=not stops and ids[-1] in profile.end.ids)
    if reply.ending is None:  # The stop did not survive tokenizing, so end the reply with an EOS instead.
        reply.advance([checkpoint.tokenizer.eos_token_id or 0], engine_stopped=True)
    return reply


async def _next_prompts(
    template: LocalTemplate, profile: Profile, prompt: list[int], reply: Reply, resent: Sequence[Message]
) -> list[NextPrompt]:
    """`resent` is the reply as its client has it, and the message that follows."""
    messages, _ = repair([*chat(QUESTION), *resent], profile)
    notes = _Notes()
    memory, seen = Memory(notes, "", template.fingerprint), [*prompt, *reply.tokens]
    (key,) = reply_keys(memory.scope, messages)
    note = note_of(reply, text_of(resent[0]), len(prompt), profile, memory.fingerprint)
    await notes.write(key, note, seen)

    next_prompts = []
    for policy in _POLICIES:
        built = await build(messages, policy, profile, template, memory if policy.needs_notes else None)
        after = built.ids or await template.encode(built.text or await template.render(built.messages) or "")
        # The last token was sampled but never fed back, so the cache has nothing for it.
        reusable = shared_start(seen[:-1], after)
        next_prompts.append(NextPrompt(policy.stop_words, policy.tokens, after, reusable, built.fallback))
    return next_prompts


def decoder(tokenizer: Any, *, hide: bool) -> Callable[[int], str]:
    """An incremental decoder, from a token to the text that it adds. With `hide`, special tokens add none."""
    # SentencePiece drops the space that opens a text, so something has to come first.
    ids: list[int] = tokenizer.encode("a", add_special_tokens=False)
    done: str = tokenizer.decode(ids)

    def decode(token: int) -> str:
        nonlocal done
        ids.append(token)
        text = tokenizer.decode(ids, skip_special_tokens=hide, clean_up_tokenization_spaces=False)
        if text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        added, done = text[len(done) :], text
        return str(added)

    return decode


@dataclass(slots=True)
class _Notes:
    """Stands in for the store."""

    kept: dict[str, tuple[Note, list[int]]] = field(default_factory=dict)

    async def find(self, keys: Sequence[str]) -> dict[str, Note]:
        return {key: self.kept[key][0] for key in keys if key in self.kept}

    async def ids(self, key: str) -> list[int] | None:
        return self.kept[key][1]

    async def write(self, key: str, note: Note, ids: list[int]) -> None:
        self.kept[key] = note, ids
