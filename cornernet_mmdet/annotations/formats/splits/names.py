"""Parsing of the split that a directory name, a file name or a field value denotes."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

_WORDS_BY_SPLIT = dict(
    train='train training',
    val='val valid validation validate minival eval evaluation dev',
    test='test tests testing holdout heldout unseen',
)
_SPLIT_BY_WORD = {word: split for split, words in _WORDS_BY_SPLIT.items() for word in words.split()}
# These accompany a split word without changing its meaning, as in `obj_test_data` and `instances_val2017`.
_GENERIC_WORDS = frozenset(
    {'set', 'sets', 'split', 'subset', 'data', 'dataset', 'image', 'images', 'img', 'imgs', 'photos', 'frames'}
    | {'label', 'labels', 'annotation', 'annotations', 'instances', 'bbox', 'obj', 'coco', 'list'}
)
_JOINED_WORDS = re.compile(rf'\b({"|".join(_SPLIT_BY_WORD)})({"|".join(sorted(_GENERIC_WORDS))})\b')
_TWO_WORD_HOLDOUT = re.compile(r'\b(hold|held) out\b')
# Compound nouns that contain a split word but describe the image content.
_COMPOUND_NOUNS = re.compile(
    r'\btest (tube|strip|kit|plate|pattern|chart|card|track|rig|bench|drive|flight|paper)(e?s)?\b'
    r'|\b(blood|covid|rapid|antigen|pregnancy|urine|crash|drop|stress|tensile) tests?\b'
    r'|\btrain (station|track|wagon|wheel)s?\b'
)
_TRAINVAL_WORDS = ('trainval', 'trainvalid', 'trainvalidation')
_NEGATIONS = frozenset({'no', 'non', 'not'})
#: A field with one of these words in its name may hold a split or something else: `dataset` may be `val` or `coco`.
SPLIT_FIELD_WORDS = frozenset(
    {'split', 'subset', 'set', 'dataset', 'datasplit', 'partition', 'phase', 'stage', 'fold', 'usage', 'purpose'}
    | {'source', 'folder', 'directory'}
)
#: The words that precede a split's name in the name of a boolean field, such as `is_val`.
FLAG_PREFIXES = frozenset({'is', 'in', 'for', 'use'})
#: A config key or list file with one of these names must refer to images. Other names, such as `holdout` or
#: `test_size`, define a split only if they do.
STANDARD_SPLIT_NAMES = ('train', 'training', 'val', 'valid', 'validation', 'test', 'testing')


class SplitName(NamedTuple):
    """A parsed name that denotes a split."""

    split: str  # 'train', 'val' or 'test'
    is_exact: bool  # true for `test_images2`; false for `night_test`, whose other words may change the meaning


def extract_words(text: Path | str) -> list[str]:
    """Return the runs of ASCII letters in ``text``, in lower case. Unlike in ``tokenize_name``, none is subdivided."""
    return re.findall('[a-z]+', str(text).lower())


def tokenize_name(name: str) -> list[str]:
    """Split ``name`` into lower-case words, at non-letters, in camel case and in joined words such as ``testset``."""
    text = ' '.join(re.findall(r'[^\W\d_]+', re.sub('(?<=[a-z])(?=[A-Z])', ' ', name))).lower()
    return _JOINED_WORDS.sub(r'\1 \2', _TWO_WORD_HOLDOUT.sub(r'\1out', text)).split()


@functools.lru_cache(maxsize=4096)
def parse_split_name(name: str) -> SplitName | None:
    """Return the split that one path component or field value denotes.

    The result is ``None`` if ``name`` has no split word (``contest``), has one only within a compound noun
    (``test_tubes``), or denotes a union with train (``train_val``, ``train_test_split``).
    """
    tokens = tokenize_name(name)
    is_exact = all(token in _SPLIT_BY_WORD or token in _GENERIC_WORDS for token in tokens)
    if not is_exact:  # `dev` is too common with other meanings: `dev_board`, `web-dev`
        tokens = [token for token in _COMPOUND_NOUNS.sub('', ' '.join(tokens)).split() if token != 'dev']
    split_words = [token for token in tokens if token in _SPLIT_BY_WORD]
    splits = {_SPLIT_BY_WORD[word] for word in split_words}
    if 'train' in splits and tokens[0] in _NEGATIONS:
        return SplitName('test', is_exact=False)
    if 'train' in splits and not {'val', 'valid', 'validation', 'test'}.isdisjoint(split_words):
        return None
    for split in ('test', 'val', 'train'):
        if split in splits:
            return SplitName(split, is_exact)
    return None


def find_split_in_path(relative_path: Path | str) -> str | None:
    """Return the split that the innermost matching path component denotes. To assign images, use ``assign_splits``."""
    components = reversed(re.split(r'[/\\]', str(relative_path)))
    return next((split_name.split for split_name in map(parse_split_name, components) if split_name), None)


def is_generic_name(name: str) -> bool:
    """Return whether ``name`` has no distinguishing word, like ``images``, ``default`` and ``trainval``."""
    tokens = tokenize_name(name)
    return bool(tokens) and all(
        token in _GENERIC_WORDS or token in _SPLIT_BY_WORD or token in ('default', 'trainval') for token in tokens
    )


def is_dev_name(name: str) -> bool:
    """Return whether ``dev`` is the only split word in ``name``. It may then denote an environment, like ``prod``."""
    return {token for token in tokenize_name(name) if token in _SPLIT_BY_WORD} == {'dev'}


def is_batch_name(value: str) -> bool:
    """Return whether a split field's ``value`` has no split word, like ``batch1``.

    Such a value is accepted only if all images share it.
    """
    return bool(value.strip()) and {*_SPLIT_BY_WORD, 'default', *_TRAINVAL_WORDS}.isdisjoint(tokenize_name(value))


def parse_declared_split(value: str) -> str | None:
    """Parse the value of a field that holds only splits. Return ``None`` if it is blank or ``default``.

    Raises:
        ValueError: If ``value`` is unknown. It may denote evaluation data, so it cannot default to train.
    """
    joined_words = ''.join(tokenize_name(value))
    if not value.strip() or joined_words == 'default':  # CVAT's subset for tasks that have none
        return None
    if joined_words in _TRAINVAL_WORDS:
        return 'train'
    split_name = parse_split_name(value)
    # "Development set" means the validation data in some disciplines and the training data in others.
    if split_name is None or joined_words == 'dev':
        raise ValueError(f'the split {value!r} is not train, val or test. Replace it with one of those.')
    return split_name.split
