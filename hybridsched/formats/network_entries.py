"""The entries of a network's archive, which `numpy.savez` may have named by their position."""

import re
import zipfile

from hybridsched.formats.entries import Entries, known_entries
from hybridsched.storage.files import reading
from hybridsched.storage.numpy_files import member_layout

_POSITIONAL = re.compile(r"arr_(0|[1-9][0-9]{0,8})")


class NetworkEntries(Entries):
    """Where no tensor is named, arr_0, arr_1, … are the tensors, after an equation if one leads."""

    def _keyed(self, archive: zipfile.ZipFile) -> list[tuple[str, str]]:
        members = super()._keyed(archive)
        first = next((name for key, name in members if key == "arr_0"), None)
        if first is None or known_entries(members, "t[0-9]+(_values)?"):
            return members
        with reading("arr_0"):
            leading = ["equation"] * (member_layout(archive, first).dtype.kind in "SU")

        def renamed(key: str) -> str:
            if not (match := _POSITIONAL.fullmatch(key)):
                return key
            number = int(match[1]) - len(leading)
            return leading[0] if number < 0 else f"t{number}"

        return [(renamed(key), name) for key, name in members]
