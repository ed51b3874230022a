"""Downloading public concept data from its publishers."""

import hashlib
import json
import shutil
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import httpx

from conceptserve.core.errors import DataError
from conceptserve.core.progress import StageCallback


@dataclass(frozen=True)
class RemoteArchive:
    url: str
    member: str
    """The file or directory to extract."""
    destination: str
    """The path of the extracted member, relative to the data directory."""
    md5: str | None = None


@dataclass(frozen=True)
class PublicDataset:
    terms: str
    category: str
    archives: tuple[RemoteArchive, ...]


_DTD_URL = "https://www.robots.ox.ac.uk/~vgg/data/dtd"
_DTD_MD5 = "fff73e5086ae6bdbea199a49dfb8a4c1"
_COCO_URL = "http://images.cocodataset.org"
PUBLIC_DATASETS = {
    "dtd": PublicDataset(
        "The Describable Textures Dataset (Cimpoi et al. 2014) is offered for research purposes: "
        f"{_DTD_URL}/",
        "texture",
        (RemoteArchive(f"{_DTD_URL}/download/dtd-r1.0.1.tar.gz", "dtd/images", "dtd", _DTD_MD5),),
    ),
    "coco": PublicDataset(
        "COCO's labels are under CC BY 4.0, and each photo is under its owner's terms on Flickr: "
        "https://cocodataset.org/#termsofuse",
        "object",
        (
            RemoteArchive(f"{_COCO_URL}/zips/val2017.zip", "val2017", "coco/val2017"),
            RemoteArchive(
                f"{_COCO_URL}/annotations/annotations_trainval2017.zip",
                "annotations/instances_val2017.json",
                "coco/annotations/instances_val2017.json",
            ),
        ),
    ),
}


def fetch_dataset(
    name: str, directory: Path, stage: StageCallback, mirror: str | None = None
) -> None:
    """Download the data set `name` into `directory`, from its publisher or from the URL `mirror`.

    Existing files are kept, and an interrupted download resumes.
    """
    for archive in PUBLIC_DATASETS[name].archives:
        if (directory / archive.destination).exists():
            continue
        file = directory / ".downloads" / archive.url.rpartition("/")[2]
        url = f"{mirror.rstrip('/')}/{file.name}" if mirror else archive.url
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            _download_file(url, file, stage)
            _unpack_archive(file, archive, directory, verify=mirror is None)
        except (httpx.HTTPError, OSError) as error:
            raise DataError(f"Cannot fetch {url}: {error}. Run it again to resume.") from error


def write_recipe(directory: Path) -> Path:
    """Write a recipe for the data sets in `directory`, unless one exists, and return its path."""
    names = [name for name in PUBLIC_DATASETS if (directory / name).exists()]
    entries = [f'{{ path = "{n}", category = "{PUBLIC_DATASETS[n].category}" }}' for n in names]
    stem = "recipe" if len(names) == len(PUBLIC_DATASETS) else "-".join(names)
    path = directory / f"{stem}.toml"
    if not path.exists():
        path.write_text(f"concepts = [{', '.join([*entries, json.dumps('colours')])}]\n")
    return path


def _download_file(url: str, file: Path, stage: StageCallback) -> None:
    validator_file = file.with_name(f"{file.name}.version")
    offset = file.stat().st_size if file.exists() and validator_file.exists() else 0
    headers = {"Accept-Encoding": "identity"}
    if offset and (validator := validator_file.read_text()):
        # If the validator no longer matches, the server sends the full file (RFC 9110, 13.1.5).
        headers |= {"Range": f"bytes={offset}-", "If-Range": validator}
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        response.raise_for_status()
        is_resumed = response.status_code == httpx.codes.PARTIAL_CONTENT
        advance = stage(file.name, int(response.headers.get("content-length", 0)))
        validator = response.headers.get("etag") or response.headers.get("last-modified", "")
        with file.open("ab" if is_resumed else "wb") as output:
            validator_file.write_text(validator)
            for chunk in response.iter_raw():
                advance(output.write(chunk))


def _unpack_archive(file: Path, archive: RemoteArchive, directory: Path, verify: bool) -> None:
    staging = file.with_name("unpacked")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        if verify and archive.md5:
            with file.open("rb") as data:
                if hashlib.file_digest(data, "md5").hexdigest() != archive.md5:
                    raise EOFError(f"its MD5 checksum is not {archive.md5}")
        _extract_member(file, archive.member, staging)
        if not (staging / archive.member).exists():
            raise EOFError(f"it does not contain {archive.member}")
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error) as error:
        shutil.rmtree(file.parent)
        raise DataError(f"{file.name} is damaged ({error}) and was removed: fetch again.") from None
    (directory / archive.destination).parent.mkdir(parents=True, exist_ok=True)
    (staging / archive.member).rename(directory / archive.destination)
    shutil.rmtree(file.parent)


def _extract_member(file: Path, member: str, directory: Path) -> None:
    """Extract the regular files under `member` in the archive `file`, only into `directory`."""
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as archive:
            archive.extractall(directory, [n for n in archive.namelist() if n.startswith(member)])
        return
    root = (directory / member).resolve()
    with tarfile.open(file) as tar:
        files = filter(tarfile.TarInfo.isfile, tar)
        entries = (e for e in files if (directory / e.name).resolve().is_relative_to(root))
        tar.extractall(directory, entries, filter="data")
