"""The host's side of a review, with a second folder in the place of the sandbox's copy."""

import os

from workspaces import make

from fumehood.options import resolve
from fumehood.shared.packing import Packer
from fumehood.workspace.baseline import Baseline
from fumehood.workspace.comparison import Comparison


def stream(root, only):
    descriptor = os.open(root, os.O_RDONLY)
    try:
        return list(Packer(1 << 40).batches(descriptor, only))
    finally:
        os.close(descriptor)


def begin(root, named=(), **keywords):
    options = resolve({"workspace": root, **keywords})
    baseline = Baseline(options)
    for batch in stream(root, baseline.to_copy):
        baseline.record(batch)
    return Comparison(baseline, options, named)


def finish(compared, copy):
    while compared.folders:
        words = []
        for folder in compared.folders:
            for path in (copy / folder).iterdir():
                is_folder = path.is_dir() and not path.is_symlink()
                words.append(f"{'d' if is_folder else path.lstat().st_size}/{path.name}")
            words.append(".")
        compared.listed(os.fsencode("\0".join([*words, ""])))
    for batch in stream(copy, compared.wanted):
        compared.fetched(batch)
    return compared.result()


def changes_between(root, copy, **keywords):
    return finish(begin(root, **keywords), copy)


def changes(tmp_path, before, after, **keywords):
    host, copy = make(tmp_path / "host", before), make(tmp_path / "copy", after)
    return changes_between(host, copy, **keywords)
