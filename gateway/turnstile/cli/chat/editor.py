"""The line editor in which the user types a message, and the file that remembers what was typed."""

import os
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from select import select
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPress, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import Output, create_output
from prompt_toolkit.output.plain_text import PlainTextOutput
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.utils import is_dumb_terminal

from turnstile.cli.errors import sentence

_PASTE_SECONDS = 0.05
"""Text that follows an Enter this closely is taken for the next line of a paste."""
_TEXT_KEYS = (Keys.ControlM, Keys.ControlJ, Keys.Tab)


@contextmanager
def editing(*, history_file: bool) -> Iterator[Callable[[], str]]:
    """Gives a function that reads one message. Like `input`, it raises `KeyboardInterrupt` or `EOFError`."""
    history = _open_history() if history_file else InMemoryHistory()
    with _screen() as screen, _holding_keys():
        output = _output(screen)
        # A `PromptSession` adapts to TERM=dumb only if it inherits its output, and is not given one.
        with create_app_session(output=output):
            session = PromptSession[str](
                "> ",
                prompt_continuation="  ",
                history=history,
                enable_history_search=True,
                enable_suspend=True,
                key_bindings=_key_bindings(),
                input_processors=[TabsProcessor(char1=" ", char2=" ")],
            )

            def read() -> str:
                try:
                    # A byte that is not text arrives as a lone surrogate, which cannot be sent as UTF-8.
                    return session.prompt().encode(errors="surrogateescape").decode(errors="replace")
                finally:
                    # The editor has just switched this off, but the user may also paste during the reply.
                    output.enable_bracketed_paste()
                    output.flush()

            try:
                yield read
            finally:
                output.disable_bracketed_paste()
                with suppress(OSError):  # The terminal may have been closed.
                    output.flush()


def _screen() -> AbstractContextManager[TextIO]:
    """The terminal, for the editor to draw on. Either standard stream may have been redirected."""
    if not sys.stderr.isatty():
        with suppress(OSError):
            return Path(os.ttyname(sys.stdin.fileno())).open("w")
    return nullcontext(sys.stderr)


def _output(screen: TextIO) -> Output:
    # Left to itself, the library sends a few escape sequences even to a dumb terminal.
    output = PlainTextOutput(screen) if is_dumb_terminal() else create_output(screen)
    if isinstance(output, Vt100_Output):
        # Only menus need the cursor's position, and a terminal that does not report it causes a warning.
        output.enable_cpr = False
    return output


@contextmanager
def _holding_keys() -> Iterator[None]:
    """Make the terminal keep the keys that are typed during a reply, unchanged, for the next prompt.

    Left as it is, it would echo them into the reply, truncate a long line, swallow Ctrl-D, and discard
    them all at Ctrl-C.
    """
    before = termios.tcgetattr(sys.stdin)
    modes = termios.tcgetattr(sys.stdin)
    modes[tty.IFLAG] &= ~termios.ICRNL
    modes[tty.LFLAG] = modes[tty.LFLAG] & ~(termios.ECHO | termios.ICANON) | termios.NOFLSH
    termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may have been closed.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _key_bindings() -> KeyBindings:
    bindings, in_message = KeyBindings(), has_focus(DEFAULT_BUFFER)  # As opposed to Ctrl-R's search field.

    # Under TERM=dumb the library's own binding of Enter wins, unless ours is eager.
    @bindings.add(Keys.ControlM, filter=in_message, eager=True)
    @bindings.add(Keys.ControlJ, filter=in_message)
    def enter(event: KeyPressEvent) -> None:
        # A terminal without bracketed paste sends each line break of a paste as an Enter.
        following = _next_key(event)
        if following and (event.data, following.data) == ("\r", "\n"):
            return  # The two are one line break, which the second will handle.
        if following and (following.key in _TEXT_KEYS or not isinstance(following.key, Keys)):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @bindings.add(Keys.Escape, Keys.ControlM, filter=in_message)
    @bindings.add(Keys.Escape, Keys.ControlJ, filter=in_message)
    def alt_enter(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add(Keys.Tab, filter=in_message)
    def tab(event: KeyPressEvent) -> None:
        # By default Tab asks for a completion, so a paste that is not bracketed would lose its tabs.
        event.current_buffer.insert_text("\t")

    return bindings


def _next_key(event: KeyPressEvent) -> KeyPress | None:
    """The key that arrived together with this one, if any did. It stays in the queue."""
    queue, keyboard = event.key_processor.input_queue, event.app.input
    if not queue and select([keyboard.fileno()], [], [], _PASTE_SECONDS)[0]:
        event.key_processor.feed_multiple(keyboard.read_keys())
    return queue[0] if queue else None


def _open_history() -> History:
    try:
        state = Path(os.environ.get("XDG_STATE_HOME", ""))
        if not state.is_absolute():  # The XDG specification says to ignore a relative path.
            state = Path.home() / ".local/state"
        return _PrivateHistory(state / "turnstile/chat_history")
    except (OSError, RuntimeError) as error:  # `Path.home` raises the second for a user without a home.
        print(f"What you type will not be saved for later runs: {sentence(error)}", file=sys.stderr)
        return InMemoryHistory()


class _PrivateHistory(FileHistory):
    """A history file that only its user can read. Once it has been opened, a failed write is ignored."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        self._create()

    def store_string(self, string: str) -> None:
        with suppress(OSError):
            self._create()  # If the file has been deleted, `FileHistory` would make one that all can read.
            super().store_string(string)

    def _create(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
