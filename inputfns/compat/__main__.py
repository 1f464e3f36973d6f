"""Run a program that was written for tf.estimator or, with --v1, for TensorFlow 1.

The old names are installed first. The program then runs in this process, with its own arguments.
"""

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
    parsed = flags.parse_args()
    if not parsed.m and not os.path.exists(parsed.program):
        flags.error(f"there is no file {parsed.program}. For a module, put -m before its name.")
    try:
        install(v1=parsed.v1)
    except InputError as error:
        sys.exit(str(error))
    # The program sees its own name and arguments, as if Python had been started on it.
    sys.argv = sys.argv[-1 - len(parsed.arguments) :]
    try:
        _run(parsed.program, parsed.m)
    except (AttributeError, ModuleNotFoundError) as error:
        if parsed.v1 or not _is_of_tensorflow_1(error):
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
    """Tell whether an error is about a name that `--v1` would supply.

    For `tf.train.AdamOptimizer`, it follows the module's path under `tf.compat.v1`, and finds that
    `tf.compat.v1.train` has the name.
    """
    if isinstance(error, ModuleNotFoundError):
        return error.name in ("tensorflow.contrib", "tensorflow.python.estimator")
    owner = getattr(error.obj, "__name__", "")
    if not isinstance(error.obj, types.ModuleType) or owner.partition(".")[0] != "tensorflow":
        return False
    v1_module = sys.modules["tensorflow"].compat.v1
    for name in owner.replace("._api.v2", "").split(".")[1:]:
        v1_module = getattr(v1_module, name, None)
    return error.name == "contrib" or hasattr(v1_module, error.name or "")


if __name__ == "__main__":
    main()
