"""The command line interface, which parses arguments, calls the library and prints results."""

import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext

from gpuad.cli.parser import build_parser
from gpuad.errors import GpuadError, UsageError
from gpuad.progress import log
from gpuad.storage.streams import is_stdout, reserve_stdout

_OUTPUT_OPTIONS = "output", "csv", "json", "report", "submission"


def run() -> None:
    """Run `main` as the process's entry point, and exit with its status."""
    # SIGTERM raises KeyboardInterrupt, so that temporary files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments without the program name. The default, None, uses `sys.argv`.

    Returns:
        The exit status: 0 on success, 1 if an input could not be processed or parity failed, 2 for
        a usage error, and 130 if interrupted.
    """
    arguments = build_parser().parse_args(argv)
    handler = logging.StreamHandler()
    original_log_level = log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING if arguments.quiet else logging.INFO)
    try:
        if arguments.profile:
            from gpuad.cli.profiling import print_profile

        if arguments.profile:
            from gpuad.cli.profiling import print_profile

            with print_profile():
                exit_status = _run_command(arguments)
        else:
            exit_status = _run_command(arguments)
        sys.stdout.flush()
        return exit_status
    except BrokenPipeError:
        # The reader has exited, as in `gpuad ... | head`. Python flushes stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (GpuadError, OSError) as error:
        log.error("gpuad: error: %s", error)
        return 2 if isinstance(error, UsageError) else 1
    except MemoryError:
        log.error("gpuad: error: out of memory. Set a smaller size, or pass fewer images.")
        return 1
    except KeyboardInterrupt:
        log.error("gpuad: interrupted")
        return 130
    finally:
        log.removeHandler(handler)
        log.setLevel(original_log_level)


def _run_command(arguments: Namespace) -> int:
    # Imported after parsing, so that --help does not load NumPy.
    from gpuad.cli.commands import COMMANDS

    output_paths = [getattr(arguments, name, None) for name in _OUTPUT_OPTIONS]
    has_stdout_output = any(is_stdout(path) for path in output_paths if path)
    with reserve_stdout() if has_stdout_output else nullcontext():
        return COMMANDS[arguments.command](arguments)
