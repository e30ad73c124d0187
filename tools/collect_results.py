"""Copies what `report` and `compare` read from a study's runs, without text, weights or this machine's paths.

python tools/collect_results.py runs/study-small results/small
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any


def without_paths(value: Any, study: Path) -> Any:
    """A path inside the study becomes relative to it; any other absolute one, or a bucket's, keeps its last name."""
    if isinstance(value, dict):
        return {key: without_paths(each, study) for key, each in value.items()}
    if not (isinstance(value, str) and (Path(value).is_absolute() or value.startswith("~") or "://" in value)):
        return value
    paths = map(Path, value.split(","))
    return ",".join(path.relative_to(study).as_posix() if path.is_relative_to(study) else path.name for path in paths)


def collect(study: Path, output: Path) -> int:
    runs = [file.parent for file in sorted(study.glob("*/seed*/config.json"))]
    for run in runs:
        copy = output / run.relative_to(study)
        (copy / "evaluation").mkdir(parents=True, exist_ok=True)
        for file in (run / "config.json", *run.glob("evaluation/*.json")):
            document = without_paths(json.loads(file.read_bytes()), study)
            (copy / file.relative_to(run)).write_text(json.dumps(document) + "\n")
        for file in (*run.glob("metrics.jsonl"), *run.glob("evaluation/*.scores.npz")):
            shutil.copyfile(file, copy / file.relative_to(run))
    return len(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", type=Path, help="a sweep's workdir")
    parser.add_argument("output", type=Path)
    flags = parser.parse_args()
    study, output = flags.study.resolve(), flags.output.resolve()
    if output.is_relative_to(study) or any(output.glob("*/seed*/run.json")):
        parser.error("the output must be a folder apart from any runs, whose files it would replace")
    if not (count := collect(study, output)):
        parser.error(f"{flags.study} has no runs, which are folders named NAME/seedN")
    print(f"Copied the results of {count} runs to {flags.output}")


if __name__ == "__main__":
    main()
