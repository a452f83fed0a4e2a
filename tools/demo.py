#!/usr/bin/env python
"""Train the tiny model on generated scenes, then evaluate it and draw its detections on unseen scenes."""

from pathlib import Path

from mmengine.config import Config

from cornernet_mmdet.engine import Runner

MAX_ITERS = 800


def main() -> None:
    cfg = Config.fromfile(Path(__file__).parents[1] / 'configs' / 'cornernet_tiny.py')
    cfg.work_dir = 'work_dirs/demo'
    cfg.train_cfg.max_iters = MAX_ITERS
    cfg.default_hooks.visualization.update(draw=True, interval=10)
    runner = Runner.from_cfg(cfg)
    runner.train()
    ap, ap50 = (runner.message_hub.get_scalar(f'val/coco/bbox_mAP{suffix}').current() for suffix in ('', '_50'))
    print(f'\nCOCO AP {ap:.3f}, AP50 {ap50:.3f} on unseen scenes.')
    print(f'Images (annotations left, detections right): {Path(runner.log_dir, "vis_data", "vis_image")}')


if __name__ == '__main__':
    main()
