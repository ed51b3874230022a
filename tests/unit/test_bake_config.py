import inspect

import pytest
from typer.main import get_command

from conceptserve.baking.config.settings import SETTINGS, BakeConfig
from conceptserve.bundle.origin import Origin
from conceptserve.bundle.recipe import Recipe
from conceptserve.cli import app
from conceptserve.core.errors import RecipeError
from conceptserve.core.records import Scope

RELEASED_FLAGS = """
--out --model --architecture --weights --weights-key --head --scores --labels --transform --size
--resize --mean --std --interpolation --value-range --colour-profiles --no-colour-profiles
--transform-input --no-transform-input --allow-low-accuracy --layer --concepts --words --classes
--images --photos --names --no-names --labeller --reference --traffic --familiar --discover
--no-discover --gallery --no-gallery --first-id --min-samples --seed --from --data --dry-run --ray
--store-gb --device --engine --threads
"""
RELEASED_KEYWORDS = """
model out recipe previous data architecture weights weights_key head scores labels transform
preprocessing transform_input allow_low_accuracy name layer output hold_norms embed_weights concepts
first_id words labeller classes images photos reference traffic familiar discover gallery seed
min_samples min_region names filters tcav detectors discovery edits device engine threads ray
store_gb progress
"""
CONFIG = BakeConfig(
    classes="train",
    layer="stage3",
    labels="labels.txt",
    preprocessing={"size": 64, "value_range": [0, 4095]},
    discovery={"photos": 7},
    traffic="last-month",
    gallery=True,
    threads=2,
)


def test_config_declares_scope_for_every_field():
    assert SETTINGS.keys() == BakeConfig.model_fields.keys()


def test_bake_command_has_every_released_flag_with_help():
    parameters = get_command(app).commands["bake"].params
    flags = {flag for option in parameters for flag in (*option.opts, *option.secondary_opts)}
    assert flags >= set(RELEASED_FLAGS.split())
    assert [option.name for option in parameters if not option.help] == []


def test_bake_accepts_released_keywords_and_rejects_unknown_keyword():
    from conceptserve import bake

    assert inspect.signature(bake).parameters.keys() >= set(RELEASED_KEYWORDS.split())
    with pytest.raises(TypeError, match="clases"):
        bake(out="unused", clases="train")


@pytest.mark.parametrize(
    ("scopes", "expected"),
    [
        (
            {Scope.DATA, Scope.ARCHITECTURE, Scope.WEIGHTS},
            ("labels.txt", "stage3", {"size": 64, "value_range": [0, 4095]}),
        ),
        (
            {Scope.DATA, Scope.ARCHITECTURE},
            (None, "stage3", {"size": 64, "value_range": [0, 4095]}),
        ),
        ({Scope.DATA}, (None, None, {"value_range": [0, 4095]})),
    ],
)
def test_select_scopes_resets_out_of_scope_settings(scopes, expected):
    inherited = CONFIG.select_scopes(scopes)
    assert (inherited.labels, inherited.layer, inherited.preprocessing) == expected
    assert (inherited.classes, inherited.gallery, inherited.threads) == (("train",), None, None)


def test_select_scopes_preserves_gallery_opt_out():
    assert BakeConfig(gallery=False).select_scopes({Scope.DATA}).gallery is False


def test_with_overrides_merges_tables_and_restores_defaults():
    config = CONFIG.with_overrides({"discovery": {"names": False}, "layer": "", "classes": [""]})
    assert (config.discovery.photos, config.discovery.names) == (7, False)
    assert (config.layer, config.classes) == (None, ())
    assert CONFIG.with_overrides({"drift_reference": "today"}).traffic is None
    assert CONFIG.with_overrides({"head": "Linear, relu"}).head == ("linear", "relu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"head": "linear,rleu"}, r"head\.1: Input should be 'linear'"),
        ({"tcav": {"drws": 1}}, r"tcav\.drws: unknown key"),
        ({"traffic": "a", "drift_reference": "b"}, "give one"),
    ],
)
def test_with_overrides_rejects_invalid_arguments(arguments, message):
    with pytest.raises(RecipeError, match=message):
        CONFIG.with_overrides(arguments)


def test_extract_paths_leaves_only_public_names_and_is_reversible():
    recipe = Recipe(
        model={"weights": "../secret/best.pt", "labels": "secret.txt"},
        concepts=["secret", "colours", "s3://bucket/parts", "/secret/patterns"],
        words=["everyday", "secret/words.txt"],
        classes=["secret", "file:///secret", "zip://a::/secret.zip", "https://host/a?key=secret"],
        images="secret/images",
        photos="secret/more",
        reference="secret/reference",
        familiar="secret/familiar",
        drift_reference="secret/today",
        labeller={"model": "/secret/siglip"},
    )
    public, origin = Origin().extract_paths(recipe)
    assert "secret" not in public.model_dump_json()
    assert [source.path for source in public.concepts[1:3]] == ["colours", "s3://bucket/parts"]
    assert public.words[0] == "everyday"
    assert origin.restore_paths(public) == recipe
    assert origin.extract_paths(public) == (public, origin)
