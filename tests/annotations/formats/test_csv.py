"""Reading of CSV files from spreadsheets, Open Images, Kaggle and VIA."""

import pytest
from PIL import Image

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.utils.errors import InputError

from ..text_datasets import BOX, read_boxes, write_dataset

HEADER = 'file,x1,y1,x2,y2,class\n'
ROW = 'a.jpg,40,20,80,60,x\n'
VIA_HEADER = 'filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes\n'
TABLES = dict(
    bb_width='file,width,height,class,x_min,y_min,bb_width,bb_height\na.jpg,200,100,x,40,20,40,40',
    qualifier_last='file,width,height,class,x,y,width_box,height_box\na.jpg,200,100,x,40,20,40,40',
    units='file,class,Left (px),Top (px),Width (px),Height (px)\na.jpg,x,40,20,40,40',
    corners_from_zero='file,width,height,class,x0,y0,x1,y1\na.jpg,200,100,x,40,20,80,60',
    quadrilateral='file,class,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,x,60,20,80,40,60,60,40,40',
    bbox_as_size='image_id,width,height,bbox,source,class\na,200,100,"[40.0, 20.0, 40.0, 40.0]",farm,x',
    bbox_named_corners='file,class,bbox_xyxy\na.jpg,x,40 20 80 60',
    bbox_named_center='file,class,bbox_cxcywh\na.jpg,x,"(.3, .4, .2, .4)"',
    fixed_point='file;x1;y1;x2;y2;class\na.jpg;40.000;20.000;80.000;60.000;x',
    multiline_note='file,x1,y1,x2,y2,class,note\na.jpg,40,20,80,60,x,"blurred,\nsee above"',
    via=VIA_HEADER + 'a.jpg,9,"{}",1,0,"{""name"":""circle"",""cx"":60,""cy"":40,""r"":20}","{""animal"":""x""}"',
)


@pytest.mark.parametrize('case', TABLES)
def test_box_columns_are_recognized(case, tmp_path):
    assert read_boxes(write_dataset(tmp_path, {'l.csv': TABLES[case]})) == [BOX]


@pytest.mark.parametrize('x1, x2', [('1,050', '1,300.5'), ('1.050', '1.300,5'), ('1\xa0050', "1'300,5")])
def test_unambiguous_thousands_separator_is_parsed(x1, x2, tmp_path):
    Image.new('L', (2000, 100)).save(tmp_path / 'a.jpg')
    table = f'file;class;x1;y1;x2;y2\na.jpg;x;{x1};20;{x2};60'
    assert read_boxes(write_dataset(tmp_path, {'l.csv': table}, [])) == [('x', 1050, 20, 1300.5, 60)]


def test_label_studio_csv_is_rejected_with_hint(tmp_path):
    header = '"annotation_id","annotator","created_at","id","image","label","lead_time","updated_at"\n'
    with pytest.raises(InputError, match=r"Label Studio's CSV export.* as JSON"):
        DatasetReader(write_dataset(tmp_path, {'result.csv': header + '1,"1","",1,"a.jpg","[]",1,""'}))


def test_coordinate_unit_is_inferred_per_file(tmp_path):
    files = {'1.csv': HEADER + ROW, '2.csv': HEADER + 'b.jpg,.2,.2,.4,.6,x'}
    assert read_boxes(write_dataset(tmp_path, files, ['a.jpg', 'b.jpg'])) == [BOX, BOX]


def test_bbox_column_is_corners_if_sizes_exceed_image(tmp_path):
    table = 'file,bbox\na.jpg,"[[40, 20, 80, 60], [100, 50, 190, 90]]"'
    expected = [('object', 40, 20, 80, 60), ('object', 100, 50, 190, 90)]
    assert read_boxes(write_dataset(tmp_path, {'l.csv': table})) == expected


