import fcntl
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import termios
from contextlib import contextmanager, suppress

import pytest

from tests.support.processes import eventually
from tests.support.script import say
from tests.support.server import BIN, KEY
from turnstile.cli.chat.commands import HELP, ChatCommand, Mistake, interpret
from turnstile.cli.chat.summary import summary
from turnstile.cli.remote import Remote


def stored(server, output):
    """The messages of the conversation that `output` names, as role, text and status."""
    name = re.search(r"--conversation (\w+)", output)[1]
    items = server.http.get(f"/v1/conversations/{name}/items", params={"order": "asc"}).json()["data"]
    return [(item["role"], item["content"][0]["text"], item["status"]) for item in items]


@pytest.fixture
def chat(turnstile, server, monkeypatch):
    """Pipes `lines` into a chat with the scripted worker, which answers each with `script`."""
    events = Remote.events

    def run(script, lines, *words):
        def scripted(remote, path, body, request_id):
            return events(remote, path, {**body, "vllm_xargs": script}, request_id)

        monkeypatch.setattr(Remote, "events", scripted)
        return turnstile("chat", server.url, "--api-key", KEY, *words, stdin=lines)

    return run


def in_the_foreground():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A script that runs the tests with `&` has it ignored.


class Terminal:
    """A program on a pseudo-terminal, where Ctrl-C is a key."""

    def __init__(self, *command, term="dumb"):
        self._keys, its_end = pty.openpty()
        self.screen = ""
        self.process = subprocess.Popen(
            command,
            stdin=its_end,
            stdout=its_end,
            stderr=its_end,
            env=os.environ | {"TERM": term},
            start_new_session=True,
            preexec_fn=in_the_foreground,
        )
        os.close(its_end)

    def type(self, keys, *, until, seconds=120):
        """Returns the match of `until` in what the program prints from now on."""
        start = len(self.screen)
        os.write(self._keys, keys.encode(errors="surrogateescape"))

        def shown():
            with suppress(OSError):  # The program has ended.
                if select.select([self._keys], [], [], 0)[0]:
                    self.screen += os.read(self._keys, 65536).decode(errors="replace").replace("\r", "")
            return re.search(until, self.screen[start:], re.DOTALL)

        return eventually(shown, seconds)

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._keys)[3] & termios.ECHO)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        print(self.screen)
        self.process.kill()
        self.process.wait()
        os.close(self._keys)


def test_ctrl_c_cancels_the_reply_and_the_chat_goes_on(real_server):
    command = [BIN / "turnstile", "chat", real_server.url, "--api-key", KEY, "--temperature", "0"]
    with Terminal(*command, "--stop", "Paris") as terminal:
        terminal.type("", until="> $")
        terminal.type("Write a very long story about a lighthouse.\n", until=r"lighthouse\.\n\w+")
        terminal.type("\x03", until=r"\[cancelled; .*> $")
        terminal.type("What is the capital of France?\n", until=r"\[stop 'Paris'; .*> $")
        terminal.type("\x04", until=r"--conversation \w+\n")
        assert terminal.process.wait(60) == 0
    seen = re.search(r"lighthouse\.\n(.*)\n\[cancelled", terminal.screen, re.DOTALL)[1].replace("^C", "")
    messages = stored(real_server, terminal.screen)
    assert (len(messages), messages[1]) == (4, ("assistant", seen, "incomplete"))


def test_a_refusal_or_a_stray_ctrl_c_does_not_end_a_typed_chat(server):
    with Terminal(BIN / "turnstile", "chat", server.url, "--api-key", KEY, "--stop", "x" * 2000) as terminal:
        terminal.type("", until="> $")
        terminal.type("Hello\n", until="answered 400.*> $")
        terminal.type("half a thought", until="thought")
        # Python misses a signal that comes just before it waits for a key, so a user would press again.
        for _ in range(20):
            with suppress(AssertionError):
                terminal.type("\x03", until=r"Ctrl-D leaves\.\).*> $", seconds=5)
                break
        assert "(Ctrl-D leaves.)" in terminal.screen
        terminal.type("\x04", until="--conversation")
        assert terminal.process.wait(60) == 0


