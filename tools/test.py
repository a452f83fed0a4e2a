#!/usr/bin/env python
"""Test a detector, with the arguments of MMDetection's tools/test.py. See cornernet_mmdet/cli/scripts/test.py."""

from cornernet_mmdet.cli.mmdet_tools import main

if __name__ == '__main__':
    main('test')
