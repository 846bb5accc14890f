"""The program behind `ScriptedAgent.command`. It is run by its path."""

import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    # An empty stand-in for the package, whose `__init__` would import the whole engine.
    sys.modules["harness"] = package = ModuleType("harness")
    package.__path__ = [str(Path(__file__).parents[1])]

    from harness.testing._agent_process import main

    main()
