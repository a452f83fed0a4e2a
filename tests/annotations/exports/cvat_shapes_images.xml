<?xml version="1.0" encoding="utf-8"?>
<annotations>
  <version>1.1</version>
  <meta>
    <task>
      <id>1</id>
      <size>1</size>
      <mode>interpolation</mode>
      <subset>default</subset>
      <start_frame>0</start_frame>
      <stop_frame>0</stop_frame>
      <original_size>
        <width>400</width>
        <height>300</height>
      </original_size>
    </task>
  </meta>
  <image id="0" name="frame_000000" width="400" height="300">
    <box label="box" source="manual" occluded="0" xtl="10.00" ytl="10.00" xbr="50.00" ybr="30.00" z_order="0">
    </box>
    <box label="rotated_box" source="manual" occluded="0" xtl="60.00" ytl="20.00" xbr="100.00" ybr="40.00" rotation="90.00" z_order="0">
    </box>
    <ellipse label="ellipse" source="manual" occluded="0" cx="60.00" cy="150.00" rx="30.00" ry="20.00" z_order="0">
    </ellipse>
    <ellipse label="rotated_ellipse" source="manual" occluded="0" cx="200.00" cy="150.00" rx="80.00" ry="20.00" rotation="90.00" z_order="0">
    </ellipse>
    <mask label="mask" source="manual" occluded="0" rle="0, 600" left="300" top="10" width="30" height="20" z_order="0">
    </mask>
    <polygon label="parts" source="manual" occluded="0" points="300.00,100.00;320.00,100.00;320.00,120.00" z_order="0" group_id="1">
    </polygon>
    <polygon label="parts" source="manual" occluded="0" points="340.00,130.00;360.00,130.00;360.00,150.00" z_order="0" group_id="1">
    </polygon>
    <box label="box_parts" source="manual" occluded="0" xtl="300.00" ytl="200.00" xbr="320.00" ybr="220.00" z_order="0" group_id="2">
    </box>
    <box label="box_parts" source="manual" occluded="0" xtl="330.00" ytl="210.00" xbr="350.00" ybr="240.00" z_order="0" group_id="2">
    </box>
    <box label="box_and_polygon" source="manual" occluded="0" xtl="10.00" ytl="200.00" xbr="60.00" ybr="250.00" z_order="0" group_id="3">
    </box>
    <polygon label="box_and_polygon" source="manual" occluded="0" points="15.00,205.00;65.00,205.00;40.00,245.00" z_order="0" group_id="3">
    </polygon>
  </image>
</annotations>
