"""The commands of docs/tutorial.md, run verbatim."""

import json
import re
import runpy
import shlex
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from conceptserve import Explainer
from helpers import REPOSITORY, require_program, run_cli
from processes import Explorer, Gateway


@pytest.mark.figures
def test_tutorial_commands_bake_audit_repair_and_serve_model(tmp_path):
    docs = REPOSITORY / "docs"
    subprocess.run([sys.executable, docs / "tutorial/make_example.py"], cwd=tmp_path, check=True)
    blocks = re.findall(r"```sh\n(.*?)\n```", (docs / "tutorial.md").read_text(), re.S)
    commands = (shlex.split(block)[1:] for block in blocks)
    bake, verify, audit, explore, repair, compare, serve, curl = commands

    def run_json(*arguments, status=0):
        return json.loads(run_cli(*arguments, "--json", status=status, cwd=tmp_path).stdout)

    assert "100.0% (72 of 72 photos)" in run_cli(*bake, cwd=tmp_path).stderr
    assert re.search(r"Passed +yes", run_cli(*verify, cwd=tmp_path).stdout)
    finding = run_json(*audit, status=1)["findings"][0]
    assert (finding["kind"], finding["class"]) == ("shortcut", "cracked")
    assert "data:image/jpeg" in (tmp_path / "audit.html").read_text()
    with Explorer(*explore[1:], cwd=tmp_path) as explorer:
        concept = explorer.http.get(f"{explorer.url}api/concept/{finding['concept_id']}")
        assert concept.json()["patches"]

    assert run_json(*repair)["status"] == "repaired"
    files = sorted(tmp_path.glob("test/*/*.jpg"))
    results = Explainer.load(tmp_path / "repaired").explain(files)
    is_correct = np.equal([r.predictions[0].label for r in results], [f.parent.name for f in files])
    is_stamped = np.array([int(file.stem) % 2 == 1 for file in files])
    assert is_correct[is_stamped].mean() == pytest.approx(is_correct[~is_stamped].mean(), abs=0.05)
    run_cli("audit", "repaired", "test", "--fail-on", "shortcut", cwd=tmp_path)
    run_cli(*compare, cwd=tmp_path)
    with Gateway(*serve[1:], cwd=tmp_path) as server:
        curl = [part.replace("http://127.0.0.1:8080", server.url) for part in curl]
        result = json.loads(run_cli(*curl, executable=require_program("curl"), cwd=tmp_path).stdout)
    assert (result["predictions"][0]["label"], result["model"]["repaired"]) == ("sound", True)

    model = timm.create_model(
        "resnet18", num_classes=3, checkpoint_path=str(tmp_path / "repaired.pt")
    )
    transform = runpy.run_path(str(tmp_path / "my_transform.py"))["evaluation"]
    with torch.no_grad():
        expected_logits = model.eval()(transform(Image.open(tmp_path / "test/sound/1.jpg"))[None])[
            0
        ]
    served_logits = {
        prediction["index"]: prediction["logit"] for prediction in result["predictions"]
    }
    assert served_logits == pytest.approx(dict(enumerate(expected_logits.tolist())), abs=0.001)
