#!/usr/bin/env python
"""Train a detector, with the arguments of MMDetection's tools/train.py. See cornernet_mmdet/cli/scripts/train.py."""

from cornernet_mmdet.cli.mmdet_tools import main

if __name__ == '__main__':
    main('train')
