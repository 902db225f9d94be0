"""The script that the other interpreter runs. Any Python can parse it, so that one too old can say so."""

import importlib
import os
import sys
import types

# A script's own folder comes first on the path, where our modules would hide the user's.
HERE = os.path.dirname(os.path.realpath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != HERE]

problem = None
if sys.hexversion < 0x03070000:
    problem = "is Python " + sys.version.split()[0] + ". Give Python 3.7 or newer."
else:
    try:
        importlib.import_module("numpy")
    except Exception as error:
        problem = "cannot import NumPy (" + str(error).strip()[:200] + "). Give an environment that has it."
if problem:
    with open(sys.argv[1], "w") as crash_log:
        crash_log.write("unfit: " + problem)
    sys.exit(1)

# Under another name and without its __init__, so that the environment's own stillsame, if any, stays whole.
package = sys.modules["_stillsame"] = types.ModuleType("_stillsame")
package.__path__ = [os.path.dirname(HERE)]
importlib.import_module("_stillsame.worker.server").serve(sys.argv[1], float(sys.argv[2]))
