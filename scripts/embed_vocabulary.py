"""Write artifacts/everyday.safetensors: the default labeller's embeddings of the built-in words.

    .venv/bin/python scripts/embed_vocabulary.py [IMAGE_DIRECTORY ...]

The labels of the default bundle, which are ImageNet's, are embedded too. Given directories of
generic images, it also recomputes the mean image embedding.
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

from conceptserve.bundle.storage import open_bundle
from conceptserve.core.options import Runtime
from conceptserve.core.progress import QuietProgress
from conceptserve.core.threads import map_ordered
from conceptserve.engines.hardware import count_cpus
from conceptserve.images.files import find_files
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.preprocessor import preprocess_exact
from conceptserve.methods.annotation.words import compute_embedding_center
from conceptserve.sources.labeller import vocabulary
from conceptserve.sources.labeller.class_synonyms import get_label_phrase
from conceptserve.sources.labeller.model import BUILTIN_EMBEDDINGS_FILENAME, Labeller, LabellerInput

labeller = Labeller.open(vocabulary.DEFAULT_LABELLER, Runtime(), QuietProgress())


def embed_image(file):
    window, _ = preprocess_exact(file, Preprocessing(resize=256))
    return labeller.embed_regions([LabellerInput.from_window(window)])[0]


files = [file for directory in sys.argv[1:] for file in find_files(Path(directory))]
embeddings = list(map_ordered(embed_image, files, count_cpus()))
center = compute_embedding_center(embeddings) if embeddings else labeller.center
phrases = [word.phrase for word in vocabulary.load_builtin_words()]
phrases = list(
    dict.fromkeys([*phrases, *map(get_label_phrase, open_bundle().manifest.model.labels)])
)
texts = labeller.embed_texts(phrases, QuietProgress()).astype(np.float16)
metadata = {"labeller": labeller.digest, "phrases": json.dumps(phrases)}
data = safetensors.numpy.save({"texts": texts, "centre": center}, metadata)
vocabulary.get_artifact_path(BUILTIN_EMBEDDINGS_FILENAME).write_bytes(data)
