"""Fails unless the wheel holds the package's files and the worker profiles, and nothing else."""

import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main(wheel: str) -> None:
    sources = {
        path.relative_to(ROOT).as_posix(): path
        for path in (ROOT / "hybridsched").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    for kind in "cpu", "gpu":
        sources[f"hybridsched/runtime/profiles/{kind}.yaml"] = ROOT / "workers" / f"{kind}.yaml"
    with zipfile.ZipFile(wheel) as archive:
        packed = {x: archive.read(x) for x in archive.namelist() if ".dist-info/" not in x}
    problems = [f"lacks {x}" for x in {*sources, "hybridsched/py.typed"} - packed.keys()]
    for name, content in packed.items():
        if name not in sources:
            problems.append(f"should not hold {name}")
        elif content != sources[name].read_bytes():
            problems.append(f"has another {name}")
    if problems:
        sys.exit("\n".join(f"the wheel {problem}" for problem in sorted(problems)))
    print(f"The wheel holds the {len(packed)} files that it should.")


if __name__ == "__main__":
    main(sys.argv[1])
