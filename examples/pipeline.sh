#!/bin/sh
# Score a model on labelled images, look at one embedding, and export the model.
# Usage: sh examples/pipeline.sh LABELLED_FOLDER [MODEL]
set -eu
images=$1
model=${2:-facebook/dinov2-small}

# Scoring a stream: no file is written.
dino embed "$images" --model "$model" | dino knn-eval -k 1 -k 10

# Any program that prints paths can choose the images.
find "$images" -type f | sort | dino embed - --model "$model" | head -n 1 | cut -c 1-160

dino export "$model" --format hf -o exported --overwrite
