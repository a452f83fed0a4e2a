"""Time Ultralytics' YOLO. The speed benchmark runs this file with the interpreter of an environment that has it.

Usage: ``python yolo.py MODEL RUNTIME SIZE REPEATS IMAGE...``. It prints the median of the images' best times, in ms.
"""

import math
import os
import sys
import time
from typing import Any

import cv2
import numpy as np
import onnxruntime
import torch
from ultralytics import YOLO

_STRIDE = 32


def _set_onnxruntime_threads(thread_count: int) -> None:
    """Patch the session constructor, because Ultralytics has no setting for its thread count."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session_class = onnxruntime.InferenceSession

    def create_session(path: str, *_args: Any, **kwargs: Any) -> Any:
        return session_class(path, options, kwargs.get('providers'))

    onnxruntime.InferenceSession = create_session


def main() -> None:
    model_name, runtime, size, repeat_count, *image_paths = sys.argv[1:]
    thread_count = int(os.environ['OMP_NUM_THREADS'])
    images: list[Any] = [cv2.imread(path) for path in image_paths]
    # The weights are random. They do not affect the network's time, and they produce no boxes for NMS.
    model = YOLO(f'{model_name}.yaml')
    input_size: int | list[int] = int(size)
    if runtime == 'onnx':
        # An export at the images' aspect ratio is the fastest. A square one spends a quarter of its time on padding.
        sides = images[0].shape[:2]
        input_size = [math.ceil(side * int(size) / (max(sides) * _STRIDE)) * _STRIDE for side in sides]
        model = YOLO(model.export(format='onnx', imgsz=input_size), task='detect')
        _set_onnxruntime_threads(thread_count)
    model.predict(images[0], imgsz=input_size, device='cpu', verbose=False)
    torch.set_num_threads(thread_count)  # the first call of predict overrides the thread count
    durations = []
    for image in images * int(repeat_count):
        start = time.perf_counter()
        model.predict(image, imgsz=input_size, device='cpu', verbose=False)
        durations.append(time.perf_counter() - start)
    print(1000 * np.median(np.reshape(durations, (-1, len(images))).min(0)))


if __name__ == '__main__':
    main()
