"""Annotation formats, each in its own module or subpackage.

Every format provides ``find_layout(path, unlabelled)``, which returns the splits of the dataset at ``path`` as a
``DatasetLayout``. The layout has no splits if the dataset is in another format.

A writable format also provides ``IMAGE_DIRECTORY`` and ``serialize_annotations(annotations, classes)``, which yields
the relative path and the text of each annotation file.
"""

from . import coco, csv, cvat, label_studio, labelme, voc, yolo
from .yolo import darknet

#: In order of precedence: a directory that contains several formats is read in the first.
READERS = (yolo, coco, voc, cvat, labelme, label_studio, darknet, csv)
#: The keys are the values of ``--format``.
WRITERS = {'coco': coco, 'yolo': yolo, 'voc': voc, 'cvat': cvat, 'labelme': labelme, 'label-studio': label_studio}