def test_a_pipe_gets_only_the_replies_and_the_second_turn_comes_from_cache(chat, server):
    ran = chat(say("Hi.<|im_end|>"), f"{'Hello there. ' * 20}\r\n\nAgain\n", "--system", "Be brief.")
    assert (ran.status, ran.out) == (0, "Hi.\nHi.\n")
    _, (cached, prompt) = re.findall(
        r"\[end of turn; 3 tokens; (\d+) of (\d+) prompt tokens cached]", ran.err
    )
    assert 0 < int(cached) < int(prompt)
    assert [text for _, text, _ in stored(server, ran.err)] == [
        *("Be brief.", "Hello there. " * 20, "Hi.", "Again", "Hi.")
    ]


def test_a_conversation_goes_on_later_under_the_policy_asked_for(chat, server):
    flags = ["--stop", "STOP", "--stop-words", "keep"]
    name = chat(say("One STOP"), "First\n", *flags).err.split()[-1]
    script = say("Two<|im_end|>")
    chat(script, "Second\n", "--conversation", name, *flags)
    text = server.http.post("/detokenize", json={"tokens": server.given(script)["prompt"]}).json()["prompt"]
    assert "First<|im_end|>\n<|im_start|>assistant\nOne STOP<|im_end|>" in text


@pytest.mark.parametrize(
    ("script", "words", "ending"),
    [
        (("A STOP",), ["--stop", "END", "--stop", "STOP"], "[stop 'STOP';"),
        (("A B C",), ["--max-tokens", "1"], "[token budget spent; 1 token;"),
        ((" again" * 2000,), [], "[cut by the loop guard;"),
    ],
)
def test_each_turn_says_why_it_ended(chat, script, words, ending):
    assert ending in chat(say(*script), "Hello\n", *words).err


def test_a_reply_is_printed_as_written_but_cannot_command_the_terminal(chat):
    assert (
        chat(say("[/INST] :smile:\ta\u2028b \x1b[2J<|im_end|>"), "Hello\n").out
        == "[/INST] :smile:\ta\u2028b [2J\n"
    )


def test_a_piped_chat_fails_on_a_refusal(chat):
    assert "no such conversation" in chat(say(), "", "--conversation", "conv_gone").complaint
    assert "maximum context length" in chat(say(), "word " * 9000).complaint


def test_the_summary_says_when_old_turns_were_left_out():
    usage = {"input_tokens": 90, "input_tokens_details": {"cached_tokens": 0}, "output_tokens": 5}
    response = {"status": "incomplete", "stop_reason": "deadline", "usage": usage, "dropped_turns": 2}
    assert (
        summary(response)
        == "out of time; 5 tokens; 0 of 90 prompt tokens cached; 2 old turns left out to fit"
    )


# The line editor

UP, CTRL_C, CTRL_D, CTRL_R, ALT_ENTER = "\x1b[A", "\x03", "\x04", "\x12", "\x1b\r"
PASTE_ON, PASTE_OFF = "\x1b[?2004h", "\x1b[?2004l"
PROMPT = r"\n[^\n]*>"
REPLIED = rf"tokens cached].*{PROMPT}"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


@pytest.fixture
def typed_chat(server):
    """A chat on a terminal, at its first prompt. `redirect` is in the shell's syntax."""

    @contextmanager
    def start(*words, term="xterm", redirect="", tokens=2):
        command = [BIN / "turnstile", "chat", server.url, "--api-key", KEY, "--max-tokens", str(tokens)]
        with Terminal("sh", "-c", f'exec "$@" {redirect}', "sh", *command, *words, term=term) as terminal:
            terminal.type("", until=">")
            yield terminal

    return start


@pytest.fixture
def leave(server):
    """Ends a chat, and gives the user's messages in its last conversation."""

    def run(terminal, keys=CTRL_D):
        farewell = terminal.type(keys, until=r"To go on later, run turnstile chat with --conversation \w+\W")[
            0
        ]
        assert terminal.process.wait(60) == 0
        return [text for role, text, _ in stored(server, farewell) if role == "user"]

    return run


