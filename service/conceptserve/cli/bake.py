"""The commands that write a bundle (`bake`, `teach`) and manage its data (`fetch`, `cache`)."""

import inspect
import re
import shlex
import textwrap
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Argument, BadParameter, Option

from conceptserve.analysis.document import Document, Table
from conceptserve.baking.config.settings import SETTINGS, BakeConfig, describe_setting
from conceptserve.cli import arguments as shared
from conceptserve.cli import terminal
from conceptserve.core.options import LoadOptions
from conceptserve.core.records import SettingKind

_FLAG_NAMES = {"previous": "--from"}
# Each of these flags sets the key of its name in the `preprocessing` table.
_PREPROCESSING_FLAGS: dict[str, tuple[type, str]] = {
    "size": (str, "The model's input, N or HxW. Images are squashed to it by default."),
    "resize": (str, "Resize the short side to N, or the image to HxW, then crop --size."),
    "mean": (str, "R,G,B from 0 to 1, or one value for greyscale."),
    "std": (str, "Like --mean."),
    "interpolation": (str, "bilinear, bicubic, nearest or lanczos."),
    "value_range": (str, "BLACK,WHITE in float and 16-bit files, such as 0,4095."),
    "colour_profiles": (bool, "Apply images' ICC profiles. Default: False."),
}
_SIZE_FLAGS = ("size", "resize")
_NUMERIC_FLAGS = (*_SIZE_FLAGS, "mean", "std", "value_range")


def bake(**settings: Any) -> None:
    """Learn a model's concepts, and write them to a bundle."""
    dry_run, names = settings.pop("dry_run"), settings.pop("names")
    if (out := settings["out"]) is None and not dry_run:
        raise BadParameter("give the bundle's output directory or URL", param_hint="--out")
    preprocessing = _parse_preprocessing({key: settings.pop(key) for key in _PREPROCESSING_FLAGS})
    settings["preprocessing"] = preprocessing or None
    settings["discovery"] = None if names is None else {"names": names}
    from conceptserve.baking import api, planning, preview

    if dry_run:
        mask_file = Path(f"{Path(out or 'bake').name}-masks.png")
        with terminal.open_progress() as progress, terminal.handle_write_errors(mask_file):
            plan = planning.create_plan(**settings, progress=progress)
            document = preview.build_preview(plan, mask_file)
        terminal.print_document(document, as_json=False)
        return
    with terminal.open_progress() as progress:
        bundle = api.bake(**settings, progress=progress)
    from conceptserve.baking.summary import describe_omitted_concepts, summarize_bake

    for line in describe_omitted_concepts(bundle):
        terminal.print_error(textwrap.shorten(line, 1000))
    terminal.print_line(f"{summarize_bake(bundle)} into {out}")


def _parse_preprocessing(flags: dict[str, object]) -> dict[str, object]:
    """Convert the preprocessing `flags` to a recipe's [model.preprocessing] table."""
    table = {name: value for name, value in flags.items() if value is not None}
    for name in table.keys() & _NUMERIC_FLAGS:
        is_size = name in _SIZE_FLAGS
        parts = re.split(r"\s*[x×,]\s*|\s+", str(table[name]).strip("[]() "))
        try:
            numbers = [int(part) if is_size else float(part) for part in parts]
        except ValueError:
            form = "N or HEIGHTxWIDTH" if is_size else "numbers with commas between them"
            raise BadParameter(f"write {form}", param_hint=f"--{name}".replace("_", "-")) from None
        table[name] = numbers[0] if is_size and len(numbers) == 1 else numbers
    if table.keys() & _SIZE_FLAGS:
        # As in torchvision's Resize, one number keeps the aspect ratio and two do not.
        resize = table.setdefault("resize", None)
        table["mode"] = "crop" if isinstance(resize, int) else "squash"
    return table


def _get_flag_type(name: str) -> Any:
    """Return the Typer type of the flag for the `BakeConfig` field `name`."""
    if SETTINGS[name].kind is SettingKind.PATHS:
        return list[str]
    annotation = BakeConfig.model_fields[name].annotation
    for candidate in (annotation, *get_args(annotation)):
        if candidate in (bool, int, float) or get_origin(candidate) is Literal:
            return candidate
    return str


def _create_option(
    name: str, flag_type: Any, description: str, minimum: float | None = None
) -> inspect.Parameter:
    declarations = [_FLAG_NAMES[name]] if name in _FLAG_NAMES else []
    option = Option(*declarations, help=description, min=minimum)
    return shared.create_parameter(name, Annotated[flag_type | None, option])


