#!/usr/bin/env bash
# Usage: dist_launch.sh TOOL PROCESSES [ARGUMENT...]
# Reads NNODES, NODE_RANK, MASTER_ADDR and PORT, as MMDetection's scripts do, and PYTHON.
set -euo pipefail
tools=$(cd "$(dirname "$0")" && pwd)
python=python
if [[ -z ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} && -x $tools/../.venv/bin/python ]]; then
  python=$tools/../.venv/bin/python
fi

PYTHONPATH=$tools/..${PYTHONPATH:+:$PYTHONPATH} exec "${PYTHON:-$python}" -m cornernet_mmdet.training.torchrun \
  --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
  --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
  --nproc-per-node "$2" "$tools/$1.py" --launcher pytorch "${@:3}"
