"""An altered bundle, as a folder or a zip, never verifies with other content."""

import io
import zipfile

from miraged.evidence.verdict import Status
from miraged.evidence.verify import Bundle
from tests.evidence.test_versions import TRUST, V1
from tests.fuzz.scratch import FOLDER, saved

_FILES = {path.name: path.read_bytes() for path in sorted((V1 / "bundle").iterdir())}
_NAMES = list(_FILES)


def _zipped(method):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in _FILES.items():
            archive.writestr(zipfile.ZipInfo(f"run/{name}"), content, method)
    return packed.getvalue()


# A zip, or the number of one file and what replaces it.
SEEDS = [
    *map(_zipped, (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)),
    *(bytes([number]) + content for number, content in enumerate(_FILES.values())),
]
WORDS = [b"null", b"1e999", b"-1", b"9" * 25, rb"\ud800", rb"\u0061", b'"a":1,', b"[]", b"{}"]


def _read(path):
    bundle = Bundle(path, TRUST)
    records = [record for batch in bundle.batches() for record in batch]
    return bundle.result, (records, bundle.policy, [run.id for run in bundle.result.runs])


_GENUINE = _read(V1 / "bundle")[1]


def check(data):
    if data and data[0] < len(_NAMES):
        for name, content in (_FILES | {_NAMES[data[0]]: data[1:]}).items():
            saved(content, f"bundle/{name}")
        result, content = _read(FOLDER / "bundle")
    else:
        result, content = _read(saved(data))
    assert result.status == Status.TAMPERED or content == _GENUINE
    assert result.headline and (result.reasons() or result.checked())
    return result.status == Status.VERIFIED