def _create_signature() -> inspect.Signature:
    """Return the signature of `bake`, with a flag for each field of `BakeConfig`."""
    parameters = []
    for name, setting in SETTINGS.items():
        description = describe_setting(name) + " Repeatable." * (setting.kind is SettingKind.PATHS)
        if name == "recipe":
            argument = Argument(help=description)
            parameters.append(shared.create_parameter(name, Annotated[Path | None, argument]))
        elif name == "preprocessing":
            parameters += [_create_option(key, *flag) for key, flag in _PREPROCESSING_FLAGS.items()]
        elif name == "discovery":
            description = "Name discovered concepts with the labeller. Default: True."
            parameters.append(_create_option("names", bool, description))
        elif setting.has_flag:
            constraints = BakeConfig.model_fields[name].metadata
            minimum = next((bound.ge for bound in constraints if hasattr(bound, "ge")), None)
            parameters.append(_create_option(name, _get_flag_type(name), description, minimum))
    dry_run = Option("--dry-run", help="Say what a bake would find.")
    parameters.append(shared.create_parameter("dry_run", Annotated[bool, dry_run], False))
    return inspect.Signature(parameters)


bake.__signature__ = _create_signature()  # type: ignore[attr-defined]


def teach(
    bundle: shared.BundleArgument,
    name: Annotated[str, Argument(metavar="NAME", help="What to call the concept.")],
    images: shared.ImagesArgument,
    out: Annotated[str, Option(help="The new bundle's folder or URL.")],
    category: Annotated[str, Option(help="Such as texture, object or scene.")] = "concept",
    find: Annotated[
        bool, Option("--find", help="The photos are unsorted: let the labeller find NAME in them.")
    ] = False,
    labeller: shared.LabellerOption = None,
    gallery: Annotated[
        bool | None, Option(help="Store the gallery and the example images [yes, except at a URL].")
    ] = None,
    as_json: shared.JsonOption = False,
    model: shared.ModelOption = None,
    device: shared.DeviceOption = "auto",
    engine: shared.EngineOption = "auto",
) -> None:
    """Add a concept to a bundle, from example photos.

    Give ten or more photos that the concept fills, or unsorted ones with --find.
    """
    from conceptserve.baking.revisions.teach import teach as teach_concept

    files = shared.list_image_files(images)
    load_options = LoadOptions(model=model, device=device, engine=engine)
    teach_bundle = partial(teach_concept, bundle, out=out, gallery=gallery, **load_options)
    with terminal.open_progress() as progress:
        result = teach_bundle(
            name, files, category=category, find=find, labeller=labeller, progress=progress
        )
    concept, nearest = result.concept, str(result.nearest.key)
    rows = [
        ("Examples", concept.samples),
        ("Reported when held out", result.reported_count),
        ("AUC against other photos, held out", concept.auc),
        ("Average precision", concept.average_precision),
        (f"Likeness to the nearest concept, {nearest}", result.likeness),
    ]
    data = concept.model_dump() | {"nearest": nearest, "likeness": result.likeness}
    data |= {"reported_count": result.reported_count, "summary": result.summary}
    table = Table(f"Taught {concept.key} to {out}", ("", ""), rows, result.summary)
    terminal.print_document(Document(table.title, data, [table]), as_json)


def fetch(
    folder: Annotated[Path, Argument(help="The folder to download into.")],
    only: Annotated[
        Literal["dtd", "coco"] | None, Option(help="Download just this data set.")
    ] = None,
    mirror: Annotated[str | None, Option(help="Download the same files from this URL.")] = None,
) -> None:
    """Download DTD and COCO val2017, to bake named concepts."""
    from conceptserve.sources.fetch import PUBLIC_DATASETS, fetch_dataset, write_recipe

    names = [only] if only else list(PUBLIC_DATASETS)
    for name in names:
        terminal.print_error(PUBLIC_DATASETS[name].terms)
    with terminal.open_progress() as progress:
        for name in names:
            fetch_dataset(name, folder, progress.stage, mirror)
    recipe = shlex.quote(str(write_recipe(folder)))
    terminal.print_line(f"Ready. Next: conceptserve bake {recipe} --model MODEL --out BUNDLE")


def cache(clear: Annotated[bool, Option("--clear", help="Delete all of it.")] = False) -> None:
    """Show or clear what is kept on disk to save time."""
    from conceptserve.core.storage import disk_cache

    if clear:
        disk_cache.clear_cache()
    directory = disk_cache.get_cache_directory()
    rows = [
        (description, round(disk_cache.measure_size(directory / name) / 1e6))
        for name, description in disk_cache.CACHE_DIRECTORIES.items()
    ]
    terminal.print_table(Table(str(directory), ("Contents", "MB"), rows))
