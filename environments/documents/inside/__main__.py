"""Takes a tool's name and arguments as JSON on stdin, and answers with `text` or `error`."""

import json
import logging
import sys
import warnings

from .files import TOOLS, Refusal

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    request = json.load(sys.stdin)
    try:
        answer = {"text": TOOLS[request["tool"]](**request["arguments"])}
    except Refusal as error:
        answer = {"error": str(error)}
    except Exception as error:  # the system's, and those of a pattern
        answer = {"error": f"{type(error).__name__}: {error}"[:1000]}
    json.dump(answer, sys.stdout)
