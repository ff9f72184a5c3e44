# Any image with Python 3.10 or later, and pip. If it has torch, that is kept. See docs/deployment/docker.md.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# For a base without torch: "cpu", or a CUDA build such as "cu130".
ARG TORCH_BUILD=cpu
# For a mirror or a wheelhouse, such as "--no-index --find-links URL".
ARG PIP_OPTIONS=

# Jetson images point pip at indexes that have since gone.
ENV PIP_CONFIG_FILE=/dev/null PIP_INDEX_URL= PIP_EXTRA_INDEX_URL= PIP_CONSTRAINT= \
    PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore
USER root
WORKDIR /opt/hecopipe

# The pins keep pip from replacing torch, or the numpy that a base's torch was built against.
RUN python3 -m pip show --quiet torch 2>/dev/null || python3 -m pip install \
        --index-url "https://download.pytorch.org/whl/${TORCH_BUILD}" ${PIP_OPTIONS} "torch>=2.7,<3" \
    && python3 -m pip list --format=freeze | grep -iE '^(torch|numpy)==' > pins.txt

# The dependencies, by installing the package while it is empty.
COPY pyproject.toml ./
RUN touch README.md && python3 -m pip install --constraint pins.txt ${PIP_OPTIONS} .

COPY README.md ./
COPY proto proto
COPY services services
COPY clients clients
RUN python3 -m pip install --no-deps --force-reinstall ${PIP_OPTIONS} . \
    && groupadd --gid 10001 hecopipe \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home hecopipe \
    && install --directory --owner 10001 --group 10001 --mode 0770 /state /models /certs

# All that is written goes to /state, /models and /tmp. torch wants a name for any user id.
ENV HECOPIPE_STATE=/state HF_HOME=/models HOME=/tmp USER=hecopipe PYTHONUNBUFFERED=1 \
    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /state
ENTRYPOINT ["hecopipe"]
CMD ["--help"]
