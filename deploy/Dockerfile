# One machine. From the repository's root: docker build -f deploy/Dockerfile -t llama-serve .
# On x86-64, PyPI's torch brings CUDA, NCCL and Triton, so the host needs only NVIDIA's driver.
FROM python:3.11-slim-bookworm

# The compiler stays: the cpu back end and Triton both compile at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# torch goes first, or a package that depends on it could pull in another release.
COPY requirements.txt /src/
RUN pip install --no-cache-dir "$(grep '^torch==' /src/requirements.txt)"
COPY . /src/
RUN pip install --no-cache-dir /src

# Models, compiled kernels and the database all lie in this user's home.
RUN useradd --create-home --home-dir /data --uid 1000 llama-serve
USER llama-serve
WORKDIR /data
VOLUME /data

EXPOSE 8080
HEALTHCHECK --start-period=30m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]
ENTRYPOINT ["llama-serve", "--host", "0.0.0.0"]
