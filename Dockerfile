ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0
FROM ${VLLM_IMAGE}

ARG UV_NO_CACHE=1
USER root
WORKDIR /opt/turnstile
COPY pyproject.toml README.md LICENSE ./
COPY gateway gateway
COPY plugins plugins

# The override hides vLLM from the resolver, which might otherwise replace the image's build of it, or of torch.
RUN uv build --wheel \
    && echo 'vllm; sys_platform == "never"' > overrides.txt \
    && uv pip install --python "$(command -v python3)" --overrides overrides.txt dist/*.whl

# If the base image has an unsupported vLLM, fail the build now rather than the first pod later.
ARG TURNSTILE_ALLOW_UNTESTED_VLLM=false
RUN python3 -c 'from turnstile.launch import check_environment; check_environment()'

# The base image's own unprivileged user. PyTorch needs $USER if a platform picks an id with no passwd entry.
ENV HOME=/home/vllm USER=vllm
WORKDIR /home/vllm
USER 2000:0

EXPOSE 8000
ENTRYPOINT ["turnstile", "serve"]
