#!/bin/sh
# Measures all that docs/performance.md shows, into a folder of JSON records.
set -eu
records=${1:-$(dirname "$0")/records}

record() {
    name=$1
    shift
    python -m portable_fusions "$@" --json >"$records/$name.tmp"
    mv "$records/$name.tmp" "$records/$name.json"
}

record flux2-klein-4b-1024 compare flux2-klein-4b --inductor --profile --cold
record flux2-klein-4b-512 compare flux2-klein-4b --inductor --profile --size 512 --rounds 8
for model in flux2-dev flux1-dev sd3.5-large qwen-image wan2.1-14b; do
    record "$model" compare "$model" --inductor --profile --blocks 4 --rounds 2
done
record ops bench