def test_a_pasted_block_is_one_turn_that_waits_for_enter(typed_chat, leave):
    with typed_chat() as terminal:
        assert PASTE_ON in terminal.screen
        terminal.type(pasted("/help\r\tone\r\rtwo\r"), until="two")
        terminal.type("three\r", until=REPLIED)
        assert leave(terminal) == ["/help\n\tone\n\ntwo\nthree"]
        assert terminal.echoes
        assert terminal.screen.rindex(PASTE_OFF) > terminal.screen.rindex(PASTE_ON)


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_lines_that_arrive_together_are_one_turn_without_bracketed_paste(typed_chat, leave, term):
    block = "one\n\ttwo\n\nthree"
    long = "\n".join(f"row {number:03}" for number in range(200))  # A line ends where a read of 1 KiB does.
    with typed_chat(term=term) as terminal:
        for line_break in ("\r", "\n", "\r\n"):
            terminal.type(f"{block}\n".replace("\n", line_break), until=REPLIED)
        terminal.type(f"{long}\r", until=REPLIED)
        terminal.type("no break\rat the end", until="end")
        terminal.type("\r", until=REPLIED)
        assert leave(terminal) == [block, block, block, long, "no break\nat the end"]
    assert ("\x1b" in terminal.screen) == (term != "dumb")


def test_a_message_can_be_edited_and_given_more_lines(typed_chat, leave):
    with typed_chat() as terminal:
        terminal.type("discarded", until="discarded")
        terminal.type(CTRL_C, until=rf"\(Ctrl-D leaves\.\).*{PROMPT}")
        terminal.type(f"worlds\x7f\x01Hello {CTRL_D}W\x05{ALT_ENTER}", until="World")
        terminal.type("a stray \udcff\r", until=REPLIED)
        assert leave(terminal) == ["Hello World\na stray \N{REPLACEMENT CHARACTER}"]


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_keys_typed_during_a_reply_wait_for_the_next_prompt(typed_chat, leave, server, term):
    endless = say(" slow", " and", " steady", step_ms=200)
    cues = {"Take your time": [endless], "Next": [say("Yes.<|im_end|>")]}
    with server.cued(cues), typed_chat(term=term, tokens=1000) as terminal:
        terminal.type("Take your time\r", until="slow")
        assert leave(terminal, f"Next\r{CTRL_D}{CTRL_C}") == ["Take your time", "Next"]
    assert terminal.screen.index("[cancelled;") < terminal.screen.index("Next")


def test_up_and_ctrl_r_find_what_an_earlier_run_saved_in_a_private_file(typed_chat, leave, state_home):
    messages = ["an apple\nand a pear", "a plum", "the last"]
    with typed_chat() as terminal:
        for message in messages:
            terminal.type(f"{pasted(message)}\r", until=REPLIED)
        leave(terminal)
    file = state_home / "turnstile/chat_history"
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    with typed_chat() as terminal:
        terminal.type(f"{UP}\r", until=REPLIED)
        terminal.type(f"a p{UP}\r", until=REPLIED)
        terminal.type(f"{CTRL_R}pear\r\r", until=REPLIED)
        assert leave(terminal) == messages[::-1]


@pytest.mark.parametrize("state", ["", "relative"])
def test_the_history_file_is_under_the_home_by_default(typed_chat, monkeypatch, tmp_path, state):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", state)
    with typed_chat() as terminal:
        terminal.type("Hello\r", until=REPLIED)
    assert "Hello" in (tmp_path / ".local/state/turnstile/chat_history").read_text()


