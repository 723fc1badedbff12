"""Replies made of tokens that are given by their text, or by their bytes."""

from turnstile.stops.matcher import Plan
from turnstile.stops.patterns import compile_all
from turnstile.stops.reply import Reply
from turnstile.stops.spec import EndOfTurn, Stops
from turnstile.vocabulary import Vocabulary

SPECIAL = ["<|end|>", "<|x|>"]
ADDED = [*SPECIAL, "</think>"]


class UntilThoughtEnds:
    def __init__(self):
        self._over = False

    def answer_in(self, token, text):
        if self._over:
            return 0
        _, self._over, answer = text.partition("</think>")
        return len(text) - len(answer) if answer else None


class Script:
    def __init__(self, pieces, stop=(), regex=(), ids=(), include=False, **options):
        self._spellings = list(dict.fromkeys([*ADDED, *pieces, *ids]))
        self._undecoded = b""
        self._shows_special = options.get("shows_special")
        self.tokens = [self._spellings.index(piece) for piece in pieces]
        vocabulary = Vocabulary(len(self._spellings), {}, dict(enumerate(ADDED)), dict(enumerate(SPECIAL)))
        stops = Stops(tuple(stop), compile_all(regex), tuple(map(self._spellings.index, ids)), include)
        self.reply = Reply(
            Plan(stops, EndOfTurn(frozenset({0})), vocabulary, "</think>"), self._decode, **options
        )

    def _decode(self, token):
        """As a tokenizer's stream does: nothing until the last character is whole."""
        piece = self._spellings[token]
        if piece in SPECIAL and not self._shows_special:
            return ""
        self._undecoded += piece if isinstance(piece, bytes) else piece.encode()
        text = self._undecoded.decode(errors="replace")
        if text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._undecoded = b""
        return text

    def play(self, burst=1):
        """The text sent, the stop's spelling or else the cause, and how many tokens count."""
        sent, used = "", 0
        while used < len(self.tokens) and not self.reply.ending:
            used += self.reply.advance(self.tokens[used : used + burst])
            sent += self.reply.release(final=False)
        ending = self.reply.ending
        why = ending and (
            self._spellings[ending.stop] if isinstance(ending.stop, int) else ending.stop or ending.cause
        )
        return sent + self.reply.release(final=True), why, used
