"""Reads a tar archive's members, and notices the damage that Python's tarfile passes over."""

import io
import tarfile
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO, cast

from commbench.core.errors import InputError
from commbench.core.units import MIB
from commbench.importers.log_text import DAMAGE_ERRORS, unpacked

_SUFFIXES = {".tar", ".tgz", ".txz", ".tbz2"}


def is_archive(path: PurePath) -> bool:
    return bool(_SUFFIXES & set(path.suffixes[-2:]))


def members(file: io.BufferedReader) -> Iterator[tuple[tarfile.TarInfo, io.BufferedReader]]:
    """The files that are whole. If any may be missing, InputError follows them."""
    size_bytes, is_whole = _unpacked_size(file)
    stream, last, start, has_gap = unpacked(file), None, 0, False
    try:
        # Archives can be concatenated, and each ends with blocks of zeros.
        while start < size_bytes:
            stream.seek(start)
            with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:") as archive:
                for member in archive:
                    if member.isfile() and (
                        member.issparse() or member.offset_data + member.size <= size_bytes
                    ):
                        yield member, cast(io.BufferedReader, archive.extractfile(member))
                        last = member.name
            # tarfile takes a damaged or missing header for the archive's end.
            start = _end_of_zeros(stream, archive.offset)
            if start < archive.offset + tarfile.BLOCKSIZE:
                is_whole = False
                break
            # Zeros that do not fill an archive's last record have overwritten something.
            has_gap |= start < size_bytes and start % tarfile.RECORDSIZE != 0
    except (tarfile.TarError, EOFError):
        is_whole = False
    if not (is_whole and size_bytes):
        unread = f"nothing after {last} was read" if last else "nothing in it was read"
        raise InputError(f"the archive is damaged or cut short, so {unread}")
    if has_gap:
        raise InputError("the archive is damaged: it has zeros where a file should be")


def _unpacked_size(file: io.BufferedReader) -> tuple[int, bool]:
    """Also whether it is whole. Its checksum comes last, so all is read before anything is used."""
    stream, size_bytes = unpacked(file), 0
    try:
        if stream is file:
            return file.seek(0, io.SEEK_END), True
        while piece := stream.read1(MIB):
            size_bytes += len(piece)
    except EOFError:
        return size_bytes, False
    except DAMAGE_ERRORS as error:
        raise InputError(f"the archive is damaged ({error}), so nothing in it was read") from None
    finally:
        file.seek(0)
    return size_bytes, True


def _end_of_zeros(stream: io.BufferedIOBase, start: int) -> int:
    stream.seek(start)
    while (block := stream.read(tarfile.BLOCKSIZE)) and not any(block):
        start += len(block)
    return start
