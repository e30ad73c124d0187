# From the top of the checkout: docker build -f launch/Dockerfile --build-arg ACCELERATOR=tpu -t IMAGE .
FROM python:3.12-slim

# tpu or gpu. JAX's wheels bring CUDA with them, so the node needs only NVIDIA's driver.
ARG ACCELERATOR=tpu

WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY jaxdialog jaxdialog
COPY configs configs
RUN case "$ACCELERATOR" in \
      tpu) extra=tpu ;; \
      gpu) extra=cuda ;; \
      *) echo "ACCELERATOR must be tpu or gpu." >&2; exit 1 ;; \
    esac && pip install --no-cache-dir ".[$extra,gcs]"

# GKE mounts the driver at /usr/local/nvidia.
ENV JAXDIALOG_EXPECT=$ACCELERATOR PYTHONUNBUFFERED=1 LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /work

# No shell in between, so that SIGTERM reaches the trainer.
ENTRYPOINT ["jaxdialog"]
CMD ["--help"]
