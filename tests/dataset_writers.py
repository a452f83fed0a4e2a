"""Writers that store one dataset in every supported layout, independently of the package's own writers.

A dataset is ``{split: images}``, where ``images`` is ``{file name: ((width, height), boxes)}`` and a box is
``(class name, x1, y1, x2, y2)``. Each value of ``LAYOUTS`` is called with the root directory and the dataset.
"""

import csv
import io
import json
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import cv2
import numpy as np

CLASS_NAMES = ['zèbre', 'no', '猫 & <dog>']  # unsorted and non-ASCII, and YAML would parse `no` as a boolean
EXAMPLE_DATASET = dict(
    train={
        'a.jpg': ((64, 48), [('zèbre', 4, 5, 30, 40), ('no', 10.5, 2, 64, 20)]),
        'b ü.PNG': ((40, 60), [('猫 & <dog>', 0, 0, 12, 13)]),
        'empty.v2.jpg': ((32, 32), []),
    },
    val={'c.jpg': ((50, 50), [('no', 1, 2, 33, 44)])},
)
_BOM = '\ufeff'


def write_file(path, content):
    """Write text or bytes to ``path``, creating its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def snapshot_directory(directory):
    """Return the content of every file below ``directory``, by path."""
    return {file: file.read_bytes() for file in directory.rglob('*') if file.is_file()}


def write_images(directory, images):
    """Write a uniformly gray image for each item of ``images``."""
    for name, ((width, height), _) in images.items():
        pixels = np.full((height, width, 3), 99, np.uint8)
        write_file(directory / name, cv2.imencode(name[-4:], pixels)[1].tobytes())


def _get_stem(image_name):
    return image_name.rpartition('.')[0]


def make_coco_dict(images, names=CLASS_NAMES, prefix=''):
    """Return the content of a COCO file with the categories ``names`` and ``prefix`` before each file name."""
    categories = [dict(id=category_id, name=name) for category_id, name in enumerate(names)]
    image_records = []
    annotations = []
    for image_id, (name, ((width, height), boxes)) in enumerate(images.items()):
        image_records.append(dict(id=image_id, file_name=prefix + name, width=width, height=height))
        for class_name, x1, y1, x2, y2 in boxes:
            ids = dict(id=len(annotations), image_id=image_id, category_id=names.index(class_name))
            annotations.append(dict(ids, bbox=[x1, y1, x2 - x1, y2 - y1], area=(x2 - x1) * (y2 - y1)))
    return dict(images=image_records, annotations=annotations, categories=categories)


def make_coco_writer(file_template, image_directory_template, prefix=''):
    """Return a writer whose splits have different category ids. The templates may use each tool's split names."""

    def write_coco(root, splits):
        for split, images in splits.items():
            split_names = dict(
                split=split,
                roboflow_split='valid' if split == 'val' else split,
                cvat_subset='Validation' if split == 'val' else 'Train',
            )
            class_names = ['parent', *CLASS_NAMES] if split == 'train' else CLASS_NAMES[::-1]
            content = make_coco_dict(images, class_names, prefix)
            write_file(root / file_template.format(**split_names), json.dumps(content))
            write_images(root / image_directory_template.format(**split_names), images)

    return write_coco


def _format_voc_xml(size, boxes):
    """Return an XML file with a byte order mark and a stale ``<filename>``."""
    width, height = size
    text = f'<filename>old.jpg</filename><size><width>{width}</width><height>{height}</height></size>'
    for class_name, x1, y1, x2, y2 in boxes:
        coordinates = f'<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>'
        text += f'<object><name>{escape(class_name)}</name><bndbox>{coordinates}</bndbox></object>'
    return f'{_BOM}<annotation>{text}</annotation>'


def make_voc_writer(xml_directory_template, image_directory_template, with_image_sets=False):
    def write_voc(root, splits):
        for split, images in splits.items():
            write_images(root / image_directory_template.format(split=split), images)
            xml_directory = root / xml_directory_template.format(split=split)
            for name, (size, boxes) in images.items():
                write_file(xml_directory / f'{_get_stem(name)}.xml', _format_voc_xml(size, boxes))
            if with_image_sets:
                write_file(root / f'VOC/ImageSets/Main/{split}.txt', '\r\n'.join(map(_get_stem, images)))

    return write_voc