@pytest.mark.parametrize("why", ["declined", "unwritable", "unwritable later"])
def test_without_a_history_file_up_still_recalls_this_run(typed_chat, leave, state_home, why):
    folder = state_home / "turnstile"
    if why == "unwritable":
        folder.touch()
    with typed_chat(*["--no-history-file"] * (why == "declined")) as terminal:
        if why == "unwritable later":
            shutil.rmtree(folder)
            folder.touch()
        terminal.type("Hello\r", until=REPLIED)
        terminal.type(f"{UP}\r", until=REPLIED)
        assert leave(terminal) == ["Hello", "Hello"]
    assert not folder.is_dir()
    assert ("will not be saved" in terminal.screen) == (why == "unwritable")


@pytest.mark.parametrize("hides_remarks", [False, True])
def test_a_typed_chat_sends_only_replies_to_redirected_output(typed_chat, server, tmp_path, hides_remarks):
    out, err = tmp_path / "out", tmp_path / "err"
    redirect = f">{out} 2>{err}" if hides_remarks else f">{out}"
    with server.cued({"Greet": [say("Hi.<|im_end|>")]}), typed_chat(redirect=redirect, tokens=9) as terminal:
        terminal.type("/help\r", until=f"/help.*{PROMPT}")
        terminal.type(f"Greet\r{CTRL_D}", until="Greet")
        assert terminal.process.wait(60) == 0
    assert out.read_text() == "Hi.\n"


# Commands


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("/help", ChatCommand.HELP),
        (" /Quit \n", ChatCommand.QUIT),
        ("//no_think", "/no_think"),
        ("//help", "/help"),
        ("///help", "//help"),
        ("//new york", "/new york"),
    ],
)
def test_a_command_stands_alone_and_a_second_slash_makes_it_a_message(typed, meant):
    assert (interpret(typed), type(interpret(typed))) == (meant, type(meant))


@pytest.mark.parametrize(
    "typed",
    ["/etc/hosts is what?", "/etc/hosts", "/no_think Why?", "/new\nline", "/news today", "// a comment"],
)
def test_text_that_only_begins_with_a_slash_is_a_message(typed):
    assert interpret(typed) is typed


@pytest.mark.parametrize(
    ("typed", "hinted"),
    [
        ("/hlep", "Did you mean /help?"),
        ("/no_think", "//no_think"),
        ("/?", "/help lists"),
        ("/help me", "takes nothing after it"),
    ],
)
def test_a_mistyped_command_gets_a_hint(typed, hinted):
    assert isinstance(mistake := interpret(typed), Mistake)
    assert hinted in mistake.hint


@pytest.mark.parametrize("farewell", ["/exit", "/quit"])
def test_no_command_reaches_the_model(typed_chat, leave, farewell):
    with typed_chat() as terminal:
        terminal.type("/help\r", until=f"{re.escape(HELP)}.*{PROMPT}")
        terminal.type("/hlep\r", until=f"Did you mean.*{PROMPT}")
        terminal.type("//no_think\r", until=REPLIED)
        assert leave(terminal, f"{farewell}\r") == ["/no_think"]


@pytest.mark.parametrize("is_resumed", [False, True])
def test_new_keeps_only_the_system_message(typed_chat, leave, chat, server, is_resumed):
    words = ["--system", "Be brief."]
    if is_resumed:
        words = ["--conversation", chat(say(), "", *words).err.split()[-1]]
    with typed_chat(*words) as terminal:
        terminal.type("First\r", until=REPLIED)
        remark = terminal.type("/new\r", until=f"new conversation.*{PROMPT}")[0]
        terminal.type("Second\r", until=REPLIED)
        assert leave(terminal) == ["Second"]
    for output, message in ((remark, "First"), (terminal.screen.rpartition("To go on")[2], "Second")):
        opening = [(role, text) for role, text, _ in stored(server, output)[:2]]
        assert opening == [("system", "Be brief."), ("user", message)]


def test_from_a_pipe_nothing_is_a_command_and_nothing_is_saved(chat, server, state_home):
    lines = ["/help", "/exit", "/hlep", "//no_think"]
    ran = chat(say("Hi.<|im_end|>"), "\n".join(lines))
    assert [text for role, text, _ in stored(server, ran.err) if role == "user"] == lines
    assert not list(state_home.iterdir())
