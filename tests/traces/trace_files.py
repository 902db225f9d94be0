"""Takes the JSON document out of a trace, and puts another in."""

import json

import safetensors.numpy

KEY = "stillsame-trace"


def document_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()[KEY])


def rewritten(path, document, original):
    safetensors.numpy.save_file(safetensors.numpy.load_file(original), path, {KEY: json.dumps(document)})
    return path
