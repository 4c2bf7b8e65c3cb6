#!/bin/sh
"exec" "${PYTHON:-python3}" "$0" "$@"
# Stage 2: the flags of `d3rlhf reward`, with the defaults in stage2.yaml.
# `deepspeed` runs this file as Python, to which the line above is only a string. A shell runs that line.
import sys

try:
    from training.cli import launch
except ImportError as error:
    sys.exit(f"error: {sys.executable} cannot import d3-rlhf ({error}). Activate its environment, or set PYTHON.")

sys.exit(launch("reward", __file__))
