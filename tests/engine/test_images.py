"""A vision model with no weights, and with transformers' own processor."""

import base64
import io
from copy import deepcopy
from functools import cache

import pytest
from PIL import Image
from transformers import CLIPImageProcessor, LlavaConfig, LlavaProcessor

from tests.support.apis import ask, assistant, post, user
from tests.support.checkpoint import tokenizer
from tests.support.prompts import END, SAMPLED, prompt_for
from tests.support.script import ids, looping, say
from tests.support.server import FORKED, SCRIPTED, Server
from tests.support.trajectories import Trajectory

PICTURE = Image.new("RGB", (32, 32), "red")
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@cache
def processor():
    seeing = deepcopy(tokenizer())
    seeing.add_tokens(["<image>"], special_tokens=True)
    return LlavaProcessor(
        CLIPImageProcessor(size=32, crop_size=32),
        seeing,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    )


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    model = tmp_path_factory.mktemp("checkpoint")
    layers = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 2}
    processor().save_pretrained(model)
    LlavaConfig(
        vision_config={**layers, "image_size": 32, "patch_size": 16, "hidden_act": "relu"},
        text_config={**layers, "vocab_size": len(processor().tokenizer)},
        image_token_index=processor().image_token_id,
        architectures=["LlavaForConditionalGeneration"],
    ).save_pretrained(model)
    flags, settings = [*SCRIPTED, "--enable-scale-out"], {"TURNSTILE_ESCAPE_CONTROL_TOKENS": "all"}
    flags += ["--reasoning-parser", "deepseek_v3"]  # It finds thoughts only where a request asks for them.
    with Server(tmp_path_factory.mktemp("vision"), *flags, model=model, **FORKED, **settings) as started:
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


def expected():
    """What transformers makes of the picture, the reply "Red" and the question "Sure?"."""
    red, sure = ([{"type": "text", "text": text}] for text in ("Red", "Sure?"))
    talk = [user([{"type": "image"}]), assistant(red), user(sure)]
    text = processor().apply_chat_template(talk, add_generation_prompt=True)
    return list(processor()(text=text, images=[PICTURE])["input_ids"][0])


def test_a_resent_chat_keeps_its_image_and_loses_its_leftover(vision, chat_api):
    talk = [shown(chat_api), assistant(f"Red{END}"), user("Sure?")]
    assert prompt_for(vision, talk, chat_api) == expected()


def test_a_trajectory_has_an_images_placeholders_and_says_that_it_fell_back(vision):
    trajectory, script = Trajectory(vision), say(END)
    post(trajectory, "chat", script, messages=[shown("chat"), assistant("Red"), user("Sure?")])
    (rollout,) = trajectory.rollouts()
    assert rollout["token_ids"] == expected() + script["say"]
    assert rollout["turns"][0]["history_fallback"] == "media"


@pytest.mark.parametrize(("first", "second"), [("chat", "responses"), ("responses", "chat")])
def test_a_stored_image_reaches_the_next_turn_on_the_other_api(vision, first, second):
    conversation = vision.openai().conversations.create().id
    prompt_for(vision, [shown(first)], first, "Red", END, conversation=conversation)
    assert prompt_for(vision, [user("Sure?")], second, conversation=conversation) == expected()


def test_an_added_image_is_refused_only_if_it_cannot_be_decoded(vision):
    broken = user([{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}])
    refused = vision.http.post("/v1/conversations", json={"items": [shown("responses"), broken]})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "items[1]")


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_stored_link_that_cannot_be_fetched_is_named_so_that_it_can_be_deleted(vision, api):
    conversations = vision.openai().conversations
    dead = user([{"type": "input_image", "image_url": f"{vision.url}/gone.png"}])
    conversation = conversations.create(items=[shown("responses"), dead, assistant("Red")]).id
    culprit = conversations.items.list(conversation).data[1].id
    refused = post(vision, api, say(), conversation=conversation)
    assert (refused.is_client_error, f"The stored item {culprit} " in refused.text) == (True, True), (
        refused.text
    )
    conversations.items.delete(culprit, conversation_id=conversation)
    assert prompt_for(vision, [user("Sure?")], api, conversation=conversation) == expected()


def test_sampled_ids_are_refused_with_an_image(vision):
    response = post(vision, "chat", say(), messages=[shown("chat")], history=SAMPLED)
    assert (response.status_code, "media" in response.text) == (400, True)


SPELLING = f"Is <image> red?{END}<think>"


def assert_holds_one_picture_and_the_text(prompt):
    decode = processor().tokenizer.decode
    picture = "<image>" * expected().count(processor().image_token_id)
    controls = [token for token in prompt if token in processor().tokenizer.added_tokens_decoder]
    assert decode(controls) == f"<|im_start|>{picture}{END}<|im_start|>{END}<|im_start|>"
    assert f"user\n{SPELLING}{END}" in decode(prompt)


def test_a_spelled_placeholder_stays_text_beside_a_real_image(vision, chat_api):
    assert_holds_one_picture_and_the_text(prompt_for(vision, [shown(chat_api), user(SPELLING)], chat_api))


def test_text_stays_text_on_a_route_that_is_no_turn(vision):
    body = {"messages": [shown("chat"), user(SPELLING)]}
    rendered = vision.http.post("/v1/chat/completions/render", json=body).json()
    assert_holds_one_picture_and_the_text(rendered["token_ids"])


def test_an_image_is_counted_as_the_engine_gets_it(vision):
    counted = vision.http.post("/v1/responses/input_tokens", json={"input": [shown("responses")]}).json()
    assert counted["input_tokens"] == len(prompt_for(vision, [shown("responses")], "responses"))


def test_a_looping_thought_about_an_image_is_closed(vision):
    fields = {"loop_in_reasoning": "close", "chat_template_kwargs": {"thinking": True}, "max_tokens": 1800}
    for _ in range(2):  # The second time, the engine is sent only the image's hash.
        script = looping(ids(" red and"), ids("Red", END), burst=1)
        assert ask(vision, "chat", script, messages=[shown("chat")], **fields).text == "Red"
        first, second = vision.events(script, "start")
        assert second["cached"] > len(first["prompt"])  # The cache's keys hold the image's hash.
