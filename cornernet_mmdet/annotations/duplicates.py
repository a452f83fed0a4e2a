"""Finding duplicate images, in time linear in the number of images."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..image_io.decoding import decode_image
from ..utils.errors import InputError
from ..utils.fileio import compute_file_digest
from .fingerprints import Fingerprint, get_fingerprints, is_duplicate

# Each image is compared in full with this many candidates, those with the nearest thumbnails.
_CANDIDATE_COUNT = 2
# Candidates come from the image's own block and two blocks to either side, in the order of Fingerprint.sort_key. This
# bounds the work per image.
_BLOCK_SIZE = 1024


class _Entry(NamedTuple):
    path: str  # as the caller gave it, whereas Fingerprint.path is absolute
    fingerprint: Fingerprint


def _get_file_size(path: str) -> int:
    """Return 0 for a missing file."""
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _has_multiple_colors(path: str) -> bool:
    try:
        pixels = decode_image(path)
    except InputError:  # validation reports the file
        return False
    return bool((pixels != pixels[0, 0]).any())


def find_exact_duplicates(query_paths: Sequence[str], reference_paths: Sequence[str]) -> dict[str, str]:
    """Map each query to a reference that is the same file or a byte-for-byte copy, if there is one.

    Files are read only if their sizes match. Copies of a single-color image do not count as duplicates.
    """
    references_by_size = defaultdict(list)
    for path in reference_paths:
        references_by_size[_get_file_size(path)].append(path)
    references_by_size.pop(0, None)
    size_by_query = {path: size for path in query_paths if (size := _get_file_size(path)) in references_by_size}
    references = [path for size in set(size_by_query.values()) for path in references_by_size[size]]

    reference_by_real_path = {os.path.realpath(path): path for path in references}
    duplicates = {}
    for path in size_by_query:
        if reference := reference_by_real_path.get(os.path.realpath(path)):
            duplicates[path] = reference

    if remaining_queries := [path for path in size_by_query if path not in duplicates]:
        reference_by_digest = {compute_file_digest(path): path for path in references}
        for path in remaining_queries:
            reference = reference_by_digest.get(compute_file_digest(path))
            if reference and _has_multiple_colors(path):
                duplicates[path] = reference
    return duplicates


def _build_entries(paths: Sequence[str]) -> tuple[_Entry, ...]:
    """Return an entry for each fingerprint of each path, sorted by ``sort_key``."""
    entries = [
        _Entry(path, fingerprint)
        for path, fingerprints in zip(paths, get_fingerprints(paths), strict=True)
        for fingerprint in fingerprints
    ]
    return tuple(sorted(entries, key=lambda entry: entry.fingerprint.sort_key))


def _stack_thumbnails(entries: Sequence[_Entry]) -> NDArray[np.float32]:
    """Return ``[N, 1024]`` values from -128 to 127, whose dot products are integers that float32 holds exactly."""
    return np.stack([entry.fingerprint.thumbnail for entry in entries], dtype=np.float32) - 128


def _iterate_ascending(values: NDArray[np.int32]) -> Iterator[int]:
    """Yield the indices of ``values`` in ascending order of value, without a full sort. This overwrites ``values``."""
    for _ in range(len(values)):
        index = int(values.argmin())
        yield index
        values[index] = np.iinfo(np.int32).max


@functools.lru_cache(maxsize=8)  # a training run repeats these searches for its config and for each of its datasets
def _match_entries(queries: tuple[_Entry, ...], references: tuple[_Entry, ...]) -> list[tuple[str, str]]:
    """Return (query path, reference path) pairs of different paths that hold the same image."""
    if not references:
        return []
    pairs = []
    reference_keys = [entry.fingerprint.sort_key for entry in references]
    query_keys = [entry.fingerprint.sort_key for entry in queries]
    block_indices = (np.searchsorted(reference_keys, query_keys) // _BLOCK_SIZE).tolist()
    for block_index, block in itertools.groupby(zip(block_indices, queries, strict=True), lambda pair: pair[0]):
        window = references[max(block_index - 2, 0) * _BLOCK_SIZE : (block_index + 3) * _BLOCK_SIZE]
        thumbnails = _stack_thumbnails(window)
        squared_norms = (thumbnails**2).sum(1).astype(np.int32)
        for batch in itertools.batched((query for _, query in block), _BLOCK_SIZE):
            # The squared distance minus the query's squared norm, which does not affect the order.
            distances = squared_norms - 2 * (_stack_thumbnails(batch) @ thumbnails.T).astype(np.int32)
            for query, query_distances in zip(batch, distances, strict=True):
                neighbors = (window[index] for index in _iterate_ascending(query_distances))
                candidates = (neighbor for neighbor in neighbors if neighbor.path != query.path)
                for candidate in itertools.islice(candidates, _CANDIDATE_COUNT):
                    if is_duplicate(query.fingerprint, candidate.fingerprint):
                        pairs.append((query.path, candidate.path))
    return pairs


def find_duplicates(query_paths: Sequence[str], reference_paths: Sequence[str]) -> dict[str, str]:
    """Map each query to a reference that is an exact, re-encoded or resized copy, if there is one."""
    duplicates = find_exact_duplicates(query_paths, reference_paths)
    remaining_paths = [path for path in query_paths if path not in duplicates]
    if remaining_paths and reference_paths:
        queries = _build_entries(remaining_paths)
        references = _build_entries(reference_paths)
        # Both directions are searched, because a similar image can be nearer to the original than its copy is.
        reverse_pairs = [(query, reference) for reference, query in _match_entries(references, queries)]
        for query, reference in _match_entries(queries, references) + reverse_pairs:
            duplicates.setdefault(query, reference)
    return {path: duplicates[path] for path in query_paths if path in duplicates}


def find_duplicate_pairs(paths: Sequence[str]) -> list[tuple[str, str]]:
    """Return pairs of ``paths`` that hold the same image. For many copies of one image, only some pairs are listed."""
    entries = _build_entries(paths)
    return list(_match_entries(entries, entries))
