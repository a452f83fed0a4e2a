"""Detect a truncated video file from its container's framing. FFmpeg treats most truncations as a normal end."""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

# The longest element header is Ogg's, with its table of 255 segment sizes.
_MAX_HEADER_SIZE = 27 + 255
_MP4_MEDIA_BOXES = (b'moov', b'moof', b'mdat')
_UNKNOWN_RIFF_SIZE = 2**32 - 1
_MATROSKA_MEDIA_IDS = (b'\x18\x53\x80\x67', b'\x1f\x43\xb6\x75', b'\xa3', b'\xa0')  # Segment, Cluster and two blocks
_ASF_GUID_SUFFIX = bytes.fromhex('26b2758e66cf11a6d900aa0062ce6c')  # of the Header Object and the Data Object
_FLV_TAG_TYPES = (8, 9, 18)
_TS_SYNC_BYTE = b'\x47'
# Each packet size, with the offset of the sync byte: plain, after a timestamp as in MTS, and before a checksum.
_TS_SYNC_OFFSETS = {188: 0, 192: 4, 204: 0}
_TS_CHECKED_PACKETS = 8
_TS_PACKETS_PER_PES = 360  # for the largest length that a PES packet can declare

#: Parses an element's header. Returns the distance in bytes to the next header, or 0 to stop, and whether the element
#: is known to belong to the video. Other bytes may be a trailer that a program has appended.
type HeaderParser = Callable[[bytes], tuple[int, bool]]


def is_truncated(path: Path) -> bool:
    """Return whether an MP4, AVI, Matroska, ASF, FLV, Ogg or MPEG-TS file ends inside one of its elements."""
    if not path.is_file():
        return False
    file_size = path.stat().st_size
    try:
        with path.open('rb') as file:
            if (parse_header := _select_parser(file.read(16))) is None:
                return _is_transport_stream_truncated(file, file_size)
            offset = 0
            is_media = False
            while offset < file_size:
                distance, is_media = parse_header(_read_bytes(file, offset, _MAX_HEADER_SIZE))
                if not distance:
                    return False
                offset += distance
            return offset > file_size and is_media
    except PermissionError:  # FFmpeg reports it
        return False


def _read_bytes(file: BinaryIO, offset: int, size: int) -> bytes:
    """Read ``size`` bytes at ``offset``, padded with zeros beyond the end of the file."""
    file.seek(offset)
    return file.read(size).ljust(size, b'\0')


def _select_parser(signature: bytes) -> HeaderParser | None:
    if signature[4:8] in (b'ftyp', b'wide', b'free', b'skip', *_MP4_MEDIA_BOXES):
        return _parse_mp4_box
    parsers = {
        b'RIFF': _parse_riff_chunk,
        b'\x1a\x45\xdf\xa3': _parse_matroska_element,
        b'\x30\x26\xb2\x75': _parse_asf_object,
        b'FLV\x01': _parse_flv_tag,
        b'OggS': _parse_ogg_page,
    }
    return parsers.get(signature[:4])


def _parse_mp4_box(header: bytes) -> tuple[int, bool]:
    size, box_type, large_size = struct.unpack_from('>I4sQ', header)
    distance = large_size if size == 1 else size  # a box of size 0 extends to the end of the file
    return distance, box_type in _MP4_MEDIA_BOXES


def _parse_riff_chunk(header: bytes) -> tuple[int, bool]:
    """Parse a top-level RIFF chunk. An AVI file of more than 1 GiB has several."""
    chunk_id, size = struct.unpack_from('<4sI', header)
    if chunk_id != b'RIFF' or size == _UNKNOWN_RIFF_SIZE:
        return 0, False
    return 8 + size, True


def _parse_matroska_element(header: bytes) -> tuple[int, bool]:
    """Parse an EBML element.

    A live recording leaves the sizes of Segment and Cluster unknown. The next header is then that of the first child.
    """
    # The ID and the size each encode their length as the number of leading zeros in their first byte.
    id_length = 9 - header[0].bit_length()
    if id_length > 4:
        return 0, False
    size_length = min(9 - header[id_length].bit_length(), 8)
    header_size = id_length + size_length
    unknown_size = 2 ** (7 * size_length) - 1
    size = int.from_bytes(header[id_length:header_size]) & unknown_size
    distance = header_size if size == unknown_size else header_size + size
    return distance, header[:id_length] in _MATROSKA_MEDIA_IDS


def _parse_asf_object(header: bytes) -> tuple[int, bool]:
    if header[1:16] != _ASF_GUID_SUFFIX:
        return 0, False
    return int.from_bytes(header[16:24], 'little'), True


def _parse_flv_tag(header: bytes) -> tuple[int, bool]:
    """Parse the FLV file header or a tag. Each is followed by a size field of 4 bytes."""
    if header.startswith(b'FLV'):
        return int.from_bytes(header[5:9]) + 4, True
    if header[0] not in _FLV_TAG_TYPES:
        return 0, False
    return 11 + int.from_bytes(header[1:4]) + 4, True


def _parse_ogg_page(header: bytes) -> tuple[int, bool]:
    if not header.startswith(b'OggS'):
        return 0, False
    header_size = 27 + header[26]
    return header_size + sum(header[27:header_size]), True


def _is_transport_stream_truncated(file: BinaryIO, file_size: int) -> bool:
    """Return whether the file ends inside a TS packet, judging by the last sync bytes, or inside a PES packet."""
    has_packets = False
    for packet_size, sync_offset in _TS_SYNC_OFFSETS.items():
        tail_size = _TS_CHECKED_PACKETS * packet_size
        tail = _read_bytes(file, max(file_size - tail_size, 0), tail_size)
        phases = [phase for phase in range(packet_size) if not tail[phase::packet_size].strip(_TS_SYNC_BYTE)]
        if sync_offset in phases:
            packet_count = min(file_size // packet_size, _TS_PACKETS_PER_PES)
            tail = _read_bytes(file, file_size - packet_count * packet_size, packet_count * packet_size)
            starts = range(sync_offset, len(tail), packet_size)
            return _has_incomplete_pes([tail[start : start + 188] for start in starts])
        has_packets = has_packets or bool(phases)
    return has_packets


def _has_incomplete_pes(packets: list[bytes]) -> bool:
    """Return whether a stream's last PES packet is shorter than declared. Video packets mostly declare length 0."""
    missing_bytes: dict[int, int] = {}
    for packet in packets:
        stream_id = int.from_bytes(packet[1:3]) & 0x1FFF
        is_unit_start = packet[1] & 0x40
        has_adaptation_field = packet[3] & 0x20
        payload = packet[5 + packet[4] :] if has_adaptation_field else packet[4:]
        if is_unit_start:
            missing_bytes[stream_id] = 6 + int.from_bytes(payload[4:6]) if payload.startswith(b'\0\0\1') else 0
        missing_bytes[stream_id] = missing_bytes.get(stream_id, 0) - len(payload)
    return any(count > 0 for count in missing_bytes.values())
