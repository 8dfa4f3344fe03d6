"""The argument parser: the subcommands and their options."""

from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace

from gpuad import __version__
from gpuad.detectors import DEFAULT_METHOD, methods

_ROOT_HELP = "one category's directory, a directory of categories, or a CSV file"
_METHODS_HELP = f"{', '.join(methods())} (default: {DEFAULT_METHOD})"
_MODEL_HELP = "a model file from `gpuad fit`"


class _StoreOnceAction(Action):
    """Stores an option's value, and rejects a repetition with a different value."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: object, *_: object
    ) -> None:
        first_value = vars(namespace).setdefault(f"first_{self.dest}", value)
        if value != first_value:
            parser.error(
                f"{self.option_strings[-1]} takes one value, but got {first_value} and {value}. "
                "Run the command once for each."
            )
        setattr(namespace, self.dest, value)


def build_parser() -> ArgumentParser:
    """Return the parser. It stores the name of the subcommand as `command`."""
    parser = ArgumentParser(
        prog="gpuad", description="Learn from images of good parts, then detect and locate defects."
    )
    parser.add_argument("--version", action="version", version=f"gpuad {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, with_backend: bool = True) -> ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.register("action", None, _StoreOnceAction)
        subparser.add_argument("-q", "--quiet", action="store_true", help="print no progress")
        subparser.add_argument(
            "--profile", action="store_true", help="print where the time went, to stderr"
        )
        if with_backend:
            subparser.add_argument(
                "--backend",
                metavar="B",
                help="auto, cpu, torch, cupy or cuml (default: $GPUAD_BACKEND, auto)",
            )
        return subparser

    demo = add_command("demo", "generate sample images, detect their defects and write a report")
    demo.add_argument("--out", default="gpuad-demo", metavar="DIR", help="default: %(default)s")

    info = add_command("info", "describe a model file, or else the available backends")
    info.add_argument("model", nargs="?", metavar="MODEL", help=_MODEL_HELP)

    fit = add_command("fit", "fit a model on images of good parts, and save it")
    _add_fit_arguments(fit)

    update = add_command("update", "update a saved model with images that it misclassified")
    _add_update_arguments(update)

    predict = add_command("predict", "compute a score and a verdict for each image")
    _add_predict_arguments(predict)

    export = add_command("export", "write one ONNX file, from the raw frame to the verdict")
    _add_export_arguments(export)

    evaluate = add_command("evaluate", "compute a method's metrics on a labeled dataset")
    _add_evaluate_arguments(evaluate)

    sweep = add_command("sweep", "evaluate every combination in a parameter grid")
    _add_sweep_arguments(sweep)

    cache = add_command("cache", "show or clear the cache of decoded images", with_backend=False)
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")

    parity = add_command("parity", "check that the other backends match the CPU's results")
    _add_parity_arguments(parity)
    return parser


def _add_fit_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("images", nargs="*", metavar="GOOD_DIR", help="directories or files")
    parser.add_argument("-o", "--output", required=True, metavar="MODEL", help="the file to write")
    parser.add_argument(
        "--report", metavar="FILE.html", help="write a report of the excluded training images"
    )
    _add_paths_option(
        parser, "--defects", "images of defective parts, to improve and measure the recall"
    )
    _add_method_option(parser)
    _add_set_option(parser)


def _add_update_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    _add_paths_option(parser, "--good", "images of good parts that the model rejected")
    _add_paths_option(parser, "--defects", "images of defective parts")
    parser.add_argument("-o", "--output", required=True, metavar="MODEL", help="the file to write")
    _add_set_option(parser)


def _add_predict_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("images", nargs="+", metavar="PATH", help="directories or files")
    parser.add_argument("--csv", metavar="FILE", help="write one row per image")
    parser.add_argument("--json", metavar="FILE", help="write one line per image, with its defects")
    parser.add_argument("--masks", metavar="DIR", help="write defect masks, white on black")
    parser.add_argument("--heatmaps", metavar="DIR", help="write anomaly map overlays")
    parser.add_argument("--report", metavar="FILE.html", help="write an HTML report")
    parser.add_argument(
        "--threshold", type=float, metavar="SCORE", help="override the model's threshold"
    )
    parser.add_argument("--watch", action="store_true", help="keep running, and score new files")
    _add_set_option(parser)


def _add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("images", nargs="*", metavar="PATH", help="images to verify the export on")
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE.onnx", help="the file to write"
    )
    parser.add_argument(
        "--shape", metavar="HxW", help="the frame size in pixels (default: that of the images)"
    )
    _add_set_option(parser)


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    _add_dataset_arguments(parser)
    detector_group = parser.add_mutually_exclusive_group()
    detector_group.add_argument(
        "--method", action="append", metavar="M", help=f"repeatable: {_METHODS_HELP}"
    )
    detector_group.add_argument(
        "--model", metavar="MODEL", help="evaluate a saved model, without fitting"
    )
    _add_set_option(parser)
    parser.add_argument("--json", metavar="FILE", help="write the results as JSON")
    parser.add_argument("--report", metavar="FILE.html", help="write an HTML report")
    parser.add_argument("--submission", metavar="FILE.csv", help="write the course's CSV file")
    parser.add_argument(
        "--no-pixel-metrics", action="store_true", help="do not read the masks, which is faster"
    )


def _add_sweep_arguments(parser: ArgumentParser) -> None:
    _add_dataset_arguments(parser)
    _add_method_option(parser)
    _add_set_option(parser)
    parser.add_argument(
        "--grid",
        action="append",
        required=True,
        type=_parse_assignment,
        metavar="NAME=VALUES",
        help="V1,V2,... or START:STOP:COUNT, with :log for logarithmic spacing; repeatable",
    )
    parser.add_argument("--csv", metavar="FILE", help="write rows to this file, and resume from it")
    parser.add_argument("--plot", metavar="FILE", help="plot the AUROC: .png, .svg or .pdf")
    cluster_group = parser.add_mutually_exclusive_group()
    cluster_group.add_argument(
        "--workers", type=int, metavar="N", help="start N processes, one per GPU"
    )
    cluster_group.add_argument("--scheduler", metavar="ADDRESS", help="connect to a Dask cluster")


def _add_parity_arguments(parser: ArgumentParser) -> None:
    _add_dataset_arguments(parser, is_root_optional=True)
    parser.add_argument(
        "--method",
        action="append",
        metavar="M",
        help="repeatable (default: the methods without a neural network)",
    )
    _add_set_option(parser)
    parser.add_argument("--json", metavar="FILE", help="write the results as JSON")


def _add_paths_option(parser: ArgumentParser, option: str, help_text: str) -> None:
    parser.add_argument(option, action="extend", nargs="+", metavar="PATH", help=help_text)


def _add_dataset_arguments(parser: ArgumentParser, is_root_optional: bool = False) -> None:
    if is_root_optional:
        help_text = f"{_ROOT_HELP} (default: generated sample images)"
        parser.add_argument("root", metavar="ROOT", nargs="?", help=help_text)
    else:
        parser.add_argument("root", metavar="ROOT", help=_ROOT_HELP)
    parser.add_argument(
        "--category", action="append", metavar="C", help="repeatable (default: all)"
    )


def _add_method_option(parser: ArgumentParser) -> None:
    parser.add_argument("--method", default=DEFAULT_METHOD, metavar="M", help=_METHODS_HELP)


def _add_set_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=_parse_assignment,
        metavar="NAME=VALUE",
        help="a parameter of the method, such as size=256; repeatable",
    )


def _parse_assignment(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not (name.strip() and separator and value.strip()):
        raise ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name.strip(), value
