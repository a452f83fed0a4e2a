"""The metadata of an exported file, including the digest that identifies it as an unmodified export."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ..inference.backends import DEFAULT_SCORE_THR
from ..inference.backends.onnx import MAX_BOXES_KEY
from ..spec import SPEC_KEY, ModelSpec

_PRODUCER_NAME = 'pytorch'
_DIGEST_KEY = 'sha256'


def set_metadata(model: onnx.ModelProto, spec: ModelSpec, max_box_limit: int) -> None:
    """Store the producer name, ``spec`` and the graph's highest box limit in ``model``."""
    # These keys duplicate parts of the spec, for programs that read the file without this package.
    score_thr = spec.score_thr or DEFAULT_SCORE_THR
    metadata = dict(classes=json.dumps(spec.classes), score_thr=str(score_thr), channel_order='BGR')
    if spec.pixel_range:
        metadata['pixel_range'] = json.dumps(spec.pixel_range)
    if spec.tiling:
        metadata['tiling'] = json.dumps(asdict(spec.tiling))
    metadata |= {MAX_BOXES_KEY: str(max_box_limit), SPEC_KEY: json.dumps(spec.to_dict())}
    model.producer_name = _PRODUCER_NAME
    onnx.helper.set_model_props(model, metadata)


def serialize_with_digest(model: onnx.ModelProto) -> bytes:
    """Append the SHA-256 of the serialized ``model`` to its metadata, and serialize the result."""
    digest = hashlib.sha256(model.SerializeToString()).hexdigest()
    model.metadata_props.add(key=_DIGEST_KEY, value=digest)
    return model.SerializeToString()


def is_unmodified_export(path: Path) -> bool:
    """Return whether ``cornernet export`` wrote the file, and no program has modified it since."""
    content = path.read_bytes()
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        return False
    keys = {entry.key for entry in model.metadata_props}
    if _DIGEST_KEY in keys:
        del model.metadata_props[-1]
        return serialize_with_digest(model) == content
    # Without a digest, rely on the producer name. Most programs that modify a graph, such as quantizers, replace it.
    return model.producer_name == _PRODUCER_NAME and {'classes', 'score_thr'} <= keys
