"""A deprecation warning fails the tests if it is attributed to this repository."""

import warnings

import pytest

CATEGORIES = [DeprecationWarning, PendingDeprecationWarning, FutureWarning, UserWarning]  # torch uses all four


def emit_warning(category, module, message='old_name is deprecated'):
    warnings.warn_explicit(message, category, f'{module}.py', 1, module)


@pytest.mark.parametrize(
    'module', ['cornernet_mmdet', 'cornernet_mmdet.inference.video.video_io', 'benchmarks.speed', __name__]
)
@pytest.mark.parametrize('category', CATEGORIES)
def test_deprecation_warning_in_repository_is_error(category, module):
    with pytest.raises(category):
        emit_warning(category, module)


def test_upstream_deprecation_warning_is_shown_unless_listed():
    with warnings.catch_warnings(record=True) as records:
        emit_warning(DeprecationWarning, 'mmengine.utils.misc', "'maxsplit' is passed as positional argument")
        emit_warning(DeprecationWarning, 'mmengine.runner')
    assert [record.filename for record in records] == ['mmengine.runner.py']
