#!/bin/sh
# Measures all that the tables of docs/performance.md show, into a folder of JSON records.
# Run it from the repository's root. With less memory than an H200 has, lower each --at-once.
set -eu
records=${1:-$(dirname "$0")/records}

record() {
    name=$1
    shift
    python -m portable_fusions "$@" --json >"$records/$name.tmp"
    mv "$records/$name.tmp" "$records/$name.json"
}

census() {
    name=$1
    shift
    python -m benchmarks.census "$records/$name.json" --commit "$(git rev-parse --short HEAD)" "$@"
}

census census --at-once 16 --contenders patched inductor
census replay --at-once 16 --contenders patched graphs
census graphs --limit 600 --contenders graphs reduce-overhead \
    --models sd15-unet sdxl-unet t5-xxl clip-l-text bert-sentence flux2-klein-4b-512
census decoding --at-once 3 --contenders graphs --models qwen3-30b-a3b-decoding gpt-oss-20b-decoding \
    qwen3-vl-8b-decoding qwen3.5-9b-decoding whisper-large-v3-decoding whisper-large-v3-turbo-decoding
python -m benchmarks.first_calls "$records/first-calls.json" --at-once 3
record flux2-klein-4b-512 compare flux2-klein-4b --inductor --profile --size 512 --rounds 8
record flux2-klein-4b-1024 compare flux2-klein-4b --inductor --profile
record flux2-klein-4b-lora compare flux2-klein-4b --lora 16
record flux2-klein-4b-pipeline compare flux2-klein-4b --prompt lighthouse
(
    export PORTABLE_FUSIONS_REGISTRY=xpu
    record xpu-registry compare flux2-klein-4b --profile
)
record llama3-8b-prefill compare llama3-8b --batches 1 --tokens-in 4096 --tokens-out 1 --rounds 8
for model in llama3-8b qwen3-0.6b; do
    record "$model" compare "$model" --batches 1 --rounds 1
    record "$model-graphs" compare "$model" --graphs --static --batches 1 --rounds 2
done
record linear bench linear_swiglu --no-peers --rows 1 2 4 8 --weights 3072x1024 6912x1536 \
    11008x4096 14336x4096 13824x5120 16384x6144 1024x4096 512x8192
record ops bench
python "$(dirname "$0")/stability.py" >"$records/stability.tmp"
mv "$records/stability.tmp" "$records/stability.json"
