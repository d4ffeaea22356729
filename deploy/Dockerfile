# From the repository's root:
#   docker build -f deploy/Dockerfile -t kvroute:0.1.0 .                    router, publisher and load generator
#   docker build -f deploy/Dockerfile -t kvroute:0.1.0-gpu --target gpu .   those on vLLM's image, for `kvroute up`
#   docker build -f deploy/Dockerfile -t kvroute:0.1.0-cpu --target cpu .   those with vLLM for a CPU trial
ARG PYTHON_IMAGE=python:3.15-slim
# vLLM has no build for a later one.
ARG CPU_PYTHON_IMAGE=python:3.14-slim
ARG VLLM_VERSION=0.36.0

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM vllm/vllm-openai:v${VLLM_VERSION} AS gpu
# The image's own Python is too old for kvroute, which finds vLLM on the PATH.
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    UV_PYTHON_INSTALL_DIR=/opt/kvroute-python uv venv --python 3.14 /opt/kvroute \
    && uv pip install --python /opt/kvroute/bin/python --no-cache --compile-bytecode /wheel/*.whl \
    && ln -s /opt/kvroute/bin/kvroute* /usr/local/bin/
# A named volume takes its owner from the folder that it covers.
RUN install -d -o 2000 -g 0 -m 775 /home/vllm/.cache
USER 2000:0
ENV HOME=/home/vllm
WORKDIR /home/vllm
EXPOSE 8000 29000
ENTRYPOINT ["kvroute"]
CMD ["up", "--help"]

FROM ${CPU_PYTHON_IMAGE} AS cpu
ARG VLLM_VERSION
# The same steps as install_cpu in scripts/setup.sh.
RUN --mount=source=scripts/cpu_requirements.py,target=/cpu_requirements.py \
    --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch==2.13.0 \
    && pip install --no-cache-dir --no-deps vllm==${VLLM_VERSION} \
    && python /cpu_requirements.py >/tmp/requirements.txt \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt "$(echo /wheel/*.whl)[otel]" \
    && pip uninstall --yes triton
RUN useradd --uid 10001 --user-group --create-home kvroute
USER 10001:10001
WORKDIR /home/kvroute
EXPOSE 30000 29000
ENTRYPOINT ["kvroute"]
CMD ["serve", "--help"]

FROM ${PYTHON_IMAGE} AS router
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(echo /wheel/*.whl)[otel]"
RUN useradd --uid 10001 --user-group --create-home kvroute
USER 10001:10001
WORKDIR /home/kvroute
EXPOSE 30000 29000
ENTRYPOINT ["kvroute"]
CMD ["serve", "--help"]
