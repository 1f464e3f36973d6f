"""Run a program that was written for tf.estimator or, with --v1, for TensorFlow 1."""

import argparse
import os
import runpy
import sys

from inputfns.compat import install
from inputfns.errors import InputError


def main() -> None:
    flags = argparse.ArgumentParser("python -m inputfns.compat", description=__doc__)
    flags.add_argument("--v1", action="store_true", help="TensorFlow 1's names, and tf.contrib")
    flags.add_argument("-m", action="store_true", help="the program is a module's name")
    flags.add_argument("program", help="a Python file")
    flags.add_argument("arguments", nargs=argparse.REMAINDER, help="are passed on to it")
    given = flags.parse_args()
    if not given.m and not os.path.exists(given.program):
        flags.error(f"there is no file {given.program}. For a module, put -m before its name.")
    try:
        install(v1=given.v1)
    except InputError as error:
        sys.exit(str(error))
    sys.argv = sys.argv[-1 - len(given.arguments) :]
    if given.m:
        runpy.run_module(given.program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(given.program))
        runpy.run_path(given.program, run_name="__main__")


if __name__ == "__main__":
    main()
