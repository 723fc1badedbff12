"""A vision model's real template and processor, with no weights."""

import base64
import io
from functools import cache

import pytest
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoProcessor

from tests.support.apis import assistant, post, user
from tests.support.prompts import SAMPLED, prompt_for
from tests.support.script import say
from tests.support.server import FORKED, SCRIPTED, Server

END, END_ID = "<end_of_utterance>", 49279
PICTURE = Image.new("RGB", (32, 32), "red")


@cache
def checkpoint():
    return snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt"])


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    flags = [*SCRIPTED, "--mm-processor-kwargs", '{"do_image_splitting": false}']
    with Server(tmp_path_factory.mktemp("vision"), *flags, model=checkpoint(), **FORKED) as started:
        yield started


def shown(api):
    PICTURE.save(file := io.BytesIO(), "png")
    data = base64.b64encode(file.getvalue()).decode()
    url = f"data:image/png;base64,{data}"
    parts = {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url, "detail": "auto"},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    }
    return user([parts[api]])


@cache
def expected():
    """What transformers makes of the picture, the reply "Red" and the question "Sure?"."""
    processor = AutoProcessor.from_pretrained(checkpoint())
    talk = [user([{"type": "image"}]), assistant("Red"), user("Sure?")]
    text = processor.apply_chat_template(talk, add_generation_prompt=True)
    return list(processor(text=text, images=[PICTURE], do_image_splitting=False)["input_ids"][0])


def test_a_resent_chat_keeps_its_image_and_loses_its_leftover(vision, chat_api):
    talk = [shown(chat_api), assistant(f"Red{END}"), user("Sure?")]
    assert prompt_for(vision, talk, chat_api, END_ID) == expected()


@pytest.mark.parametrize(("first", "second"), [("chat", "responses"), ("responses", "chat")])
def test_a_stored_image_reaches_the_next_turn_on_the_other_api(vision, first, second):
    conversation = vision.openai().conversations.create().id
    red = AutoProcessor.from_pretrained(checkpoint()).tokenizer.encode("Red", add_special_tokens=False)
    prompt_for(vision, [shown(first)], first, *red, END_ID, conversation=conversation)
    assert prompt_for(vision, [user("Sure?")], second, END_ID, conversation=conversation) == expected()


def test_sampled_ids_are_refused_with_an_image(vision):
    response = post(vision, "chat", say(), messages=[shown("chat")], history=SAMPLED)
    assert (response.status_code, "media" in response.text) == (400, True)
