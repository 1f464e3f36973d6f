"""Run a program that was written for tf.estimator or, with --v1, for TensorFlow 1."""

import argparse
import os
import runpy
import sys
import traceback
import types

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
    try:
        _run(given.program, given.m)
    except (AttributeError, ModuleNotFoundError) as error:
        if given.v1 or not _is_of_tensorflow_1(error):
            raise
        traceback.print_exc()
        sys.exit("That name is TensorFlow 1's. Put --v1 before the program.")


def _run(program: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(program, run_name="__main__")


def _is_of_tensorflow_1(error: AttributeError | ModuleNotFoundError) -> bool:
    if isinstance(error, ModuleNotFoundError):
        return error.name in ("tensorflow.contrib", "tensorflow.python.estimator")
    owner = getattr(error.obj, "__name__", "")
    if not isinstance(error.obj, types.ModuleType) or owner.partition(".")[0] != "tensorflow":
        return False
    old = sys.modules["tensorflow"].compat.v1
    for name in owner.replace("._api.v2", "").split(".")[1:]:
        old = getattr(old, name, None)
    return error.name == "contrib" or hasattr(old, error.name or "")


if __name__ == "__main__":
    main()
