"""Time the kernels beside the fastest PyTorch, and print a table of ratios.

Most of a first run is spent compiling. With many cores, run one process with --warm-up-only for each workload and rival
at the same time, and then one that times them all.
"""

import sys
import time

from benchmarks import report
from benchmarks.command_line import create_parser, parse_arguments
from benchmarks.contenders import MODES
from benchmarks.harness import DTYPES, environment, measure, warm_contenders
from benchmarks.workloads import WORKLOADS, build


def main(arguments: list[str] | None = None) -> int:
    parser = create_parser("python -m benchmarks.run", __doc__, WORKLOADS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    options, settings = parse_arguments(parser, arguments)
    results = []
    for name in options.workloads:
        inputs = build(WORKLOADS[name], settings.device, DTYPES[settings.precision])
        for mode in options.modes:
            start = time.perf_counter()
            if options.warm_up_only:
                with environment(settings):
                    summary = f"warmed up {', '.join(warm_contenders(inputs, mode, settings, {}))}"
            else:
                results.append(measure(name, inputs, mode, settings, options.rounds))
                summary = ", ".join(f"{label} {ms:.3f} ms" for label, ms in results[-1].median_ms.items())
                if options.out:
                    report.write(options.out, results, settings)
            print(f"{name} {mode} ({time.perf_counter() - start:.0f} s): {summary}", file=sys.stderr, flush=True)
    if results:
        print(report.table(results, settings))
    return int(any(result.ours_failed for result in results))


if __name__ == "__main__":
    sys.exit(main())
