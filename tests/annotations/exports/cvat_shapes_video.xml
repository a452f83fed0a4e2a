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
  <track id="0" label="box" source="manual">
    <box frame="0" keyframe="1" outside="0" occluded="0" xtl="10.00" ytl="10.00" xbr="50.00" ybr="30.00" z_order="0">
    </box>
  </track>
  <track id="1" label="rotated_box" source="manual">
    <box frame="0" keyframe="1" outside="0" occluded="0" xtl="60.00" ytl="20.00" xbr="100.00" ybr="40.00" rotation="90.00" z_order="0">
    </box>
  </track>
  <track id="2" label="ellipse" source="manual">
    <ellipse frame="0" keyframe="1" outside="0" occluded="0" cx="60.00" cy="150.00" rx="30.00" ry="20.00" z_order="0">
    </ellipse>
  </track>
  <track id="3" label="rotated_ellipse" source="manual">
    <ellipse frame="0" keyframe="1" outside="0" occluded="0" cx="200.00" cy="150.00" rx="80.00" ry="20.00" rotation="90.00" z_order="0">
    </ellipse>
  </track>
  <track id="4" label="mask" source="manual">
    <mask frame="0" keyframe="1" outside="0" occluded="0" rle="0, 600" left="300" top="10" width="30" height="20" z_order="0">
    </mask>
  </track>
  <track id="5" label="parts" source="manual" group_id="1">
    <polygon frame="0" keyframe="1" outside="0" occluded="0" points="300.00,100.00;320.00,100.00;320.00,120.00" z_order="0">
    </polygon>
  </track>
  <track id="6" label="parts" source="manual" group_id="1">
    <polygon frame="0" keyframe="1" outside="0" occluded="0" points="340.00,130.00;360.00,130.00;360.00,150.00" z_order="0">
    </polygon>
  </track>
  <track id="7" label="box_parts" source="manual" group_id="2">
    <box frame="0" keyframe="1" outside="0" occluded="0" xtl="300.00" ytl="200.00" xbr="320.00" ybr="220.00" z_order="0">
    </box>
  </track>
  <track id="8" label="box_parts" source="manual" group_id="2">
    <box frame="0" keyframe="1" outside="0" occluded="0" xtl="330.00" ytl="210.00" xbr="350.00" ybr="240.00" z_order="0">
    </box>
  </track>
  <track id="9" label="box_and_polygon" source="manual" group_id="3">
    <box frame="0" keyframe="1" outside="0" occluded="0" xtl="10.00" ytl="200.00" xbr="60.00" ybr="250.00" z_order="0">
    </box>
  </track>
  <track id="10" label="box_and_polygon" source="manual" group_id="3">
    <polygon frame="0" keyframe="1" outside="0" occluded="0" points="15.00,205.00;65.00,205.00;40.00,245.00" z_order="0">
    </polygon>
  </track>
</annotations>
