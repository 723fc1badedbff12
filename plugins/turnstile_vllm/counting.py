"""`POST /v1/responses/input_tokens`, which vLLM lacks."""

from typing import Any, Literal

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.renderers.inputs.preprocess import extract_prompt_len

from turnstile.errors import Refusal

router = APIRouter(tags=["responses"])


class InputTokens(BaseModel):
    object: Literal["response.input_tokens"] = "response.input_tokens"
    input_tokens: int


@router.post(
    "/v1/responses/input_tokens", dependencies=[Depends(validate_json_request)], response_model=InputTokens
)
async def count_input_tokens(request: ResponsesRequest, raw_request: Request) -> Any:
    """Count the prompt that this request would get from `/v1/responses`, stored history included."""
    if (count := getattr(raw_request.app.state, "count_input_tokens", None)) is None:
        raise Refusal("This server generates no text, so it has no prompt to count.")
    result = await count(request, raw_request)
    if isinstance(result, ErrorResponse):
        return JSONResponse(result.model_dump(mode="json", by_alias=True), result.error.code)
    return result


async def count(
    serving: OpenAIServingResponses, request: ResponsesRequest, raw_request: Request
) -> InputTokens | ErrorResponse:
    """Render the request as vLLM would, and count its prompt.

    It is called through `ResponseHooks.create`, which has added the stored history.
    """
    if error := await serving._check_model(request):
        return error
    rendered = await serving.online_renderer.render_responses(
        request, tool_server=serving.tool_server, skip_mm_cache=True
    )
    if isinstance(rendered, ErrorResponse):
        return rendered
    return InputTokens(input_tokens=extract_prompt_len(serving.model_config, rendered.engine_input))