def format_yolo_rows(size, boxes, class_names=CLASS_NAMES):
    width, height = size
    rows = [
        (class_names.index(name), (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height)
        for name, x1, y1, x2, y2 in boxes
    ]
    return ''.join('{} {:.6f} {:.6f} {:.6f} {:.6f}\r\n'.format(*row) for row in rows)


def make_yolo_writer(image_directory_template, yaml_entry_template, yaml_header=''):
    """Return a writer that omits the label files of images without boxes."""

    def write_yolo(root, splits):
        split_lines = [f'{split}: {yaml_entry_template.format(split=split)}' for split in splits]
        class_lines = [f'  {class_id}: {name}' for class_id, name in enumerate(CLASS_NAMES)]
        write_file(root / 'data.yaml', '\n'.join([yaml_header, *split_lines, 'names:', *class_lines]))
        for split, images in splits.items():
            image_directory = image_directory_template.format(split=split)
            label_directory = image_directory.replace('images', 'labels')
            write_images(root / image_directory, images)
            for name, (size, boxes) in images.items():
                if boxes:
                    write_file(root / label_directory / f'{_get_stem(name)}.txt', _BOM + format_yolo_rows(size, boxes))

    return write_yolo


def write_darknet(root, splits):
    """Write CVAT's Darknet export. The names of the image lists denote no split, so only ``obj.data`` does."""
    write_file(root / 'obj.names', '\n'.join(CLASS_NAMES) + '\n\n')
    list_settings = ''
    for split, images in splits.items():
        list_name = f'list{len(split)}.txt'
        key = 'valid' if split == 'val' else split
        list_settings += f'{key} = data/{list_name}\n'
        write_images(root / 'obj', images)
        write_file(root / list_name, ''.join(f'data/obj/{name}\n' for name in images))
        for name, (size, boxes) in images.items():
            write_file(root / f'obj/{_get_stem(name)}.txt', format_yolo_rows(size, boxes))
    write_file(root / 'obj.data', f'classes = 3\n{list_settings}names = data/obj.names\nbackup = backup/\n')


def make_class_list_writer(image_directory, label_directory, upload_prefix=''):
    """Return a writer of YOLO label files with a differently ordered ``classes.txt`` in each split's directory."""

    def write_with_class_lists(root, splits):
        for split, images in splits.items():
            class_names = CLASS_NAMES if split == 'train' else CLASS_NAMES[::-1]
            write_file(root / split / 'classes.txt', _BOM + '\r\n'.join(class_names))
            write_images(root / split / image_directory, images)
            for name, (size, boxes) in images.items():
                stem = _get_stem(name)
                if upload_prefix:
                    stem = upload_prefix + stem.replace(' ', '_')
                write_file(root / split / label_directory / f'{stem}.txt', format_yolo_rows(size, boxes, class_names))

    return write_with_class_lists


def write_cvat_project(root, splits):
    image_elements = ''
    for split, images in splits.items():
        subset = 'Validation' if split == 'val' else split.title()
        write_images(root / 'images' / subset, images)
        for name, ((width, height), boxes) in images.items():
            box_elements = ''.join(
                f'<box label={quoteattr(class_name)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>'
                for class_name, x1, y1, x2, y2 in boxes
            )
            attributes = f'name="{name}" subset="{subset}" width="{width}" height="{height}"'
            image_elements += f'<image {attributes}>{box_elements}</image>'
    write_file(root / 'annotations.xml', f'<annotations><version>1.1</version>{image_elements}</annotations>')


def write_labelme(root, splits):
    """Write LabelMe files with Windows paths, and with rectangles drawn from the bottom-right corner."""
    for split, images in splits.items():
        write_images(root / split / 'photos', images)
        for name, ((width, height), boxes) in images.items():
            shapes = [
                dict(label=class_name, points=[[x2, y2], [x1, y1]], shape_type='rectangle')
                for class_name, x1, y1, x2, y2 in boxes
            ]
            content = dict(shapes=shapes, imagePath=f'..\\photos\\{name}', imageWidth=width, imageHeight=height)
            file = root / split / 'annotations' / f'{_get_stem(name)}.json'
            write_file(file, json.dumps(content, ensure_ascii=False))


def make_label_studio_region(size, class_name, x1, y1, x2, y2):
    width, height = size
    value = dict(
        x=100 * x1 / width, y=100 * y1 / height, width=100 * (x2 - x1) / width, height=100 * (y2 - y1) / height
    )
    value['rectanglelabels'] = [class_name]
    return dict(original_width=width, original_height=height, from_name='label', value=value)


def make_label_studio_writer(is_json_min):
    def make_task(name, size, boxes):
        data = dict(image=f'/data/upload/3/0f3a9c1e-{quote(name.replace(" ", "_"))}')
        regions = [make_label_studio_region(size, *box) for box in boxes]
        if not is_json_min:
            return dict(data=data, annotations=[dict(result=regions)], predictions=[7])
        values = [dict(region['value'], original_width=size[0], original_height=size[1]) for region in regions]
        return dict(data, label=values, annotation_id=1)

    def write_label_studio(root, splits):
        for split, images in splits.items():
            write_images(root / split, images)
            tasks = [make_task(name, size, boxes) for name, (size, boxes) in images.items()]
            write_file(root / f'{split}.json', json.dumps(tasks))

    return write_label_studio


def make_csv_writer(column_names, make_cells, delimiter=','):
    """Return a writer of tables with title rows. ``make_cells(size, *box)`` returns the cells after the file name."""

    def write_csv(root, splits):
        for split, images in splits.items():
            write_images(root / split, images)
            rows = [['Labels of May'], [], column_names.split()]
            for name, (size, boxes) in images.items():
                rows += [[name, *make_cells(size, *box)] for box in boxes] or [[name]]
            buffer = io.StringIO()
            csv.writer(buffer, delimiter=delimiter).writerows(rows)
            write_file(root / f'{split}_labels.csv', _BOM + buffer.getvalue())

    return write_csv


def _make_decimal_comma_cells(size, class_name, x1, y1, x2, y2):
    return [class_name, *(str(value).replace('.', ',') for value in (x1, y1, x2 - x1, y2 - y1))]


LAYOUTS = dict(
    darknet=write_darknet,
    labelimg=make_class_list_writer('.', '.'),
    label_studio_yolo=make_class_list_writer('images', 'labels', upload_prefix='0f3a9c1e-'),
    cvat_xml=write_cvat_project,
    labelme=write_labelme,
    label_studio_json=make_label_studio_writer(is_json_min=False),
    label_studio_min=make_label_studio_writer(is_json_min=True),
    csv=make_csv_writer('filename width height class xmin ymin xmax ymax', lambda size, *box: [*size, *box]),
    csv_german=make_csv_writer('Image Label Left Top Width Height', _make_decimal_comma_cells, delimiter=';'),
    plain=make_coco_writer('annotations/{split}.json', '{split}'),
    coco=make_coco_writer('annotations/instances_{split}2017.json', '{split}2017'),
    roboflow=make_coco_writer('{roboflow_split}/_annotations.coco.json', '{roboflow_split}'),
    cvat=make_coco_writer('annotations/instances_{cvat_subset}.json', 'images/{cvat_subset}'),
    label_studio=make_coco_writer('{split}/result.json', '{split}/images', prefix='C:\\Users\\me\\upload\\'),
    voc=make_voc_writer('VOC/Annotations', 'VOC/JPEGImages', with_image_sets=True),
    voc_directories=make_voc_writer('{split}', '{split}'),
    yolo=make_yolo_writer('images/{split}', 'images/{split}', 'path: /content/datasets/mine'),
    yolo_roboflow=make_yolo_writer('{split}/images', '../{split}/images', 'test: ../test/images'),
)
