"""Time tf_optim_extras beside SciPy, TFP, torch.optim and optax.

Each contestant has a process of its own. Warm runs are interleaved, and the
figures are medians. Run nothing else meanwhile. Results go to benchmarks/results/,
where summary.md joins the latest run of every section. requirements.txt in
benchmarks/ says how to install the peers.
"""

import argparse
import os
import shutil
import sys
import time

from benchmarks import report
from benchmarks.race import ROOT, Arena, BenchmarkError, has_gpu
from benchmarks.sections import LONG, SECTIONS


def _arguments() -> argparse.Namespace:
    listed = "\n".join(f"  {name:12}{run.__doc__}" for name, run in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"sections:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "sections", nargs="*", help=f"the default is all but {', '.join(LONG)}"
    )
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="let TensorFlow and JAX use the GPU; writes to benchmarks/results/gpu/",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="only check that everything runs; writes to benchmarks/results/quick/",
    )
    parser.add_argument(
        "--peers-python",
        default=sys.executable,
        metavar="PATH",
        help="the Python that has torch, jax and optax; the default is this one",
    )
    parser.add_argument(
        "--against",
        type=os.path.abspath,
        metavar="FOLDER",
        help="a checkout of another version, which some sections then race too",
    )
    arguments = parser.parse_args()
    if arguments.against and not os.path.isdir(f"{arguments.against}/tf_optim_extras"):
        parser.error(f"--against: {arguments.against!r} has no tf_optim_extras folder")
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]!r}: choose from {list(SECTIONS)}")
    if not (python := shutil.which(arguments.peers_python)):
        parser.error(f"--peers-python: cannot run {arguments.peers_python!r}")
    # Workers start in another directory. Resolving links would leave a venv.
    arguments.peers_python = os.path.abspath(python)
    if arguments.gpu and not has_gpu():
        parser.error("--gpu: TensorFlow sees no GPU. Install `tensorflow[and-cuda]`.")
    if not arguments.sections:
        # The section on memory measures the host's.
        skipped = {*LONG, "memory"} if arguments.gpu else set(LONG)
        arguments.sections = [name for name in SECTIONS if name not in skipped]
    return arguments


def main() -> int:
    arguments = _arguments()
    kind = "quick" if arguments.quick else "gpu" if arguments.gpu else ""
    folder = ROOT / "benchmarks" / "results" / kind
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in arguments.sections:
        arena, found = (
            Arena(
                arguments.peers_python,
                arguments.quick,
                arguments.gpu,
                arguments.against,
            ),
            report.Report(name),
        )
        began = time.perf_counter()
        # An old result must not pass for this run's if the section fails.
        (folder / f"{name}.json").unlink(missing_ok=True)
        try:
            SECTIONS[name](arena, found)
        except BenchmarkError as error:
            print(f"## {name}\n\n{error}\n", file=sys.stderr, flush=True)
            failed.append(name)
            continue
        found.environment = report.environment(arena.versions)
        report.write(found, folder)
        if found.curves:
            home = folder if kind else ROOT / "docs"
            report.plot(found.curves, home / "loss-against-time.png")
        seconds = time.perf_counter() - began
        print(f"{found.markdown()}\nThis section took {seconds:.0f} s.\n", flush=True)
    print(report.summarise(SECTIONS, folder))
    print(f"\nAll tables are in {(folder / 'summary.md').relative_to(ROOT)}.")
    if arguments.quick:
        print("The figures of a quick run mean nothing.")
    if failed:
        print(
            f"Failed: {', '.join(failed)}. If torch, jax or optax is missing, see "
            "benchmarks/requirements.txt.",
            file=sys.stderr,
        )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
