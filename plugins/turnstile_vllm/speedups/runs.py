"""What the fast paths for streams share.

A *run* is a series of outputs that add only content, or only reasoning. vLLM writes the first chunk or event
of a run. The fast path then takes the run's other outputs itself, and for each one sends a copy of that chunk
with the text replaced.

vLLM must still count and keep the whole reply. So when the run ends, it is given one *summary*: an output
that holds everything it has missed. The chunk that vLLM writes for the summary is not sent to the client.
"""

from collections.abc import AsyncGenerator, Callable
from typing import Any, Generic, Literal, TypeVar

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.outputs import RequestOutput

T = TypeVar("T")
Field = Literal["content", "reasoning"]


def only_text(delta: DeltaMessage | None) -> tuple[Field, str] | None:
    """The field that a delta adds to, and the text that it adds. None unless that is all it does."""
    if delta is None or delta.tool_calls or delta.role:
        return None
    if delta.reasoning is None:
        return ("content", delta.content) if delta.content else None
    return ("reasoning", delta.reasoning) if delta.reasoning and delta.content is None else None


class Feed(Generic[T]):
    """Passes the outputs of `source` to vLLM's code that writes the stream, and wraps that code's parser."""

    def __init__(
        self, request: object, source: AsyncGenerator[T, None], read: Callable[[T], RequestOutput]
    ) -> None:
        """`read` gives the `RequestOutput` that an item of `source` holds."""
        self.source = source
        self.parser: Any = None
        self.last: DeltaMessage | None = None
        """The delta of the latest output that vLLM was given."""
        self._request = request
        self._read = read
        self._handed_back: list[T | Exception] = []
        """What a run has left for vLLM: its summary, and then the output or error that ended it."""
        self._parsed: list[DeltaMessage | None] = []
        """The deltas of the handed-back outputs that are parsed already. A parser must see each only once."""

    async def outputs(self) -> AsyncGenerator[T, None]:
        """The outputs for vLLM, which are all those that no run has taken."""
        while item := self._handed_back.pop(0) if self._handed_back else await anext(self.source, None):
            if isinstance(item, Exception):
                raise item
            self.last = None if self.parser else DeltaMessage(content=self._read(item).outputs[0].text)
            yield item

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parser, name)

    def parse_delta(self, **arguments: Any) -> DeltaMessage | None:
        if self._parsed:
            self.last = self._parsed.pop(0)
        elif self.parser:
            self.last = self.parser.parse_delta(**arguments)
        return self.last

    async def run(self, first: DeltaMessage, field: Field) -> AsyncGenerator[str, None]:
        """Yield the further texts of the run that starts with `first`. With no parser, some may be empty."""
        texts, ids, taken = list[str](), list[int](), None
        shape = first.model_fields_set  # A chunk includes every field that was set, even to null.
        try:
            async for item in self.source:
                result = self._read(item)
                (output,) = result.outputs
                if output.finish_reason is not None:
                    self._handed_back.append(item)
                    break
                text: str | None = output.text
                if self.parser:
                    delta = self.parser.parse_delta(
                        delta_text=text,
                        delta_token_ids=list(output.token_ids),
                        request=self._request,
                        prompt_token_ids=result.prompt_token_ids,
                        finished=False,
                    )
                    added = only_text(delta)
                    if delta and not (added and added[0] == field and delta.model_fields_set == shape):
                        self._handed_back.append(item)
                        self._parsed.append(delta)
                        break
                    text = added[1] if added else None
                taken = item, output
                ids += output.token_ids
                if text is not None:
                    texts.append(text)
                    yield text
        except Exception as error:
            self._handed_back.append(error)
        if taken:
            # The summary is both an output and a delta. A chat reads the text and ids of the output, and asks
            # for the delta only if it has a parser. A response has already counted the text and ids, so it
            # reads only the delta.
            summary, output = taken
            output.text, output.token_ids = "".join(texts), ids
            self._handed_back.insert(0, summary)
            self._parsed.insert(0, first.model_copy(update={field: output.text}) if output.text else None)