@pytest.mark.parametrize(
    'table, message',
    [
        (
            'file;class;x1;y1;x2;y2\na.jpg;c;950;100;1.050;200',
            r"line 2: '1.050' .* \(1050\) or a decimal mark \(1.05\)",
        ),
        ('file;class;x1;y1;x2;y2\na.jpg;c;1.050;1.100;1.200;1.300', "line 2: '1.050' may have a thousands"),
        (HEADER + ROW + 'a.jpg,1,2,8,9,"cat\n' + ROW, 'line 3: the quote in column 6 is not closed'),
        (HEADER + 'a.jpg,1,2,8,9,"cat\na.jpg,1,2,8,9,"dog"', 'line 2: the quote in column 6 is not closed'),
        (HEADER + 'a.jpg,1,2,8,9,"cat\nempty.jpg', 'line 2: the quote in column 6 is not closed'),
        (HEADER + 'a.jpg,1,2,8,9,"cat\n' + ROW * 9000, 'line 2: .*each quote is closed'),
        ('file,bbox\na.jpg,"[10, 10, 30, 30]"', r'could be \[x, y, width, height\] or \[x1, y1, x2, y2\]'),
        ('file,bbox\na.jpg,"[10, 10, 30]"', 'line 2: expected four numbers'),
        ('file,class,x,y,width,height,cell_w,cell_h\na.jpg,x,1,2,200,100,9,9', "'width' or 'cell_w'"),
        ('file,class,w,h,x,y,width,height\na.jpg,x,200,100,1,2,9,9', 'larger in every row'),
        ('file,class,x,y,width,height,size_x,size_y\na.jpg,x,1,2,200,100,9,9', "200x100 is the image's size"),
        ('file,class,cx,cy,w,h,angle\na.jpg,x,60,40,40,20,1.57', 'degrees or radians'),
        (HEADER + ROW + 'a.jpg,,,,,x', "line 3: .* a 'x' without its box, or an image without objects"),
        (HEADER + 'a.jpg,1,2,8,9,no helmet\na.jpg,,,,,no helmet', 'line 3: a coordinate is missing'),
        (HEADER + ROW + 'file,y1,x1,y2,x2,class\n' + ROW, 'line 3: this header has different columns'),
    ],
    ids=lambda value: value[:40],
)
def test_ambiguous_table_is_rejected(table, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_boxes(write_dataset(tmp_path, {'l.csv': table}))


@pytest.mark.parametrize('cells', ['No finding,14,,,,', 'No finding,14,0,0,1,1', 'Normal,2,NaN,NaN,NaN,NaN'])
def test_row_without_box_is_background(cells, tmp_path):
    table = f'image_id,class_name,class_id,x_min,y_min,x_max,y_max\na,x,0,40,20,80,60\nb,{cells}'
    write_dataset(tmp_path, {'l.csv': table}, ['a.jpg', 'b.jpg'])
    assert read_boxes(tmp_path) == [BOX]
    assert len(DatasetReader(tmp_path).read_full_split('train').paths) == 2


def test_open_images_group_is_crowd_region(tmp_path):
    header = 'ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf\n'
    rows = ''.join(f'a,xclick,x,1,0.2,0.4,0.2,0.6,1,{flag}\n' for flag in (0, -1, 1))
    write_dataset(tmp_path, {'l.csv': header + rows})
    assert read_boxes(tmp_path) == [BOX] * 3
    assert DatasetReader(tmp_path).read_full_split('train').crowd.tolist() == [False, False, True]


@pytest.mark.parametrize('data_path', ['labels/boxes.csv', 'labels', '.'])
@pytest.mark.parametrize('prefix', ['', '../images/', 'images/'])
def test_images_are_found_in_sibling_directory(prefix, data_path, tmp_path):
    write_dataset(tmp_path, {'labels/boxes.csv': HEADER + prefix + ROW}, ['images/a.jpg'])
    assert read_boxes(tmp_path / data_path) == [BOX]
