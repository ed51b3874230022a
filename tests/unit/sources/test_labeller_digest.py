import hashlib
import json

from conceptserve.core.options import Runtime
from conceptserve.core.progress import QuietProgress
from conceptserve.sources.labeller.model import Labeller


def test_labeller_digest_is_equal_in_hub_cache_and_local_copy(tmp_path):
    (blob := tmp_path / "blobs" / hashlib.sha256(b"a").hexdigest()).parent.mkdir()
    blob.write_bytes(b"a")
    digests = []
    for name, weights in (("snapshot", None), ("copy", b"a"), ("other", b"b")):
        (directory := tmp_path / name).mkdir()
        (directory / "config.json").write_text(json.dumps({"model_type": "siglip"}))
        (directory / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 8}}))
        file = directory / "model.safetensors"
        file.write_bytes(weights) if weights else file.symlink_to(blob)
        digests.append(Labeller.open(str(directory), Runtime(), QuietProgress()).digest)
    assert digests[0] == digests[1] != digests[2]
