"""``make gpu-check``: run on a GPU the tests that CI runs on CPUs. Without a GPU it is a rehearsal."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cornernet_mmdet import Detector, evaluate
from cornernet_mmdet.data.synthetic import write_scenes

from .helpers import DEVICE, ROOT
from .processes import BIN_DIRECTORY, read_logged_records, run_subprocess
from .runs import TINY_CONFIG, make_short_run_args

ON_GPU = DEVICE == 'cuda'
STEPS = 300 if ON_GPU else 2
NODE_PREFIX = 'tests/gpu_check.py::'
CHECKS = {
    **{
        f'cornernet train, {name}': [f'{NODE_PREFIX}test_preset_trains[{name}]']
        for name in ('hg104', 'dino', 'mobile', 'r18', 'tiny')
    },
    'a teacher': ['tests/training/test_teacher.py::test_student_finetunes_tiles_and_exports_without_teacher'],
    'CUDA graphs': ['tests/models/test_fast_gpu.py'],
    'kernels and the optimizer': ['tests/ops', 'tests/engine/test_optim_wrapper.py', 'tests/engine/test_muon.py'],
    'a signal and a resume': ['tests/engine/test_resume.py::test_command_resumes_moved_run_after_ctrl_c'],
    '--tta and DetInferencer': [f'{NODE_PREFIX}test_tta_and_det_inferencer_match_the_cpu'],
    'a swap config': [
        'tests/engine/test_configs.py::test_config_trains_and_predicts_on_custom_dataset[swap/rtmdet_tiny]'
    ],
    'two ranks': ['tests/engine/test_distributed.py::test_ranks_with_cuda_graphs_have_equal_weights'],
    "a timed run over the launcher's own backend": [f'{NODE_PREFIX}test_distributed_timed_run_completes_its_schedule'],
    '--gpus 0': [f'{NODE_PREFIX}test_train_with_zero_gpus_reserves_no_gpu_memory'],
}


@pytest.fixture
def data(tmp_path):
    write_scenes(tmp_path / 'scenes', train=200 if ON_GPU else 8, val=20 if ON_GPU else 2)
    return tmp_path / 'scenes'


@pytest.mark.parametrize('name', ['hg104', 'dino', 'mobile', 'r18', 'tiny'])
def test_preset_trains(name, data, tmp_path):
    """From random weights, so that nothing is downloaded."""
    settings = [f'train_cfg.max_iters={STEPS}', 'model.backbone.init_cfg=None', 'env_cfg.cudnn_benchmark=False']
    options = ['--model', name, '--size', 320 if ON_GPU else 64, *(f'--set={setting}' for setting in settings)]
    printed = run_subprocess(BIN_DIRECTORY / 'cornernet', 'train', data, '--out', tmp_path / 'run', *options).stderr
    assert ('GPU' in printed) == ON_GPU
    assert 'AP50' in (tmp_path / 'run/report.html').read_text()
    plain = Detector(tmp_path / 'run/best.pth')
    plain.model.fast = False
    result = evaluate(tmp_path / 'run/best.pth', data)
    assert result['AP'] == pytest.approx(evaluate(plain, data)['AP'], abs=0.01)
    assert result['AP50'] > 0.2 or not ON_GPU


def test_train_with_zero_gpus_reserves_no_gpu_memory(scenes, tmp_path):
    script = (
        'import torch, cornernet_mmdet\n'
        f'cornernet_mmdet.train({str(scenes)!r}, "run", model="tiny", gpus=0, epochs=1)\n'
        'print(torch.cuda.memory_reserved())'
    )
    assert run_subprocess(sys.executable, '-c', script, cwd=tmp_path).stdout == '0\n'


def test_tta_and_det_inferencer_match_the_cpu(checkpoint, data, tmp_path):
    from mmdet.apis import DetInferencer

    cpu_detector = Detector(checkpoint, 'cpu')
    options = ['--work-dir', tmp_path, '--cfg-options', 'model.test_cfg.flip=True', f'data_root={data}']
    options.append(f'class_names={",".join(cpu_detector.classes)}')
    run_subprocess(sys.executable, ROOT / 'tools/test.py', TINY_CONFIG, checkpoint, '--tta', *options)
    cpu_ap = evaluate(cpu_detector, data)['AP']
    assert cpu_ap > 0.25
    assert read_logged_records(tmp_path)[-1]['coco/bbox_mAP'] > cpu_ap - 0.05

    image_path = str(data / 'val/00001.jpg')
    inferencer = DetInferencer(str(TINY_CONFIG), str(checkpoint), device=DEVICE, show_progress=False)
    predictions = inferencer([image_path] * 3)['predictions']
    assert predictions[2]['scores'][0] == pytest.approx(cpu_detector(image_path).scores[0], abs=0.03)


def test_distributed_timed_run_completes_its_schedule(scenes, tmp_path):
    """NCCL on every GPU of the machine."""
    loop = ['train_cfg.type=cornernet_mmdet.TimedLoop', 'train_cfg.minutes=0.3']
    arguments = [arg for arg in make_short_run_args(scenes, tmp_path, 100, *loop) if not arg.endswith('=gloo')]
    run_subprocess('bash', ROOT / 'tools/dist_train.sh', TINY_CONFIG, torch.cuda.device_count() or 2, *arguments)
    rates = [record['lr'] for record in read_logged_records(tmp_path) if 'lr' in record]
    assert rates[-1] < 0.3 * max(rates)
    assert 'coco/bbox_mAP' in read_logged_records(tmp_path)[-1]


def run_check(title):
    """Run the tests of ``CHECKS[title]``, print one line, and return whether none failed."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, '-m', 'pytest', '-q', '--tb=short', '--disable-warnings', '-p', 'no:cacheprovider']
        process = subprocess.run([*command, f'--basetemp={directory}', *CHECKS[title]], capture_output=True, text=True)
    summary = process.stdout.strip().splitlines()[-1].partition(' in ')[0]
    if process.returncode:
        status = 'FAILED'
    elif 'passed' in summary:
        status = 'ok'
    else:
        status = 'skipped'
    print(f'{status:8}{title}: {summary}, {time.monotonic() - start:.0f} s', flush=True)
    if process.returncode:
        print(process.stdout[-6000:], file=sys.stderr, flush=True)
    return not process.returncode


if __name__ == '__main__':
    print(torch.cuda.get_device_name() if ON_GPU else 'There is no GPU, so this is a rehearsal on the CPU.', flush=True)
    job_count = int(torch.cuda.mem_get_info()[0] / 2**30 / 6) if ON_GPU else 2  # a check takes up to 6 GiB
    with ThreadPoolExecutor(max(min(job_count, os.cpu_count()), 1)) as pool:
        sys.exit(not all(list(pool.map(run_check, CHECKS))))
