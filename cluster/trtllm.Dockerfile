# Beamline on NVIDIA's TensorRT-LLM image: a server by itself, or a node of a Ray cluster.
#   docker build -f cluster/trtllm.Dockerfile -t beamline-trtllm .
#   docker run --gpus all --ipc host -p 127.0.0.1:8000:8000 beamline-trtllm
# This image has not been built or run: see docs/engines.md.
FROM nvcr.io/nvidia/tensorrt-llm/release:1.2.1

# The image has Open MPI, so beamline[mpi] stays out. Naming the extra `trtllm` holds pip to
# TensorRT-LLM's pins, which admit no Ray later than this. A cluster's nodes all need the same Ray.
# trtllm-constraints.txt is not used here: it would replace NVIDIA's own build of torch.
COPY pyproject.toml README.md LICENSE /tmp/beamline/
COPY serve_app /tmp/beamline/serve_app
RUN pip install --no-cache-dir '/tmp/beamline[trtllm]' 'tensorrt-llm==1.2.1' 'ray[serve]==2.55.1' \
    && rm -rf /tmp/beamline

WORKDIR /opt/beamline
COPY configs configs
COPY cluster/start-node cluster/run-haproxy cluster/ray.env cluster/

EXPOSE 8000
CMD ["beamline", "serve", "--engine", "trtllm", "--host", "0.0.0.0"]
