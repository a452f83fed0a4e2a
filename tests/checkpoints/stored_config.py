"""Load the config text of a stored checkpoint."""

import torch
from mmengine.config import Config

from ..stored import FORMAT_1


def load_stored_config(scenes, work_dir, checkpoint_path=FORMAT_1, **settings):
    """Return the config that trained ``checkpoint_path``, with ``scenes`` as its data."""
    cfg = Config.fromstring(torch.load(checkpoint_path)['meta']['cfg'], '.py')
    for split in ('train', 'val', 'test'):
        cfg[f'{split}_dataloader'].dataset.data_root = str(scenes)
    cfg.update(work_dir=str(work_dir), log_level='WARNING', experiment_name=work_dir.name, **settings)
    cfg.visualizer.name = str(work_dir)
    return cfg
