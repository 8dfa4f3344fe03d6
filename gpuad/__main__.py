"""The entry point of `python -m gpuad`."""

from gpuad.cli import run

if __name__ == "__main__":
    run()
