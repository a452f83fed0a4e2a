"""ONNX files in ``Detector``, ``predict`` and ``evaluate``."""

import json
import sys

import cv2
import numpy as np
import onnx
import onnx.parser
import pytest

from cornernet_mmdet import Detector, evaluate
from cornernet_mmdet.inference.backends.onnx import open_session
from cornernet_mmdet.utils.errors import InputError

from ..processes import BIN_DIRECTORY, run_subprocess
from ..runs import invoke_cli
from ..stored import FORMAT_1, FORMAT_1_ONNX

# Runs the script in argv[1] with each argument list in argv[2], and writes the modules loaded so far to argv[3].
RUN_COMMANDS = """
import json, pathlib, runpy, sys

_, script, commands, report_path = sys.argv
modules_by_command = {}
for arguments in json.loads(commands):
    sys.argv = [script, *arguments]
    try:
        runpy.run_path(script, run_name='__main__')
    except SystemExit as exit:
        assert not exit.code, arguments
    modules_by_command[arguments[0]] = list(sys.modules)
pathlib.Path(report_path).write_text(json.dumps(modules_by_command))
"""


def test_format_1_file_matches_its_checkpoint(scenes, float32):
    onnx_detector = Detector(FORMAT_1_ONNX)
    torch_detector = Detector(FORMAT_1)
    image = cv2.imread(str(scenes / 'val/00001.jpg'))
    assert onnx_detector.classes == torch_detector.classes
    assert onnx_detector.score_thr == torch_detector.score_thr
    assert np.allclose(onnx_detector(image, 0).boxes[:10], torch_detector(image, 0).boxes[:10], atol=0.05)

    result = evaluate(FORMAT_1_ONNX, scenes)
    expected = evaluate(torch_detector, scenes)
    assert result['AP'] > 0
    assert result['AP'] == pytest.approx(expected['AP'], abs=2e-3)
    assert sum(result['errors'].values()) == sum(expected['errors'].values())
    assert json.loads(invoke_cli('evaluate', FORMAT_1_ONNX, scenes, '--json').stdout) == result


@pytest.fixture(scope='module')
def modules_by_command(scenes, tmp_path_factory):
    directory = tmp_path_factory.mktemp('imports')
    commands = [
        ['predict', FORMAT_1_ONNX, scenes / 'val', '--out', directory / 'out'],
        ['evaluate', FORMAT_1_ONNX, scenes],
        ['check', scenes],
    ]
    report_path = directory / 'modules.json'
    script = BIN_DIRECTORY / 'cornernet'
    run_subprocess(sys.executable, '-c', RUN_COMMANDS, script, json.dumps(commands, default=str), report_path)
    return json.loads(report_path.read_text())


@pytest.mark.parametrize('command', ['predict', 'evaluate', 'check'])
def test_command_imports_neither_torch_nor_openmmlab(command, modules_by_command):
    modules = set(modules_by_command[command])
    assert 'numpy' in modules
    assert not modules & {'torch', 'mmdet', 'mmcv', 'mmengine'}


def test_invalid_file_is_rejected_by_name(tmp_path):
    (tmp_path / 'truncated.onnx').write_bytes(FORMAT_1_ONNX.read_bytes()[:9999])
    foreign_model = onnx.load(FORMAT_1_ONNX)
    del foreign_model.metadata_props[:]
    onnx.save(foreign_model, tmp_path / 'foreign.onnx')
    for stem, message in dict(truncated='damaged', foreign='not written by', missing='does not exist').items():
        with pytest.raises(InputError, match=rf'{stem}\.onnx .*{message}'):
            Detector(tmp_path / f'{stem}.onnx')


def test_explain_is_rejected_before_any_output(scenes, tmp_path):
    with pytest.raises(InputError, match='--explain needs a checkpoint'):
        invoke_cli('predict', FORMAT_1_ONNX, scenes / 'val', '--out', tmp_path / 'out', '--explain')
    assert not (tmp_path / 'out').exists()


@pytest.mark.parametrize(
    'omp_num_threads, affinity_core_count, cpu_quota, expected',
    [('3', 1, 'max', 3), ('', 2, 'max', 2), ('4,2', 8, 'max', 0), ('', 8, '400000', 4)],
)
def test_thread_count_follows_process_limits(
    omp_num_threads, affinity_core_count, cpu_quota, expected, tmp_path, monkeypatch
):
    (tmp_path / 'cpu.max').write_text(f'{cpu_quota} 100000')
    monkeypatch.setattr('cornernet_mmdet.utils.cpu_count._CGROUP_CPU_LIMIT', tmp_path / 'cpu.max')
    monkeypatch.setenv('OMP_NUM_THREADS', omp_num_threads)
    monkeypatch.setattr('os.process_cpu_count', lambda: affinity_core_count, raising=False)
    monkeypatch.setattr('os.cpu_count', lambda: 8)
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 18]> g (float x) => (float y) {y = Neg(x)}')
    assert open_session(model.SerializeToString(), 'cpu').get_session_options().intra_op_num_threads == expected
