# vLLM with the state plugin. From the repository's root: docker build -f deploy/vllm.Dockerfile -t vllm-with-state .
ARG VLLM_VERSION=v0.33.0
FROM vllm/vllm-openai:${VLLM_VERSION}
RUN --mount=type=bind,target=/source python3 -m pip install --no-cache-dir /source
