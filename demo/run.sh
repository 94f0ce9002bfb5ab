#!/bin/sh
# Pretrains a tiny encoder from raw text, exports it and fills in masks. It downloads nothing, and resumes if run again.
#   sh demo/run.sh FOLDER [key=value ...]
set -eu
here=$(dirname "$0")
out=$1
shift
mkdir -p "$out"
heading() { printf '\n== %s\n' "$1"; }

heading "Collecting text from Python's own documentation"
[ -f "$out/text.jsonl" ] || python "$here/collect_text.py" "$out/text.jsonl"

heading "Training a tokenizer"
[ -d "$out/tokenizer" ] ||
    megabpdec tokenizer "$out/text.jsonl" --kind wordpiece --vocab-size 2048 --lowercase --output "$out/tokenizer"

heading "Preprocessing"
[ -f "$out/data.idx" ] || megabpdec preprocess "$out/text.jsonl" --tokenizer "$out/tokenizer" --output "$out/data"

heading "Pretraining on 2 ranks"
# The demo always uses the CPU, so that it behaves the same however many GPUs the machine has.
CUDA_VISIBLE_DEVICES='' DS_ACCELERATOR=cpu deepspeed --num_gpus 2 --master_port "${PORT:-29500}" --log_level error \
    --module megabpdec train "$here/config.yaml" "data.train=$out/data" "run.dir=$out/run" "$@"

heading "Exporting"
# Remove the files of an earlier export. If the folder also holds other files, `export` stops with an error.
if grep -qs MegaBPDec "$out/model/README.md"; then
    (cd "$out/model" && rm -f README.md config.json model.safetensors tokenizer.json tokenizer_config.json vocab.txt)
fi
megabpdec export "$out/run" --output "$out/model"

heading "Filling in masks with transformers"
python "$here/fill_masks.py" "$out/model"
