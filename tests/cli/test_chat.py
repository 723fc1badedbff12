import fcntl
import os
import pty
import re
import select
import signal
import subprocess
import termios
from contextlib import suppress

import pytest

from tests.support.processes import eventually
from tests.support.script import say
from tests.support.server import BIN, KEY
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

    def __init__(self, *command):
        self._keys, its_end = pty.openpty()
        self.screen = ""
        modes = termios.tcgetattr(its_end)
        modes[3] |= termios.NOFLSH  # Or Ctrl-C would throw away what we have not read yet.
        termios.tcsetattr(its_end, termios.TCSANOW, modes)
        self.process = subprocess.Popen(
            command,
            stdin=its_end,
            stdout=its_end,
            stderr=its_end,
            env=os.environ | {"TERM": "dumb"},
            start_new_session=True,
            preexec_fn=in_the_foreground,
        )
        os.close(its_end)

    def type(self, keys, *, until, seconds=120):
        """Returns the match of `until` in what the program prints from now on."""
        start = len(self.screen)
        os.write(self._keys, keys.encode())

        def shown():
            with suppress(OSError):  # The program has ended.
                if select.select([self._keys], [], [], 0)[0]:
                    self.screen += os.read(self._keys, 65536).decode(errors="replace").replace("\r", "")
            return re.search(until, self.screen[start:], re.DOTALL)

        return eventually(shown, seconds)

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
